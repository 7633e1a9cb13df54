// From a row's products with V to its output and bounds: the second half of oracle/reference.py.
#pragma once
#include "logits.cuh"

// One row of some `Parts`. Absent ones add up to 0.
struct RowParts {
  const Parts &parts;
  i64 head, row;

  __device__ i64 start(int part) const { return head * parts.head + part * parts.part + row * parts.row; }
  __device__ float operator[](int column) const { return parts.count ? ((const float *)parts.data)[start(0) + column] : 0; }
  __device__ float sizes(int column) const {
    float sum = 0;
    for (int part = 0; part < parts.count; part++) sum += fabsf(((const float *)parts.data)[start(part) + column]);
    return sum;
  }
  // Over the parts, and over the pieces of V, which lie side by side.
  __device__ double total(const Block &b, int column) const {
    if (parts.dtype == FP64) return ((const double *)parts.data)[start(0) + column];
    double sum = 0;
    for (int piece = 0; piece < b.pieces; piece++, column += b.columns) {
#pragma unroll 4
      for (int part = 0; part < parts.count; part++) sum += ((const float *)parts.data)[start(part) + column];
    }
    return sum;
  }
};

__device__ inline double finite_size(double x) { return fabs(x) < INFINITE ? fabs(x) : 0; }

// `tally` starts as zeros: the flags of all rows, the number of distinct averaged ones, and a hash set of those.
__device__ void count_row(const Block &b, unsigned *tally, unsigned flags, float signature) {
  if (flags & ~tally[0]) atomicOr(tally, flags);
  if (!(flags & AVERAGED)) return;
  unsigned key = ~__float_as_uint(signature), *set = tally + 2;
  // The set has twice as many slots as there are rows, so a free one is always found.
  for (u64 slot = mix(key) % b.distinct_slots;; slot = (slot + 1) % b.distinct_slots) {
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
  auto of = [&](const Parts &parts) { return RowParts{parts, head, row}; };
  const Query query = own_query(b);
  double of_keys = w.peak + log(w.sum), lse = of_keys, p_sink = 0, sink_error = 0, without_sink = w.visible ? 1 / w.sum : 0, f = without_sink;
  if (b.sinks) {
    double sink = b.sinks[query.head_q], top = fmax(of_keys, sink);
    lse = fabs(top) == INFINITE ? top : top + log(exp(of_keys - top) + exp(sink - top));
    p_sink = fabs(sink) == INFINITE ? sink > 0 : exp(sink - lse), sink_error = 0x1p-21 * p_sink * finite_size(sink);
    if (b.normalized && w.visible) f = exp(w.peak - lse);
  }
  const double u = b.rounding + b.exp + (w.noise ? expm1(fmin(w.noise, 20.0)) : 0), R = sqrt(w.ties * f * f + p_sink * p_sink);
  const double c = u * fmin(4 * R, 1.0) + sink_error, e_a = (w.visible / b.block + 8) * 0x1p-23;
  const double drift = expm1(fmin((b.normalized ? 1 : 2) * w.error, 20.0)), kept = w.before_cut * f + p_sink;
  // The RMS and the most of each weight's relative error. The factor covers the terms of second order, while
  // they are small. Beyond that, the row settles nothing.
  const double shift = (b.normalized ? 1 : 2) * w.own_logit_error, factor = shift < 0.01 ? 1.03 : 1e9;
  const double own = factor * (w.own_error + shift), own_most = factor * (0x1p-16 + shift);
  double total = 0;
  unsigned flags = (w.visible == 0) * EMPTY | (b.normalized && w.visible && R < 0.25) * AVERAGED;
  IN_BLOCK(j, b.head_dim_v) {
    double part = (of(products.early).total(b, j) + of(products.low).total(b, j)) * f, o = part + of(products.late).total(b, j) * f;
    double L1 = of(products.moments)[j] * f, squares = of(products.moments)[b.columns + j] * f;
    double L2 = sqrtf(of(products.tied)[j]) * f, rounding = u * fmin(L1, 4 * L2);
    double underflow = of(products.tiny)[j], cut_off = 0;
    if (b.fp8_p) underflow = fminf(underflow, of(products.tiny_ranges).sizes(j) + 4 * sqrtf(of(products.tiny_tied)[j]));
    double F = (e_a + 0x1p-21 * w.magnitude) * L1 + underflow + 0x1p-126, ranges = of(products.ranges).sizes(j) * f;
    if (b.counts) {  // narrow.py's `accumulation`
      float n = w.counted, keys = b.narrow ? 2 : 16, steps = fminf(n / keys, sqrtf(n / keys) + fabsf(of(products.counted)[j]) / keys) + 8;
      double size = fmin(L1, ranges + 3 * sqrtf(of(products.squared)[j]) * f);
      F += cut_off = b.narrow ? fminf(n / 2 + 8, steps + n / 32) * b.narrow * size : steps * (b.accumulator * size + 0x1p-25 * f);
    }
    if (b.partials) F += b.partials * fmin(L1, ranges + 4 * L2) + 0x1p-25 * (b.partials < 0x1p-10 && w.visible);
    double own_error = fmin(own * sqrtf(squares + 0x1p-126), own_most * L1) + own * fabs(o) + b.sum_error * L1, most, usual;
    if (b.normalized) {
      // bf16 may have raised the squares, and a difference would magnify that.
      F += drift * fmin(sqrt(fmax(squares * (1 - 0x1p-7) - o * o, 0.0)), L1 + fabs(o)) + w.lost * fabs(o);
      most = rounding + c * fabs(o) + F, usual = u * (L2 + R * fabs(o)) * sqrt(1 / 3.0) + F + 9 * cut_off;
      part = kept > 0 ? part / kept : 0;
    } else {
      most = usual = w.sum * (rounding + drift * L1 + F);
      o *= w.sum, part *= w.sum, own_error *= w.sum;
    }
    i64 to = query.index * b.head_dim_v + j;
    results.out[to] = o, results.bound[to] = most, results.deviation[to] = usual;
    store_bits(results.truncated, b.dtype, to, narrowed(part, b.dtype));
    if (results.rms) results.rms[to] = hypotf(u * L2 * sqrt(1 / 3.0), F - underflow / 2);
    if (results.own_error) results.own_error[to] = own_error;
    else own_error = 0;
    // A wrong output's excess is at least its error less two roundings of it.
    auto clearly_fails = [&](double x) { return (fabs(x - o) - 4 * b.out_rounding * fabs(x) - b.out_underflow - own_error) * CLEAR > most; };
    total += o;
    flags |= (o != 0) * NONZERO | (part != 0) * HAS_CUT | (fabs(part - o) > 1e-12 * fabs(o) + 4 * own_error) * CUT_DIFFERS;
    flags |= clearly_fails(0) * ZEROS_FAIL | clearly_fails(1.1 * o) * GAIN_FAILS | clearly_fails(part) * CUT_FAILS;
    flags |= !(most + squares + L2 + w.magnitude + fabs(o) + own_error < 1e38) * OVERFLOWED;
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
