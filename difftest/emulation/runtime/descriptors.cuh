// The descriptors of tcgen05 (9.7.16.4), and the tensor map of TMA. Plain C++, so that a CPU can test them.
#pragma once
#include "constants.h"

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#define INLINE inline
#endif

using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 LANES = 128, COLUMNS = 512;

INLINE u32 bits(u64 word, int first, int count) { return u32(word >> first) & ((1u << count) - 1); }
INLINE u32 lane_in(u32 tmem_address) { return tmem_address >> 16; }
INLINE u32 column_in(u32 tmem_address) { return tmem_address & 0xFFFF; }

// Mode 0 is no swizzle, and 1 to 3 are 32B to 128B.
INLINE u32 swizzled(u32 address, u32 mode) { return address ^ (address >> 7 & ((1u << mode) - 1)) << 4; }

// An MMA's instruction descriptor, with the MMA_ flags that its opcode gives.
struct MmaShape {
  u32 word, flags;

  INLINE bool scaled() const { return flags & MMA_SCALED; }
  INLINE u32 ctas() const { return flags & MMA_PAIR ? 2 : 1; }
  INLINE u32 element_bits() const { return flags & MMA_FP4 ? 4 : flags & MMA_FP8 ? 8 : 16; }
  INLINE u32 m() const { return bits(word, 24, 5) << 4; }
  INLINE u32 n() const { return bits(word, 17, 6) << 3; }
  INLINE u32 k() const { return 256 / element_bits(); }
  INLINE u32 a_type() const { return bits(word, 7, 3); }
  INLINE u32 b_type() const { return bits(word, 10, 3); }
  INLINE bool a_is_mn_major() const { return bits(word, 15, 1); }
  INLINE bool b_is_mn_major() const { return bits(word, 16, 1); }
  INLINE u32 a_scale_byte() const { return bits(word, 29, 2); }
  INLINE u32 b_scale_byte() const { return bits(word, 4, 2); }
  INLINE bool scales_are_ue8m0() const { return bits(word, 23, 1); }
  INLINE u32 scale_block() const { return flags & MMA_BLOCK16 ? 16 : 32; }

  // The data path layouts of 9.7.16.10.5. With fewer than 128 rows in a CTA, N is split among groups of
  // lanes. The exception is Layout F, which leaves half of each warp's lanes unused.
  INLINE u32 rows() const { return m() / ctas(); }
  INLINE bool half_lanes() const { return m() == 64 && !(flags & MMA_WS); }
  INLINE u32 columns() const { return half_lanes() ? n() : n() * rows() / LANES; }
  INLINE u32 row_of(u32 lane) const { return half_lanes() ? lane / 32 * 16 + lane % 16 : lane % rows(); }
  INLINE u32 first_n_of(u32 lane) const { return half_lanes() ? 0 : lane / rows() * columns(); }

  // Every bit is either read above or checked here.
  INLINE Hazard check() const {
    if (bits(word, 0, 3)) return SPARSE;
    if (!scaled() && bits(word, 4, 2) != 1) return ACCUMULATOR_TYPE;
    if (a_type() > 1 || b_type() > 1 || (element_bits() == 16 && a_type() != b_type())) return OPERAND_TYPES;
    if (element_bits() == 4 && !(a_type() && b_type())) return OPERAND_TYPES;
    if (bits(word, 13, 2)) return NEGATE;
    if (bits(word, 3, 1) || bits(word, 6, 1) || bits(word, 31, 1)) return INSTRUCTION_BITS;
    if (scaled() ? !scales_fit() : bits(word, 23, 1) || bits(word, 29, 2)) return INSTRUCTION_BITS;
    if (element_bits() == 4 && bits(word, 15, 2)) return INSTRUCTION_BITS;
    return exists() ? NONE : MMA_SHAPE;
  }

  INLINE bool scales_fit() const {
    return (a_scale_byte() | b_scale_byte()) % (k() / scale_block()) == 0 && (scales_are_ue8m0() || flags & MMA_BLOCK16);
  }

  INLINE bool exists() const {
    if (n() == 0 || n() > 256) return false;
    if (flags & MMA_WS) return (m() == 32 || m() == 64 || m() == 128) && (n() == 64 || n() == 128 || n() == 256);
    u32 step = 8 * ctas() * (element_bits() == 8 && b_is_mn_major() ? 2 : 1);
    return (m() == 128 * ctas() || (m() == 64 * ctas() && (!scaled() || ctas() == 2))) && n() % step == 0;
  }
};

struct MatrixDescriptor {
  u64 word;

  INLINE Hazard check() const {
    if (bits(word, 49, 3) && bits(word, 61, 3)) return BASE_OFFSET;  // It only shifts a swizzle's pattern.
    if (bits(word, 61, 1)) return SWIZZLE;
    if (bits(word, 46, 3) != 1 || bits(word, 52, 9) || bits(word, 14, 2) || bits(word, 30, 2)) return MATRIX_BITS;
    return NONE;
  }

  // The shared-memory address of an element, by the canonical layouts of 9.7.16.3.3. The elements of
  // 16 bytes along the major axis are always adjacent.
  INLINE u32 address(bool mn_major, u32 mn, u32 k, u32 element_bits) const {
    u32 start = bits(word, 0, 14) << 4, leading = bits(word, 16, 14) << 4, stride = bits(word, 32, 14) << 4;
    u32 mode = -bits(word, 62, 2) % 4, byte = (mn_major ? mn : k) * element_bits / 8, row = mn_major ? k : mn;
    if (mode == 0)
      return start + byte % 16 + row % 8 * 16 + byte / 16 * (mn_major ? stride : leading) + row / 8 * (mn_major ? leading : stride);
    u32 width = 16 << mode, along = mn_major ? (byte & (width - 1)) + (byte >> (4 + mode)) * leading : byte;
    return swizzled(start + along + row % 8 * width + row / 8 * stride, mode);
  }
};

// CUDA calls a CUtensorMap opaque. tests/gpu/test_emulation_runtime.py tests these fields against Hopper's own TMA.
struct TensorMap {
  u64 base;
  u32 options, strides[4], high_strides, last[5], steps, boxes;

  INLINE u32 swizzle() const { return bits(options, 13, 2); }
  INLINE u32 box(u32 axis) const { return 1 + (axis ? bits(boxes, 8 * axis - 8, 8) : bits(steps, 24, 8)); }
  INLINE u64 stride(u32 axis) const { return (u64(bits(high_strides, 4 * axis - 4, 4)) << 32 | strides[axis - 1]) << 4; }
  // 0 for the types of 4 and 6 bits.
  INLINE u32 element_bytes() const { return bits(0x28442884421, 4 * bits(options, 7, 4), 4); }
  INLINE u32 row_bytes() const { return box(0) * element_bytes(); }

  // Tiled, with no interleave, element strides, NaN fill or rounding to tf32, and with rows as wide as its swizzle.
  INLINE bool plain() const {
    bool rows_fit = row_bytes() && row_bytes() % 16 == 0 && (!swizzle() || row_bytes() == 16u << swizzle());
    return !bits(options, 0, 1) && !bits(options, 11, 2) && !bits(options, 15, 2) && !bits(steps, 0, 15) && rows_fit;
  }

  INLINE u32 box_bytes(u32 axes) const {
    u64 bytes = row_bytes();
    for (u32 axis = 1; axis < axes; axis++) bytes *= box(axis);
    return bytes < 16 * SHARED_CHUNKS ? bytes : 16 * SHARED_CHUNKS;
  }
};
