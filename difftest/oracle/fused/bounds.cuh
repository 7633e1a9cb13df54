// From a row's products with V to its output and bounds: the second half of oracle/reference.py.
#pragma once
#include "logits.cuh"

constexpr float ROOT_THIRD = 0.57735027f;

// Four columns of one row of some `Parts`. Absent ones add up to 0.
struct Columns {
  i64 head, row;
  int quad;

  template <class T> __device__ Four<T> load(const Parts &parts, int part, int offset = 0) const {
    return ((const Four<T> *)((const T *)parts.data + head * parts.head + part * parts.part + row * parts.row + offset))[quad];
  }
  __device__ Four<float> operator()(const Parts &parts, int offset = 0) const { return parts.count ? load<float>(parts, 0, offset) : Four<float>{}; }
  __device__ Four<float> sizes(const Parts &parts) const {
    Four<float> sum = {};
#pragma unroll 4
    for (int part = 0; part < parts.count; part++) {
      Four<float> x = load<float>(parts, part);
      FOUR(i) sum[i] += fabsf(x[i]);
    }
    return sum;
  }
  // Over the parts, and over the pieces of V, which lie side by side.
  __device__ void add(const Block &b, const Parts &parts, Four<double> &sum) const {
    if (parts.dtype == FP64) {
      Four<double> x = load<double>(parts, 0);
      FOUR(i) sum[i] += x[i];
      return;
    }
    const int count = parts.count;
    for (int piece = 0; piece < b.pieces; piece++) {
#pragma unroll 4
      for (int part = 0; part < count; part++) {
        Four<float> x = load<float>(parts, part, piece * b.columns);
        FOUR(i) sum[i] += x[i];
      }
    }
  }
};

// Four columns of a result whose rows are `width` long, of which `count` may be left.
struct Quad {
  i64 start;
  int width, count;

  template <class T> __device__ void store(T *result, Four<T> values) const {
    if (width % 4 == 0) *(Four<T> *)(result + start) = values;
    else FOUR(i) if (i < count) result[start + i] = values[i];
  }
};

__device__ inline double finite_size(double x) { return fabs(x) < INFINITE ? fabs(x) : 0; }

// `tally` starts as zeros: the flags of all rows, the number of distinct averaged ones, and a hash set of those.
__device__ void count_row(const Block &b, unsigned *tally, unsigned flags, float signature) {
  if (flags & ~tally[0]) atomicOr(tally, flags);
  if (!(flags & AVERAGED)) return;
  unsigned key = ~__float_as_uint(signature), *set = tally + 2;
  // The set has twice as many slots as there are rows, so a free one is always found.
  for (u64 slot = (mix(key) >> 32) * b.distinct_slots >> 32;; slot = slot + 1 == b.distinct_slots ? 0 : slot + 1) {
    unsigned found = atomicCAS(set + slot, 0u, key);
    if (!found) atomicAdd(tally + 1, 1u);
    if (!found || found == key) return;
  }
}

