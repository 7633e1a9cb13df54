// The parts of the device runtime that are plain C++, for ctypes.
#include <math.h>
#include <string.h>

#include "numbers.cuh"

extern "C" {
u32 address(u64 word, int mn_major, u32 mn, u32 k, u32 size) { return MatrixDescriptor{word}.address(mn_major, mn, k, size); }
u32 check_matrix(u64 word) { return MatrixDescriptor{word}.check(); }
u32 check_instruction(u32 word, u32 flags) { return MmaShape{word, flags}.check(); }
u32 row_of(u32 word, u32 flags, u32 lane) { return MmaShape{word, flags}.row_of(lane); }
u32 first_n_of(u32 word, u32 flags, u32 lane) { return MmaShape{word, flags}.first_n_of(lane); }
u32 ue8m0(float value, int round_up, int saturate) { return to_ue8m0(value, round_up, saturate); }
u32 small(float value, u32 exponent_bits, u32 mantissa_bits) { return SmallFloat{exponent_bits, mantissa_bits}.encode(value); }
u32 s2f6(float value) { return to_s2f6(value); }
}
