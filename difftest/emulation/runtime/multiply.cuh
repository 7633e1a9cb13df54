// Runs one MMA or one tcgen05.cp, with however many threads of a warp are at hand. An element's sum has the
// same order whoever computes it, so the bits do not depend on timing.
#pragma once
#include "numbers.cuh"
#include "proxy.cuh"

enum Element { F16, BF16, FP8, FP4 };
template <Element E>
constexpr u32 BITS = E == FP4 ? 4 : E == FP8 ? 8 : 16;
constexpr u32 STEP = 16;  // elements of K that are summed at a time

INLINE float from_f16(u32 half) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((unsigned short)half));
  return wide;
}

INLINE float from_e4m3(u32 byte) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)byte));
  return from_f16(pair);
}

// Element `index` of a word. `type` is the descriptor's, which in FP8 is 1 for e5m2.
template <Element E>
INLINE float widen(u32 word, u32 index, u32 type) {
  if (E == BF16) return as_float(index ? word & 0xFFFF0000u : word << 16);
  word >>= BITS<E> * index;
  if (E == FP4) return SmallFloat{2, 1}.decode(word);
  return E == F16 ? from_f16(word) : type ? from_f16(word << 8) : from_e4m3(word);
}

template <Element E>
INLINE float load_one(u32 address, u32 index, u32 type) {
  u32 word;
  if (BITS<E> == 16) asm volatile("ld.shared::cluster.u16 %0, [%1];" : "=r"(word) : "r"(address));
  else asm volatile("ld.shared::cluster.u8 %0, [%1];" : "=r"(word) : "r"(address));
  return widen<E>(word, E == FP4 ? index % 2 : 0, type);
}

INLINE uint4 load_chunk(u32 address) {
  uint4 w;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w) : "r"(address));
  return w;
}

template <Element E>
INLINE void load_eight(u32 address, u32 type, float (&values)[8]) {
  uint4 w{};
  if (E == FP4) asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(w.x) : "r"(address));
  else if (E == FP8) asm volatile("ld.shared::cluster.v2.u32 {%0, %1}, [%2];" : "=r"(w.x), "=r"(w.y) : "r"(address));
  else w = load_chunk(address);
  const u32 words[] = {w.x, w.y, w.z, w.w};
#pragma unroll
  for (u32 i = 0; i < 8; i++) values[i] = widen<E>(words[i * BITS<E> / 32], i % (32 / BITS<E>), type);
}

// Each warp's 32 lanes hold a copy of the scales, with those of 32 rows in a column (9.7.16.10.7).
INLINE float scale_of(const MmaShape& shape, const u32* tmem, u32 address, u32 byte, u32 lane, u32 row, u32 k) {
  u32 word = tmem[(column_in(address) + row / 32) * LANES + lane / 32 * 32 + row % 32];
  u32 code = bits(word, 8 * (byte + k / shape.scale_block()), 8);
  return shape.scales_are_ue8m0() ? from_ue8m0(code) : from_e4m3(code & 127);
}

// A thread takes two lanes at a time, and eight columns of them. A lane takes its A from the same lane of TMEM,
// even where two lanes stand for one row. A pair's CTAs each hold half of B.
template <Element E>
INLINE void multiply(const Mma& mma, Cta* cta, Team team) {
  const MmaShape shape = mma.shape;
  const MatrixDescriptor a{mma.a}, b{mma.b};
  const bool scaled = BITS<E> < 16 && USES_MMA_SCALED && shape.scaled();
  const u32 apart = shape.half_lanes() ? 8 : 16, rows_of_b = shape.n() / shape.ctas(), window = cta->window;
  const u32 first_window = in_group(cta, shape.ctas(), 0)->window, second_window = in_group(cta, shape.ctas(), 1)->window;
  u32* tmem = cta->tmem;
#pragma unroll 1
  for (u32 unit = team.rank(); unit < 4 * apart; unit += team.size()) {
    const u32 lane = lane_in(mma.d) + unit / apart * 32 + unit % apart, first_n = shape.first_n_of(lane);
    float* d = reinterpret_cast<float*>(tmem) + column_in(mma.d) * LANES + lane;
#pragma unroll 1
    for (u32 k0 = 0; k0 < 256 / BITS<E>; k0 += STEP) {
      float rows[2][STEP], row_scales[2];
#pragma unroll
      for (u32 r = 0; r < 2; r++) {
        u32 row = shape.row_of(lane + r * apart), in_word = 32 / BITS<E>;
        const u32* cells = tmem + (column_in(mma.a) + k0 / in_word) * LANES + lane + r * apart;
#pragma unroll
        for (u32 k = 0; k < STEP; k++)
          rows[r][k] = shape.flags & MMA_A_IN_TMEM
                           ? widen<E>(cells[k / in_word * LANES], k % in_word, shape.a_type())
                           : load_one<E>(window + a.address(shape.a_is_mn_major(), row, k0 + k, BITS<E>), k, shape.a_type());
        if (scaled) row_scales[r] = scale_of(shape, tmem, mma.a_scales, shape.a_scale_byte(), lane, row, k0);
      }
      const bool accumulate = k0 || shape.flags & MMA_ACCUMULATE;
#pragma unroll 1
      for (u32 column = 0; column < shape.columns(); column += 8) {
        const bool second = first_n + column >= rows_of_b;
        const u32 n = first_n + column - (second ? rows_of_b : 0), b_window = second ? second_window : first_window;
        float sums[2][8] = {}, before[2][8], values[8];
#pragma unroll
        for (u32 i = 0; i < 16; i++) before[i / 8][i % 8] = accumulate ? d[(column + i % 8) * LANES + i / 8 * apart] : 0.f;
        if (E != FP4 && shape.b_is_mn_major()) {
#pragma unroll
          for (u32 k = 0; k < STEP; k++) {
            load_eight<E>(b_window + b.address(true, n, k0 + k, BITS<E>), shape.b_type(), values);
#pragma unroll
            for (u32 i = 0; i < 16; i++) sums[i / 8][i % 8] = fmaf(rows[i / 8][k], values[i % 8], sums[i / 8][i % 8]);
          }
        } else {
#pragma unroll
          for (u32 chunk = 0; chunk < 16; chunk++) {
            u32 j = chunk / 2, k = chunk % 2 * 8;
            load_eight<E>(b_window + b.address(false, n + j, k0 + k, BITS<E>), shape.b_type(), values);
#pragma unroll
            for (u32 i = 0; i < 16; i++) sums[i / 8][j] = fmaf(rows[i / 8][k + i % 8], values[i % 8], sums[i / 8][j]);
          }
        }
#pragma unroll
        for (u32 i = 0; i < 16; i++) {
          float sum = sums[i / 8][i % 8];
          // In double, since the product of two scales may be out of range where the result is not.
          if (scaled) sum = double(sum) * row_scales[i / 8] * scale_of(shape, tmem, mma.b_scales, shape.b_scale_byte(), lane, column + i % 8, k0);
          d[(column + i % 8) * LANES + i / 8 * apart] = before[i / 8][i % 8] + sum;
        }
      }
    }
  }
}

