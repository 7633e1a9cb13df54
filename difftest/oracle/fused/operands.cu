// Copies of q, k, v and dO in the forms that the matrix products take.
#include "logits.cuh"

__device__ inline float rounded(float x) { return from_bf16(to_bf16(x)); }

// Each thread block copies one line: row `first + line` of a head, or zeros where that is outside [low, high).
// `wide` gets it in float64. `narrow` gets `count` copies side by side, whose `Form`s are the nibbles of `forms`.
// Each copy is padded to `padded` columns. COARSE is a multiple of 2^-bits of a power of two above the line.
KERNEL copy_lines(Block b, const void *x, i64 dtype, i64 width, i64 padded, i64 are_keys, i64 first, i64 lines, i64 low,
                  i64 high, double *wide, Four<u16> *narrow, i64 count, u64 forms, i64 bits, Norms *norms) {
  unsigned own = blockIdx.x / (unsigned)lines, head = b.first_head + own, line = first + blockIdx.x % (unsigned)lines;
  bool valid = line >= low && line < high;
  i64 start = width * (!valid ? 0 : are_keys ? key_index(b, head, line) : Query(b, head, line).index);
  int columns = valid ? width : 0;
  if (wide) IN_BLOCK(c, padded) wide[blockIdx.x * padded + c] = c < columns ? element(x, dtype, start + c) : 0;
  auto load = [&](int quad) {
    Four<float> values;
    if (dtype == BF16 && width % 4 == 0 && 4 * quad < columns && (u64)x % 8 == 0) {
      Four<u16> words = ((const Four<u16> *)x)[start / 4 + quad];
      FOUR(i) values[i] = from_bf16(words[i]);
    } else {
      FOUR(i) values[i] = 4 * quad + i < columns ? element(x, dtype, start + 4 * quad + i) : 0;
    }
    return values;
  };

  float magic = 0, whole = 0, rest = 0, early = line < b.cut;
  if (norms) {
    float largest = 0;
    IN_BLOCK(quad, padded / 4) {
      Four<float> values = load(quad);
      FOUR(i) largest = fmaxf(largest, fabsf(values[i]));
    }
    // Adding this and taking it off again rounds to the grid.
    magic = __uint_as_float(__float_as_uint(reduced<Most>(largest)) & 0x7F800000) * (3 << (23 - bits));
  }
  IN_BLOCK(quad, padded / 4) {
    Four<float> values = load(quad), coarse, fine;
    FOUR(i) coarse[i] = values[i] + magic - magic, fine[i] = values[i] - coarse[i];
    FOUR(i) whole += values[i] * values[i], rest += fine[i] * fine[i];
    for (int copy = 0; copy < count; copy++) {
      Four<u16> words;
#define AS(form, value) case form: FOUR(i) words[i] = to_bf16(value); break
      switch (forms >> 4 * copy & 15) {
        AS(SIZE, fabsf(values[i]));
        AS(SQUARE, values[i] * values[i]);
        AS(SIGN, (values[i] > 0) - (values[i] < 0));
        AS(FIRST, values[i]);
        AS(SECOND, values[i] - rounded(values[i]));
        AS(COARSE, coarse[i]);
        AS(LOW, fine[i]);
        AS(LOWER, fine[i] - rounded(fine[i]));
        AS(EARLY_FIRST, early * values[i]);
        default: AS(EARLY_SECOND, early * (values[i] - rounded(values[i])));
      }
      narrow[(blockIdx.x * count + copy) * (padded / 4) + quad] = words;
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