// The products of the `Planes` with V are:
//   early + low, late: e @ v before the last tile, and within it      moments: e @ |v| beside e @ v^2
//   tied, tiny_tied, squared: with v^2      tiny: with |v|      counted: with sign(v)
//   ranges, tiny_ranges: e @ v and t @ v, for each range of H
__device__ void bound_row(const Block &b, const Weighed w, const Products &products, i64 head, i64 row, const Results &results) {
  const Query query = own_query(b);
  double of_keys = w.peak + log(w.sum), lse = of_keys, p_sink = 0, sink_error = 0, without_sink = w.visible ? 1 / w.sum : 0, f = without_sink;
  if (b.sinks) {
    double sink = b.sinks[query.head_q], top = fmax(of_keys, sink);
    lse = fabs(top) == INFINITE ? top : top + log(exp(of_keys - top) + exp(sink - top));
    p_sink = fabs(sink) == INFINITE ? sink > 0 : exp(sink - lse), sink_error = 0x1p-21 * p_sink * finite_size(sink);
    if (b.normalized && w.visible) f = exp(w.peak - lse);
  }
  const float factor = f, u = float(b.rounding + b.exp) + (w.noise ? expm1f(fminf(w.noise, 20)) : 0), R = sqrtf(w.ties * f * f + p_sink * p_sink);
  const float c = u * fminf(4 * R, 1) + float(sink_error), e_a = float(w.visible / b.block + 8) * 0x1p-23f, lost = w.lost;
  const float drift = expm1f(fminf((b.normalized ? 1 : 2) * w.error, 20)), of_l1 = e_a + 0x1p-21f * float(w.magnitude), row_sum = w.sum;
  const double kept = w.before_cut * f + p_sink, to_truncated = !b.normalized ? w.sum : kept > 0 ? 1 / kept : 0;
  // The RMS and the most of each weight's relative error. `more` covers the terms of second order, while they
  // are small. Beyond that, the row settles nothing.
  const float shift = (b.normalized ? 1 : 2) * w.own_logit_error, more = shift < 0.01f ? 1.03f : 1e9f;
  const float own = more * (float(w.own_error) + shift), own_most = more * (0x1p-14f + shift);
  const int width = b.head_dim_v;
  double total = 0;
  unsigned flags = (w.visible == 0) * EMPTY | (b.normalized && w.visible && R < 0.25f) * AVERAGED;
  IN_BLOCK(quad, (width + 3) / 4) {
    const Columns of{head, row, quad};
    Four<float> l1 = of(products.moments), second = of(products.moments, b.columns), tied = of(products.tied), tiny = of(products.tiny);
    Four<double> early = {}, exact = {};
    of.add(b, products.early, early), of.add(b, products.low, early), of.add(b, products.late, exact);
    Four<float> narrow = {}, cut_off = {};
    if (b.fp8_p) {
      Four<float> ranges = of.sizes(products.tiny_ranges), squares = of(products.tiny_tied);
      FOUR(i) tiny[i] = fminf(tiny[i], ranges[i] + 4 * sqrtf(squares[i]));
    }
    if (products.ranges.count) {  // narrow.py
      Four<float> ranges = of.sizes(products.ranges), squares = of(products.squared), agreeing = of(products.counted);
      if (b.counts) FOUR(i) {
        float n = w.counted, keys = b.narrow ? 2 : 16, steps = fminf(n / keys, sqrtf(n / keys) + fabsf(agreeing[i]) / keys) + 8;
        float size = fminf(l1[i], ranges[i] + 3 * sqrtf(squares[i])) * factor;
        cut_off[i] = b.narrow ? fminf(n / 2 + 8, steps + n / 32) * float(b.narrow) * size : steps * (float(b.accumulator) * size + 0x1p-25f * factor);
      }
      FOUR(i) narrow[i] = cut_off[i] + float(b.partials) * fminf(l1[i], ranges[i] + 4 * sqrtf(tied[i])) * factor;
      if (b.partials && b.partials < 0x1p-10 && w.visible) FOUR(i) narrow[i] += 0x1p-25f;
    }
    Four<float> most, usual, rms, own_error, truncated;
    FOUR(i) {
      exact[i] = (early[i] + exact[i]) * f, early[i] *= f * to_truncated;
      float o = fabs(exact[i]), L1 = l1[i] * factor, squares = second[i] * factor, L2 = sqrtf(tied[i]) * factor;
      float rounding = u * fminf(L1, 4 * L2), F = of_l1 * L1 + tiny[i] + narrow[i] + 0x1p-126f;
      own_error[i] = results.own_error ? fminf(own * sqrtf(squares + 0x1p-126f), own_most * L1) + own * o + float(b.sum_error) * L1 : 0;
      if (b.normalized) {
        // bf16 may have raised the squares, and a difference would magnify that.
        F += drift * fminf(sqrtf(fmaxf(squares * (1 - 0x1p-7f) - o * o, 0)), L1 + o) + lost * o;
        most[i] = rounding + c * o + F, usual[i] = u * (L2 + R * o) * ROOT_THIRD + F + 9 * cut_off[i];
      } else {
        most[i] = usual[i] = row_sum * (rounding + drift * L1 + F);
        exact[i] *= w.sum, own_error[i] *= row_sum;
      }
      if (results.rms) rms[i] = hypotf(u * L2 * ROOT_THIRD, F - tiny[i] / 2);
      float right = exact[i], part = truncated[i] = early[i];
      // A wrong output's excess is at least its error less two roundings of it.
      float least = most[i] * float(1 / CLEAR) + float(b.out_underflow) + own_error[i], rounded = 4 * b.out_rounding;
      auto clearly_fails = [&](float x) { return fabsf(x - right) - rounded * fabsf(x) > least; };
      total += exact[i];
      flags |= (exact[i] != 0) * NONZERO | (early[i] != 0) * HAS_CUT;
      flags |= (fabs(early[i] - exact[i]) > 1e-9 * fabs(exact[i]) + 4 * own_error[i]) * CUT_DIFFERS;
      flags |= clearly_fails(0) * ZEROS_FAIL | clearly_fails(1.1f * right) * GAIN_FAILS | clearly_fails(part) * CUT_FAILS;
      flags |= !(most[i] + squares + L2 + float(w.magnitude) + fabsf(right) + own_error[i] < 1e38f) * OVERFLOWED;
    }
    const Quad at{query.index * width + 4 * quad, width, width - 4 * quad};
    at.store(results.out, exact), at.store(results.bound, most), at.store(results.deviation, usual);
    if (results.rms) at.store(results.rms, rms);
    if (results.own_error) at.store(results.own_error, own_error);
    Four<u16> words = to_bf16(truncated);
    if (b.dtype == FP16) FOUR(i) words[i] = to_fp16(truncated[i]);
    if (b.dtype == FP32) at.store((float *)results.truncated, truncated);
    else at.store((u16 *)results.truncated, words);
  }
  total = reduced<Sum>(total), flags = reduced<Any>(flags);
  if (threadIdx.x) return;
  auto lse_bound = [&](double lse, double c, double lost) {
    return c + b.exp + w.error + w.noise + e_a + lost + (0x1p-22 + b.lse) * finite_size(lse);
  };
  Row &r = results.rows[query.index];
  r.returned_lse = r.lse = lse, r.returned_lse_bound = r.lse_bound = lse_bound(lse, c, w.lost);
  if (b.sinks && !b.lse_sink)
    r.returned_lse = of_keys, r.returned_lse_bound = lse_bound(of_keys, u * fmin(4 * sqrt(w.ties) * without_sink, 1.0), w.lost_without_sink);
  if (r.returned_lse == -INFINITE) r.returned_lse = b.empty_lse;
  r.row_max = w.peak, r.row_max_bound = w.error + w.noise + 0x1p-21 * finite_size(w.peak) + 0x1p-126;
  r.error = w.error, r.magnitude = w.magnitude, r.own_error = own, r.own_logit_error = w.own_logit_error;
  results.flags[query.index] = flags;
  count_row(b, results.tally, flags, lse + total);
}
