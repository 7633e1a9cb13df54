// Copies of q, k, v and dO in the forms that the matrix products take.
#include "logits.cuh"

// Each thread block copies one line: row `first + line` of a head, or zeros where that is outside [low, high).
// `wide` gets it in float64. `narrow` gets `count` copies side by side, whose `Form`s are the nibbles of `forms`.
// Each copy is padded to `padded` columns. COARSE is a multiple of 2^-bits of a power of two above the line.
// `factors` may hold a number for each row of q and each copy, which multiplies it.
KERNEL copy_lines(Block b, const void *x, i64 dtype, i64 width, i64 padded, i64 are_keys, i64 first, i64 lines, i64 low,
                  i64 high, double *wide, Four<u16> *narrow, i64 count, u64 forms, i64 bits, Norms *norms, const float *factors) {
  unsigned own = blockIdx.x / (unsigned)lines, head = b.first_head + own, line = first + blockIdx.x % (unsigned)lines;
  bool valid = line >= low && line < high;
  const i64 index = !valid ? 0 : are_keys ? key_index(b, head, line) : Query(b, head, line).index, start = index * width;
  const int columns = valid && index >= 0 ? width : 0, quads = padded / 4;
  const bool whole_quads = dtype == BF16 && width % 4 == 0 && (u64)x % 8 == 0;
  narrow += blockIdx.x * count * quads;
  if (wide) IN_BLOCK(c, padded) wide[blockIdx.x * padded + c] = c < columns ? element(x, dtype, start + c) : 0;
  auto load = [&](int quad) {
    if (whole_quads) return 4 * quad < columns ? from_bf16(((const Four<u16> *)x)[start / 4 + quad]) : Four<float>{};
    Four<float> values;
    FOUR(i) values[i] = 4 * quad + i < columns ? element(x, dtype, start + 4 * quad + i) : 0;
    return values;
  };

  // This pass also brings the line into L1.
  float largest = 0, whole = 0, rest = 0, early = line < b.cut;
#pragma unroll 4
  IN_BLOCK(quad, quads) {
    Four<float> values = load(quad);
    FOUR(i) largest = fmaxf(largest, fabsf(values[i])), whole += values[i] * values[i];
  }
  // Adding this and taking it off again rounds to the grid.
  const float magic = __uint_as_float(__float_as_uint(reduced<Most>(largest)) & 0x7F800000) * (3 << (23 - bits));
  IN_BLOCK(quad, quads) {
    Four<float> values = load(quad), coarse, fine, y;
    FOUR(i) coarse[i] = values[i] + magic - magic, fine[i] = values[i] - coarse[i], rest += fine[i] * fine[i];
    for (int copy = 0; copy < (int)count; copy++) {
      unsigned form = forms >> 4 * copy & 15;
      switch (form) {
        case SIZE: FOUR(i) y[i] = fabsf(values[i]); break;
        case SQUARE: FOUR(i) y[i] = values[i] * values[i]; break;
        case SIGN: FOUR(i) y[i] = (values[i] > 0) - (values[i] < 0); break;
        case COARSE: y = coarse; break;
        case LOW: y = fine; break;
        case LOWER: y = remainder(fine); break;
        case SECOND: case EARLY_SECOND: y = remainder(values); break;
        default: y = values;
      }
      float factor = form >= EARLY_FIRST ? early : factors ? factors[index * count + copy] : 1;
      FOUR(i) y[i] *= factor;
      narrow[copy * quads + quad] = to_bf16(y);
    }
  }
  if (!norms) return;
  // The term under each root stands for the squares that underflow.
  whole = sqrtf(reduced<Sum>(whole) + 0x1p-126f), rest = sqrtf(reduced<Sum>(rest) + 0x1p-126f);
  if (threadIdx.x) return;
  if (!are_keys) return void(norms[blockIdx.x] = {whole, rest});
  // Numbers of one sign are ordered as their bits are.
  if (!(whole <= norms[own].whole)) atomicMax((unsigned *)&norms[own].whole, __float_as_uint(whole));
  if (!(rest <= norms[own].low)) atomicMax((unsigned *)&norms[own].low, __float_as_uint(rest));
}
