// Passes over an output. Each block writes its own part of the result, and the host puts them together.
#include "common.cuh"
#include "structures.h"

// x of oracle/checks.py: the error, less half the gap from `bits` to its neighbour on the side of `exact`.
__device__ inline double excess_error(u16 bits, i64 dtype, double exact) {
  u16 size = bits & 0x7FFF, largest = dtype == BF16 ? 0x7F7F : 0x7BFF;
  double out = widened(bits, dtype);
  bool outward = ((exact - out) * out > 0 && size < largest) || size == 0;
  double gap = fabs(widened(outward ? size + 1 : size - 1, dtype) - fabs(out));
  return fmax(fabs(out - exact) - gap / 2, 0.0);
}

__device__ inline double sign(double x) { return (x > 0) - (x < 0); }

// Checks `out`, or if that is null, the right output times `gain`. `lse` may be null too.
KERNEL check(const u16 *out, double gain, const float *lse, i64 dtype, i64 count, i64 width, const double *exact,
             const float *bounds, const float *deviation, const Row *rows, const unsigned *tally, Checked *results) {
  double malformed = 0, element = 0, bias = 0, averaged = 0, of_lse = 0;
  EACH(i, count * width) {
    double o = exact[i], flags = rows[i / width].flags;
    u16 bits = out ? out[i] : narrowed(o * gain, dtype);
    double value = widened(bits, dtype), x = excess_error(bits, dtype, o);
    malformed += !(fabs(value) < INFINITE) || ((i64)flags & EMPTY && value != 0);
    if (x != 0) element = Most()(element, x / bounds[i]);
    if ((i64)flags & AVERAGED) bias += sign(value - o) * sign(o) * x / deviation[i], averaged++;
  }
  if (lse) EACH(i, count) {
    if (lse[i] != rows[i].lse) of_lse = Most()(of_lse, fabs(lse[i] - rows[i].lse) / rows[i].lse_bound);
  }
  Checked result;
  result.flags = tally[0], result.distinct = tally[1];
  result.malformed = reduced<Sum>(malformed), result.element = reduced<Most>(element);
  result.bias = reduced<Sum>(bias), result.averaged = reduced<Sum>(averaged), result.lse = reduced<Most>(of_lse);
  if (!threadIdx.x) results[blockIdx.x] = result;
}

KERNEL apart(const void *a, i64 a_dtype, const void *b, i64 b_dtype, i64 count, Apart *results) {
  double most = 0, squares = 0, ab = 0, aa = 0, bb = 0;
  EACH(i, count) {
    double x = element(a, a_dtype, i), y = element(b, b_dtype, i);
    most = Most()(most, fabs(x - y)), squares += (x - y) * (x - y), ab += x * y, aa += x * x, bb += y * y;
  }
  Apart result;
  result.most = reduced<Most>(most), result.squares = reduced<Sum>(squares);
  result.ab = reduced<Sum>(ab), result.aa = reduced<Sum>(aa), result.bb = reduced<Sum>(bb);
  if (!threadIdx.x) results[blockIdx.x] = result;
}

// A sum of hashes of each word and its place, so the order of the threads does not matter.
KERNEL checksum(const u16 *words, i64 count, u64 *results) {
  u64 sum = 0;
  EACH(i, count) sum += mix(((u64)i << 16 | words[i]) * GAMMA + GAMMA);
  sum = reduced<Sum>(sum);
  if (!threadIdx.x) results[blockIdx.x] = sum;
}
