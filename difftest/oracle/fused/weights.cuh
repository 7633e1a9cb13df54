// From a row's products q.k to its weights: the first half of oracle/reference.py. Names follow docs/oracle.md.
#pragma once
#include "logits.cuh"

// A key this far below the row's best has a weight that float32 cannot hold, and float64 holds none below 2^-1074.
constexpr float NEGLIGIBLE = 110, VANISHING = -1074;

extern __shared__ __align__(32) double row_cache[];

// q.k in float64. Each e = exp(s - row maximum) takes its place.
struct WholeProducts {
  typedef double Real;
  Four<double> *products;
  __device__ Four<double> load(int quad) const { return products[quad]; }
};

// q.k as an exact product of the coarse parts and a small rest, whose error is at most `error`. With no rest, it
// is a plain product.
struct SplitProducts {
  typedef float Real;
  const Four<float> *coarse, *rest;
  float error;
  __device__ Four<float> load(int quad) const {
    Four<float> a = coarse[quad], b = rest ? rest[quad] : Four<float>{};
    FOUR(i) a[i] += b[i];
    return a;
  }
};

// t, for a P in FP8, in the units of `top`. The last factor keeps a weight on the threshold from raising the bound.
__device__ inline float fp8_loss(const Block &b, float e, float top) {
  float least = b.underflow;
  return e < float(b.least_normal * (1 - 0x1p-16)) * top ? fminf(e, least * top) : 0;
}

