// One MMA, shared among however many threads of a warp are at hand. An element's sum has the same
// order whoever computes it, so the bits do not depend on timing.
#pragma once
#include "descriptors.cuh"

constexpr u32 LANES = 128, COLUMNS = 512, K = 16;

struct Mma {
  u64 a, b;  // matrix descriptors; `a` is a TMEM address if a_in_tmem
  u32 d, descriptor, a_in_tmem, accumulate;
};

INLINE u32 lane_in(u32 tmem_address) { return tmem_address >> 16; }
INLINE u32 column_in(u32 tmem_address) { return tmem_address & 0xFFFF; }

template <bool BF16>
INLINE float widen(u32 pair, int half) {
  if (BF16) return __uint_as_float(half ? pair & 0xFFFF0000u : pair << 16);
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((unsigned short)(pair >> 16 * half)));
  return wide;
}

template <bool BF16>
INLINE float load_one(u32 address) {
  unsigned short narrow;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(narrow) : "r"(address) : "memory");
  return widen<BF16>(narrow, 0);
}

template <bool BF16>
INLINE void load_eight(u32 address, float (&values)[8]) {
  u32 w[4];
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(address));
#pragma unroll
  for (int i = 0; i < 8; i++) values[i] = widen<BF16>(w[i / 2], i % 2);
}

// A thread takes two rows at a time, and eight columns of them. `window` is this CTA's shared memory.
template <bool BF16>
INLINE void multiply(const Mma& mma, u32* tmem, u32 window, u32 rank, u32 threads) {
  const InstructionDescriptor shape{mma.descriptor};
  const MatrixDescriptor a{mma.a}, b{mma.b};
  for (u32 first = rank; first < shape.m() / 2; first += threads) {
    float rows[2][K];
    float* d[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      u32 row = first + r * shape.m() / 2, lane = lane_in(mma.d) + shape.lane_of(row);
      d[r] = reinterpret_cast<float*>(tmem) + column_in(mma.d) * LANES + lane;
#pragma unroll
      for (u32 k = 0; k < K; k++)
        rows[r][k] = mma.a_in_tmem ? widen<BF16>(tmem[(column_in(mma.a) + k / 2) * LANES + lane], k % 2)
                                   : load_one<BF16>(window + a.address(shape.a_is_mn_major(), row, k));
    }
#pragma unroll 1
    for (u32 n = 0; n < shape.n(); n += 8) {
      float sums[2][8] = {}, before[2][8], values[8];
#pragma unroll
      for (int i = 0; i < 16; i++) before[i / 8][i % 8] = mma.accumulate ? d[i / 8][(n + i % 8) * LANES] : 0.f;
      if (shape.b_is_mn_major()) {
#pragma unroll
        for (u32 k = 0; k < K; k++) {
          load_eight<BF16>(window + b.address(true, n, k), values);
#pragma unroll
          for (int i = 0; i < 16; i++) sums[i / 8][i % 8] = fmaf(rows[i / 8][k], values[i % 8], sums[i / 8][i % 8]);
        }
      } else {
#pragma unroll
        for (u32 chunk = 0; chunk < 16; chunk++) {
          u32 column = chunk / 2, k = chunk % 2 * 8;
          load_eight<BF16>(window + b.address(false, n + column, k), values);
#pragma unroll
          for (int i = 0; i < 16; i++) sums[i / 8][column] = fmaf(rows[i / 8][k + i % 8], values[i % 8], sums[i / 8][column]);
        }
      }
#pragma unroll
      for (int i = 0; i < 16; i++) d[i / 8][(n + i % 8) * LANES] = before[i / 8][i % 8] + sums[i / 8][i % 8];
    }
  }
}
