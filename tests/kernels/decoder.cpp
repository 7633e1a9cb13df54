// The descriptor decoding of the device runtime, for ctypes.
#include "descriptors.cuh"

extern "C" {
u32 address(u64 word, int mn_major, u32 mn, u32 k) { return MatrixDescriptor{word}.address(mn_major, mn, k); }
u32 check_matrix(u64 word) { return MatrixDescriptor{word}.check(); }
u32 check_instruction(u32 word) { return InstructionDescriptor{word}.check(); }
u32 m(u32 word) { return InstructionDescriptor{word}.m(); }
u32 n(u32 word) { return InstructionDescriptor{word}.n(); }
}
