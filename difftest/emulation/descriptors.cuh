// The descriptors of tcgen05.mma with kind::f16 (9.7.16.4). Plain C++, so that a CPU can test it.
#pragma once
#include "faults.h"

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#define INLINE inline
#endif

using u32 = unsigned;
using u64 = unsigned long long;

INLINE u32 bits(u64 word, int first, int count) { return u32(word >> first) & ((1u << count) - 1); }

struct InstructionDescriptor {
  u32 word;

  INLINE u32 m() const { return bits(word, 24, 5) << 4; }
  INLINE u32 n() const { return bits(word, 17, 6) << 3; }
  INLINE bool bf16() const { return bits(word, 7, 3) == 1; }
  INLINE bool a_is_mn_major() const { return bits(word, 15, 1); }
  INLINE bool b_is_mn_major() const { return bits(word, 16, 1); }

  // Every bit is either read above or checked here.
  INLINE Fault check() const {
    if (bits(word, 0, 3)) return SPARSE;
    if (bits(word, 4, 2) != 1) return ACCUMULATOR_TYPE;
    if (bits(word, 7, 3) > 1 || bits(word, 7, 3) != bits(word, 10, 3)) return OPERAND_TYPES;
    if (bits(word, 13, 2)) return NEGATE;
    if (bits(word, 3, 1) || bits(word, 6, 1) || bits(word, 23, 1) || bits(word, 29, 3)) return INSTRUCTION_BITS;
    if ((m() != 64 && m() != 128) || n() == 0 || n() > 256) return MMA_SHAPE;
    return NONE;
  }

  // With M = 64, each quarter of TMEM holds 16 rows (Layout F, 9.7.16.10.5.6).
  INLINE u32 lane_of(u32 row) const { return m() == 64 ? row / 16 * 32 + row % 16 : row; }
};

struct MatrixDescriptor {
  u64 word;

  INLINE Fault check() const {
    if (bits(word, 49, 3)) return BASE_OFFSET;
    if (bits(word, 61, 1)) return SWIZZLE;
    if (bits(word, 46, 3) != 1 || bits(word, 52, 9) || bits(word, 14, 2) || bits(word, 30, 2)) return MATRIX_BITS;
    return NONE;
  }

  // The shared-memory address of an element, by the canonical layouts of 9.7.16.3.3. Eight elements
  // along the major axis are always adjacent.
  INLINE u32 address(bool mn_major, u32 mn, u32 k) const {
    u32 start = bits(word, 0, 14) << 4, leading = bits(word, 16, 14) << 4, stride = bits(word, 32, 14) << 4;
    u32 mode = bits(word, 62, 2);
    if (mode == 0) {
      u32 within = mn_major ? mn % 8 * 2 + k % 8 * 16 : mn % 8 * 16 + k % 8 * 2;
      return start + within + mn / 8 * stride + k / 8 * leading;
    }
    u32 log_width = 8 - mode, width = 1u << log_width;  // of a swizzled row, in bytes
    u32 plain = mn_major ? start + (2 * mn & (width - 1)) + (2 * mn >> log_width) * leading + k % 8 * width + k / 8 * stride
                         : start + mn % 8 * width + mn / 8 * stride + 2 * k;
    return plain ^ ((plain >> 7 & (width / 16 - 1)) << 4);
  }
};