// The last generic write to an operand with this many rows of 32 bytes.
INLINE u64 last_write(Cta* cta, MatrixDescriptor matrix, bool mn_major, u32 rows, u32 element_bits, Team team) {
  u64 last = 0;
  u32 in_chunk = 128 / element_bits;
#pragma unroll 4
  for (u32 i = team.rank(); i < 2 * rows; i += team.size()) {
    u32 mn = mn_major ? i / 2 & -in_chunk : i / 2, k = mn_major ? i & (2 * in_chunk - 1) : i % 2 * in_chunk;
    last = max(last, __ldcg(write_of(cta, matrix.address(mn_major, mn, k, element_bits))));
  }
  return last;
}

// A bit for each 8 columns that these touch, or with `whole`, that they cover.
INLINE u64 column_mask(u32 first, u32 count, bool whole = false) {
  u32 start = (first + (whole ? 7 : 0)) / 8, end = min(64u, (first + count + (whole ? 0 : 7)) / 8);
  return start < end ? ~0ull >> (64 - (end - start)) << start : 0;
}

// Warn of a tcgen05.ld or tcgen05.st that its warp has not waited for, and that this MMA does not commute with.
INLINE void check_unwaited(const Operation& operation, Cta* cta, Team team) {
  const Mma& mma = operation.mma;
  u64 written = column_mask(column_in(mma.d), mma.shape.columns(), true);
  u64 read = mma.shape.flags & MMA_A_IN_TMEM ? column_mask(column_in(mma.a), 8, true) : 0;
  for (u32 index = team.rank(); index < 32 && !mma.shape.half_lanes(); index += team.size()) {
    volatile Warp& warp = cta->warps[index];
    u64 loads = warp.unwaited[0], stores = warp.unwaited[1];
    if (loads & written) report(LOAD_NOT_WAITED, warp.unwaited_line[0], operation.line);
    if (stores & (written | read)) report(STORE_NOT_WAITED, warp.unwaited_line[1], operation.line);
  }
}

// This CTA's part of the MMA. Each CTA of a pair has the operation in its own queue.
__device__ __noinline__ void run_mma(const Operation& operation, Cta* cta, Team team) {
  const Mma mma = operation.mma;
  const MmaShape shape = mma.shape;
  u64 write = last_write(cta, {mma.b}, shape.b_is_mn_major(), shape.n() / shape.ctas(), shape.element_bits(), team);
  if (!(shape.flags & MMA_A_IN_TMEM))
    write = max(write, last_write(cta, {mma.a}, shape.a_is_mn_major(), shape.rows(), shape.element_bits(), team));
  check_read(operation, write);
  check_unwaited(operation, cta, team);
  team.merge();
  if (USES_MMA_FP4 && shape.element_bits() == 4) multiply<FP4>(mma, cta, team);
  else if (USES_MMA_FP8 && shape.element_bits() == 8) multiply<FP8>(mma, cta, team);
  else if (USES_MMA_16 && shape.a_type()) multiply<BF16>(mma, cta, team);
  else if (USES_MMA_16) multiply<F16>(mma, cta, team);
}

// Each CTA of a pair copies from its own shared memory. Fewer than 128 rows are repeated over the lanes.
__device__ __noinline__ void run_copy(const Operation& operation, Cta* cta, Team team) {
  const Copy copy = operation.copy;
  u64 write = 0;
  for (u32 i = team.rank(); i < LANES * copy.row_bytes / 16; i += team.size()) {
    u32 lane = i % LANES, byte = i / LANES * 16, row = copy.adjacent_warps ? lane / 64 * 32 + lane % 32 : lane % copy.rows;
    u32 address = MatrixDescriptor{copy.source}.address(false, row, byte, 8);
    write = max(write, __ldcg(write_of(cta, address)));
    uint4 chunk = load_chunk(in_cta(cta, address));
    u32* cells = cta->tmem + (column_in(copy.destination) + byte / 4) * LANES + lane;
    cells[0] = chunk.x, cells[LANES] = chunk.y, cells[2 * LANES] = chunk.z, cells[3 * LANES] = chunk.w;
  }
  check_read(operation, write);
}