// `sizes` holds |q|.|k|. Each of the planes that is not null gets, in bf16:
//   weights: e      lows: what that rounding lost      tiny: t      squared: e^2
//   tied: e times the sum of e in its bin, and tiny_tied the same for t
//   counted: 1 where a narrow accumulator rounds a step
template <class Source> __device__ void weigh_row(const Block &b, Source source, const Four<u16> *sizes, const Planes &planes, i64 start, Weighed &result) {
  typedef typename Source::Real Real;
  constexpr bool SPLIT = sizeof(Real) == 4;
  __shared__ unsigned sums[BINS], tiny_sums[BINS];
  const Query query = own_query(b);
  const Modifiers modifiers(b, query, planes.tied + start);
  const int quads = b.width / 4, cut = max(b.cut - b.first_key, 0ll);
  const Real unit = b.unit, factor = b.factor, hidden = -INFINITE;
  float largest = 0;
  auto compute = [&](int quad) {
    Four<Real> s = source.load(quad);
    modifiers.apply(quad, s, factor, largest);
    return s;
  };
  // If the row fits in shared memory, it is read from global memory once. A thread touches only its own part.
  Four<Real> *cache = (Four<Real> *)row_cache;
  auto logits = [&](int quad) { return b.cached ? cache[quad] : compute(quad); };

  Real most = hidden;
  unsigned size = 0, visible = 0;
  IN_BLOCK(j, BINS) sums[j] = 0;
  if (b.fp8_p) IN_BLOCK(j, BINS) tiny_sums[j] = 0;
  auto take = [&](int quad, Four<Real> s, Four<u16> magnitudes) {
    modifiers.apply(quad, s, factor, largest);
    if (b.cached) cache[quad] = s;
    FOUR(i) if (s[i] != hidden) most = fmax(most, s[i]), size = max(size, (unsigned)magnitudes[i]), visible++;
  };
  // Two loads are in flight at once.
  for (int quad = threadIdx.x; quad < quads; quad += 2 * blockDim.x) {
    int next = min(quad + (int)blockDim.x, quads - 1);
    Four<Real> s = source.load(quad), t = source.load(next);
    Four<u16> of_s = sizes[quad], of_t = sizes[next];
    take(quad, s, of_s);
    if (quad + blockDim.x < quads) take(next, t, of_t);
  }
  most = reduced<Most>(most), visible = reduced<Sum>(visible), size = reduced<Most>(size);
  if (b.softcap) largest = reduced<Most>(largest);
  const Real origin = visible ? most : 0;
  const double peak = most * b.unit, magnitude = from_bf16(size) * fabs(b.scale);
  const float error = float(b.logit_error * magnitude) + float(b.tanh) * largest + 0x1p-22f * float(b.softcap);
  const float sink = b.sinks && b.normalized && visible ? expf(b.sinks[query.head_q] - peak) : 0, top = fmaxf(sink, 1);
  const float to_base_2 = b.unit * LOG2E, underflow = b.underflow;
  const Bins bins(sums, visible ? peak : 0, visible + 1), tiny_bins(tiny_sums, visible ? peak : 0, (visible + 1) * fminf(underflow * top, 1));

  float rough_sum = 0, added = 0;
  IN_BLOCK(quad, quads) {
    Four<Real> s = logits(quad);
    Four<float> t, e;
    FOUR(i) t[i] = float(s[i] - origin) * to_base_2, rough_sum += e[i] = quick_exp2(t[i]), bins.add(t[i], e[i]);
    if (b.fp8_p) FOUR(i) tiny_bins.add(t[i], fp8_loss(b, e[i], top));
    if (modifiers.has_bias()) {
      Four<bool> seen;
      Four<Real> bias;
      FOUR(i) seen[i] = s[i] != hidden;
      modifiers.biases(quad, seen, bias);
      FOUR(i) if (seen[i] && s[i] - origin + 0x1p-20f * bias[i] > -2 * error - NEGLIGIBLE) added = fmaxf(added, bias[i]);
    }
  }
  rough_sum = reduced<Sum>(rough_sum);
  if (modifiers.has_bias()) added = reduced<Most>(added);
  bins.finish();
  if (b.fp8_p) tiny_bins.finish();
  __syncthreads();

  const float to_p = visible ? 1 / (rough_sum + sink) : 0, without_sink = visible ? 1 / rough_sum : 0;
  auto loss = [&](float e, float factor, float top) { return b.fp8_p ? fp8_loss(b, e, top) * factor : 2 * fminf(e * factor, underflow); };
  double sum = 0, after_cut = 0, before_cut = 0;
  float ties = 0, lost = 0, lost_without_sink = 0, counted = 0, depths = 0, dropped = 0;
  IN_BLOCK(quad, quads) {
    Four<Real> s = logits(quad), exact;
    Four<float> t, e, values;
    FOUR(i) t[i] = float(s[i] - origin) * to_base_2;
    if constexpr (SPLIT) {
      FOUR(i) exact[i] = e[i] = quick_exp2(t[i]), values[i] = fmaxf(t[i], -200), depths += e[i] * values[i] * values[i];
      store_quad(planes.lows + start, quad, values = remainder(e));
      if (b.dtype == FP16) {  // Its bounds leave no room for the most that two pieces could drop.
        values = remainder(values);
        FOUR(i) dropped += values[i] * __fdividef(values[i], fmaxf(e[i], 0x1p-120f));
      }
    } else {
      FOUR(i) e[i] = exact[i] = exp((s[i] - origin) * unit);
      source.products[quad] = exact;
    }
    if (4 * quad + 4 <= cut) before_cut += (exact[0] + exact[1]) + (exact[2] + exact[3]);
    else FOUR(i) (4 * quad + i < cut ? before_cut : after_cut) += exact[i];
    store_quad(planes.weights + start, quad, e);
    FOUR(i) ties += values[i] = e[i] * bins.mass(t[i], e[i]);
    store_quad(planes.tied + start, quad, values);
    if (b.counts) {
      FOUR(i) values[i] = e[i] * e[i];
      store_quad(planes.squared + start, quad, values);
      FOUR(i) counted += values[i] = b.narrow ? e[i] > underflow * (1 + 0x1p-16f) : t[i] > VANISHING;
      store_quad(planes.counted + start, quad, values);
    }
    if (!planes.tiny) continue;
    FOUR(i) lost += values[i] = loss(e[i], to_p, top);
    store_quad(planes.tiny + start, quad, values);
    if (b.sinks && !b.lse_sink) FOUR(i) lost_without_sink += loss(e[i], without_sink, 1);
    if (!b.fp8_p) continue;
    FOUR(i) values[i] *= fmaxf(to_p * tiny_bins.mass(t[i], 0), values[i]);
    store_quad(planes.tiny_tied + start, quad, values);
  }
  sum = reduced<Sum>(before_cut + after_cut), before_cut = reduced<Sum>(before_cut), ties = reduced<Sum>(ties);
  if (planes.tiny) lost = reduced<Sum>(lost), lost_without_sink = reduced<Sum>(lost_without_sink);
  if (b.counts) counted = reduced<Sum>(counted);
  if (SPLIT) depths = reduced<Sum>(depths);
  if (SPLIT && b.dtype == FP16) dropped = reduced<Sum>(dropped);
  if (threadIdx.x) return;
  result.visible = visible, result.magnitude = magnitude + added, result.error = error + 0x1p-21f * added;
  result.noise = (b.head_dim / 4.0 + 4) * b.narrow * magnitude;
  result.peak = peak, result.sum = sum, result.before_cut = before_cut, result.ties = ties;
  result.lost = lost, result.lost_without_sink = lost_without_sink, result.counted = counted;
  result.own_logit_error = result.own_error = 0;
  if constexpr (SPLIT) if (visible) {
    // A logit is rounded once, or 6 times with a scale and biases, and a softcap's tanhf is within 2 ulps.
    // Its size is at most the peak's, the biases' and its depth below the peak, which is rounded 3 times more.
    float roundings = b.softcap || modifiers.has_bias() ? 6 : 1;
    double of_product = source.rest ? source.error * fabs(b.scale) : 1.01 * b.product_error * magnitude;
    result.own_logit_error = of_product + 0x1p-24 * (roundings * (fabs(peak) + added) + 8 * largest);
    // Then come exp2's 2 ulps, the sum of four weights, and what two pieces of bf16 drop.
    float of_depth = (roundings + 3) * float(0x1p-24 / LOG2E) * sqrtf(depths * without_sink);
    result.own_error = of_depth + 0x3p-23f + (b.dtype == FP16 ? sqrtf(dropped * without_sink) : 0);
  }
}
