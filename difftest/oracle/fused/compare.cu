// Passes over an output. Each block writes its own part of the result, and the host puts them together.
#include "common.cuh"
#include "structures.h"

// The numbers that round to `bits`.
struct Rounded {
  float value;
  double low, high;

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
  const i64 all = count * width;
  EACH(quad, (all + 3) / 4) {
    const i64 first = 4 * quad;
    auto load = [&](const float *x) { return x ? load_four(x, first, all) : Four<float>{}; };
    Four<double> exact = load_four(right.out, first, all);
    Four<unsigned> bits = out ? load_bits(out, dtype, first, all) : Four<unsigned>{};
    Four<float> bound = load(right.bound), deviation = load(right.deviation), own_error = load(right.own_error), rms = load(right.rms);
    i64 row = all >> 32 ? first / width : unsigned(first) / unsigned(width), end = (row + 1) * width;
    unsigned flags = right.flags[row];
    float biases[3] = {}, noise = 0;
    FOUR(i) if (first + i < all) {
      if (first + i == end) flags = right.flags[++row], end += width;
      const double o = exact[i];
      const Rounded got(out ? bits[i] : narrowed(o * gain, dtype), dtype);
      float own = own_error[i], x = got.excess(o), least = got.excess(o + own), most = got.excess(o - own), size = fmaxf(-least, most);
      malformed |= !(fabsf(got.value) + bound[i] < float(INFINITE)) || o != o || (flags & EMPTY && got.value != 0);
      averaged += bool(flags & AVERAGED);
      if (size == 0) continue;
      float inverse = 1 / bound[i];
      element = fmaxf(element, fabsf(x) * inverse), most_element = fmaxf(most_element, size * inverse);
      if (!(flags & AVERAGED)) continue;
      float unit = 1 / deviation[i], signed_unit = o > 0 ? unit : o < 0 ? -unit : 0;
      bool signless = fabs(o) < own;
      biases[0] += x * signed_unit;
      biases[1] += signless ? -size * unit : fminf(least * signed_unit, most * signed_unit);
      biases[2] += signless ? size * unit : fmaxf(least * signed_unit, most * signed_unit);
      if (right.rms) noise += (size / rms[i]) * (size / rms[i]);
    }
    bias += biases[0], least_bias += biases[1], most_bias += biases[2], squares += noise;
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

__device__ inline Four<double> load_numbers(const void *x, int dtype, i64 first, i64 count) {
  if (dtype == FP64) return load_four((const double *)x, first, count);
  Four<unsigned> bits = load_bits(x, dtype, first, count);
  return {widened(bits[0], dtype), widened(bits[1], dtype), widened(bits[2], dtype), widened(bits[3], dtype)};
}

KERNEL apart(const void *a, i64 a_dtype, const void *b, i64 b_dtype, i64 count, Apart *results) {
  double most = 0, squares = 0, ab = 0, aa = 0, bb = 0;
  EACH(quad, (count + 3) / 4) {
    Four<double> x = load_numbers(a, a_dtype, 4 * quad, count), y = load_numbers(b, b_dtype, 4 * quad, count);
    FOUR(i) most = Most()(most, fabs(x[i] - y[i])), squares += (x[i] - y[i]) * (x[i] - y[i]), ab += x[i] * y[i], aa += x[i] * x[i], bb += y[i] * y[i];
  }
  Apart result;
  result.most = reduced<Most>(most), result.squares = reduced<Sum>(squares);
  result.ab = reduced<Sum>(ab), result.aa = reduced<Sum>(aa), result.bb = reduced<Sum>(bb);
  if (!threadIdx.x) results[blockIdx.x] = result;
}

// A sum of hashes of each word and its place, so the order of the threads does not matter.
KERNEL checksum(const u16 *words, i64 count, u64 *results) {
  u64 sum = 0;
  EACH(quad, (count + 3) / 4) {
    Four<u16> four = load_four(words, 4 * quad, count);
    FOUR(i) if (u64 place = 4 * quad + i; place < count) sum += mix((place << 16 | four[i]) * GAMMA + GAMMA);
  }
  sum = reduced<Sum>(sum);
  if (!threadIdx.x) results[blockIdx.x] = sum;
}

// `differs` and `holds` set `flag` to 1, or leave it.
template <class T> __device__ void flag_difference(const T *a, const T *b, i64 count, int *flag) {
  EACH(quad, (count + 3) / 4) {
    Four<T> x = load_four(a, 4 * quad, count), y = load_four(b, 4 * quad, count);
    if ((x[0] ^ y[0]) | (x[1] ^ y[1]) | (x[2] ^ y[2]) | (x[3] ^ y[3])) *flag = 1;
  }
}

KERNEL differs(const void *a, const void *b, i64 bytes, int *flag) {
  if (((u64)a | (u64)b | bytes) % 4) flag_difference((const u16 *)a, (const u16 *)b, bytes / 2, flag);
  else flag_difference((const unsigned *)a, (const unsigned *)b, bytes / 4, flag);
}

KERNEL holds(const void *x, i64 dtype, i64 count, i64 bits, int *flag) {
  EACH(quad, (count + 3) / 4) {
    Four<unsigned> four = load_bits(x, dtype, 4 * quad, count);
    FOUR(i) if (four[i] == bits) *flag = 1;
  }
}

KERNEL mark(int *place, i64 value) { *place = value; }
