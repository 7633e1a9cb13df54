// Passes over an output. Each block writes its own part of the result, and the host puts them together.
#include "common.cuh"
#include "structures.h"

// The numbers that round to `bits`.
struct Rounded {
  double value, low, high;

  __device__ Rounded(unsigned bits, int dtype) {
    unsigned size = bits & (dtype == FP32 ? 0x7FFFFFFF : 0x7FFF);
    unsigned largest = dtype == FP32 ? 0x7F7FFFFF : dtype == BF16 ? 0x7F7F : 0x7BFF;
    float number = widened(bits, dtype), above = widened(size + 1, dtype) - fabsf(number);
    float inward = size ? fabsf(number) - widened(size - 1, dtype) : above, outward = size < largest ? above : inward;
    value = number;
    low = value - 0.5 * (number < 0 ? outward : inward), high = value + 0.5 * (number < 0 ? inward : outward);
  }

  // x of oracle/checks.py, with the sign of the error. It falls as `exact` rises.
  __device__ float excess(double exact) const { return exact < low ? low - exact : exact > high ? high - exact : 0; }
};

// Follows the worst error/bound of an LSE or a max logit.
__device__ inline void check_row(float x, double exact, double bound, double own_error, double &ratio, double &most) {
  double error = x == exact ? 0 : fabs(x - exact);
  ratio = Most()(ratio, error / bound), most = Most()(most, (error + own_error) / bound);
}

// Checks `out`, or if that is null, the right values times `gain`. `lse` and `max_logits` may be null too.
KERNEL check(const void *out, double gain, const float *lse, const float *max_logits, i64 dtype, i64 count, i64 width, Results right, Checked *results) {
  float element = 0, most_element = 0;
  double bias = 0, least_bias = 0, most_bias = 0, squares = 0;
  unsigned malformed = 0, averaged = 0;
  EACH(i, count * width) {
    double o = right.out[i];
    unsigned flags = right.flags[count * width >> 32 ? i / width : unsigned(i) / unsigned(width)];
    const Rounded got(out ? load_bits(out, dtype, i) : narrowed(o * gain, dtype), dtype);
    float own = right.own_error ? right.own_error[i] : 0, bound = right.bound[i];
    float x = got.excess(o), least = got.excess(o + own), most = got.excess(o - own), size = fmaxf(-least, most);
    malformed |= !(fabs(got.value) + bound < INFINITE) || o != o || (flags & EMPTY && got.value != 0);
    if (size > 0) element = fmaxf(element, fabsf(x) / bound), most_element = fmaxf(most_element, size / bound);
    if (!(flags & AVERAGED)) continue;
    averaged++;
    if (size == 0) continue;
    float unit = ((o > 0) - (o < 0)) / right.deviation[i], either = size / right.deviation[i];
    bool signless = fabs(o) < own;
    bias += x * unit, least_bias += signless ? -either : fminf(least * unit, most * unit), most_bias += signless ? either : fmaxf(least * unit, most * unit);
    if (right.rms) squares += (size / right.rms[i]) * (size / right.rms[i]);
  }
  Checked result = {};
  if (lse || max_logits) {
    EACH(i, count) {
      const Row &r = right.rows[i];
      if (lse) check_row(lse[i], r.returned_lse, r.returned_lse_bound, r.own_error, result.lse, result.most_lse);
      if (max_logits) check_row(max_logits[i], r.row_max, r.row_max_bound, r.own_logit_error, result.max_logits, result.most_max_logits);
    }
    result.lse = reduced<Most>(result.lse), result.most_lse = reduced<Most>(result.most_lse);
    result.max_logits = reduced<Most>(result.max_logits), result.most_max_logits = reduced<Most>(result.most_max_logits);
  }
  result.flags = right.tally[0], result.distinct = right.tally[1];
  result.malformed = reduced<Any>(malformed), result.element = reduced<Most>(element), result.most_element = reduced<Most>(most_element);
  result.averaged = reduced<Sum>(averaged), result.squares = reduced<Sum>(squares);
  result.bias = reduced<Sum>(bias), result.least_bias = reduced<Sum>(least_bias), result.most_bias = reduced<Sum>(most_bias);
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

KERNEL mark(int *place, i64 value) { *place = value; }
