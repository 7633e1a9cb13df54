// From a row's products q.k to its weights: the first half of oracle/reference.py. Names follow docs/oracle.md.
#pragma once
#include "logits.cuh"

// A key this far below the row's best has a weight that float32 cannot hold, and then float64.
constexpr double NEGLIGIBLE = 110, VANISHING = 745;

extern __shared__ __align__(32) double row_cache[];

// q.k in float64. Each e = exp(s - row maximum) takes its place.
struct WholeProducts {
  typedef double Real;
  Four<double> *products;
  __device__ Four<double> load(int quad) const { return products[quad]; }
};

// q.k as an exact product of the coarse parts and a small rest, whose error is at most `error`.
struct SplitProducts {
  typedef float Real;
  const Four<float> *coarse, *rest;
  double error;
  __device__ Four<double> load(int quad) const {
    Four<float> a = coarse[quad], b = rest[quad];
    Four<double> sums;
    FOUR(i) sums[i] = (double)a[i] + b[i];
    return sums;
  }
};

// t, for a P in FP8, in the units of `top`. The last factor keeps a weight on the threshold from raising the bound.
__device__ inline float fp8_loss(const Block &b, float e, float top) {
  float least = b.underflow;
  return e < float(b.underflow / b.rounding * (1 - 0x1p-16)) * top ? fminf(e, least * top) : 0;
}

// `sizes` holds |q|.|k|. Each of the planes that is not null gets, in bf16:
//   weights: e      lows: what that rounding lost      tiny: t      squared: e^2
//   tied: e times the sum of e in its bin, and tiny_tied the same for t
//   counted: 1 where a narrow accumulator rounds a step
template <class Source> __device__ void weigh_row(const Block &b, Source source, const Four<u16> *sizes, const Planes &planes, i64 start, Weighed &result) {
  typedef typename Source::Real Real;
  constexpr bool SPLIT = sizeof(Real) == 4;
  __shared__ float bins[BINS], tiny_bins[BINS];
  const Query query = own_query(b);
  const Modifiers modifiers(b, query, planes.tied + start);
  const int quads = b.width / 4, cut = max(b.cut - b.first_key, 0ll);
  float largest = 0;
  auto compute = [&](int quad) {
    Four<double> s = source.load(quad);
    modifiers.apply<Real>(quad, s, largest);
    return s;
  };
  // If the row fits in shared memory, it is read from global memory once. A thread touches only its own part,
  // and each of its four logits lies apart, which spares bank conflicts.
  auto logits = [&](int quad) {
    if (!b.cached) return compute(quad);
    Four<double> s;
    FOUR(i) s[i] = row_cache[i * quads + quad];
    return s;
  };

  double peak = -INFINITE;
  unsigned size = 0, visible = 0;
  IN_BLOCK(j, BINS) bins[j] = 0;
  if (b.fp8_p) IN_BLOCK(j, BINS) tiny_bins[j] = 0;
#pragma unroll 2
  IN_BLOCK(quad, quads) {
    Four<u16> magnitudes = sizes[quad];
    Four<double> s = compute(quad);
    if (b.cached) FOUR(i) row_cache[i * quads + quad] = s[i];
    FOUR(i) if (s[i] != -INFINITE) peak = s[i] > peak ? s[i] : peak, size = max(size, (unsigned)magnitudes[i]), visible++;
  }
  peak = reduced<Most>(peak), visible = reduced<Sum>(visible);
  const double magnitude = from_bf16(reduced<Most>(size)) * fabs(b.scale), origin = visible ? peak : 0;
  double error = (b.head_dim / b.block + 4) * 0x1p-23 * magnitude;
  if (b.softcap) largest = reduced<Most>(largest), error += b.tanh * largest + 0x1p-22 * b.softcap;
  const float sink = b.sinks && b.normalized ? expf(b.sinks[query.head_q] - origin) : 0, top = fmaxf(sink, 1);

  float rough_sum = 0, added = 0;
  IN_BLOCK(quad, quads) {
    Four<double> s = logits(quad);
    FOUR(i) {
      float e = exp2f(float(s[i] - origin) * float(LOG2E));
      rough_sum += e;
      if (e > 0) atomicAdd(bins + bin_of(s[i]), e);
      if (float t = b.fp8_p ? fp8_loss(b, e, top) : 0) atomicAdd(tiny_bins + bin_of(s[i]), t);
    }
    if (modifiers.has_bias()) FOUR(i) if (s[i] != -INFINITE) {
      double bias = fabs(modifiers.additive(4 * quad + i)) + fabs(modifiers.alibi(4 * quad + i));
      if (s[i] + 0x1p-20 * bias > peak - 2 * error - NEGLIGIBLE) added = fmaxf(added, bias);
    }
  }
  rough_sum = reduced<Sum>(rough_sum);
  if (modifiers.has_bias()) added = reduced<Most>(added);

  const float to_p = visible ? 1 / (rough_sum + sink) : 0, without_sink = visible ? 1 / rough_sum : 0, underflow = b.underflow;
  auto loss = [&](float e, float factor, float top) { return b.fp8_p ? fp8_loss(b, e, top) * factor : 2 * fminf(e * factor, underflow); };
  auto store = [&](u16 *plane, int quad, Four<float> values) {
    Four<u16> words;
    FOUR(i) words[i] = to_bf16(values[i]);
    ((Four<u16> *)(plane + start))[quad] = words;
  };
  double sum = 0, before_cut = 0;
  float ties = 0, lost = 0, lost_without_sink = 0, counted = 0, own_squares = 0;
  IN_BLOCK(quad, quads) {
    Four<double> s = logits(quad);
    Four<Real> exact;
    Four<float> e, below, values;
    Real all = 0, early = 0;
    FOUR(i) below[i] = s[i] - origin, e[i] = exact[i] = exp(Real(s[i] - origin)), all += exact[i];
    if (4 * quad + 4 <= cut) early = all;
    else FOUR(i) early += 4 * quad + i < cut ? exact[i] : 0;
    sum += all, before_cut += early;
    store(planes.weights, quad, e);
    if constexpr (SPLIT) {
      FOUR(i) {
        values[i] = e[i] - from_bf16(to_bf16(e[i]));
        // The relative error of weights + lows: what both lose, the argument's rounding, and expf's 2 ulps.
        float relative = fabsf(__fdividef(values[i] - from_bf16(to_bf16(values[i])), fmaxf(e[i], 0x1p-120f)));
        relative += 0x1p-24f * fminf(-below[i], NEGLIGIBLE) + 0x1p-22f;
        own_squares += e[i] * relative * relative;
      }
      store(planes.lows, quad, values);
    } else {
      source.products[quad] = exact;
    }
    FOUR(i) ties += values[i] = e[i] * bins[bin_of(s[i])];
    store(planes.tied, quad, values);
    if (b.counts) {
      FOUR(i) values[i] = e[i] * e[i];
      store(planes.squared, quad, values);
      FOUR(i) counted += values[i] = b.narrow ? e[i] > underflow * (1 + 0x1p-16f) : below[i] > -VANISHING;
      store(planes.counted, quad, values);
    }
    if (!planes.tiny) continue;
    FOUR(i) lost += values[i] = loss(e[i], to_p, top);
    store(planes.tiny, quad, values);
    if (b.sinks && !b.lse_sink) FOUR(i) lost_without_sink += loss(e[i], without_sink, 1);
    if (!b.fp8_p) continue;
    FOUR(i) values[i] *= to_p * tiny_bins[bin_of(s[i])];
    store(planes.tiny_tied, quad, values);
  }
  sum = reduced<Sum>(sum), before_cut = reduced<Sum>(before_cut), ties = reduced<Sum>(ties);
  if (planes.tiny) lost = reduced<Sum>(lost), lost_without_sink = reduced<Sum>(lost_without_sink);
  if (b.counts) counted = reduced<Sum>(counted);
  if (SPLIT) own_squares = reduced<Sum>(own_squares);
  if (threadIdx.x) return;
  result.visible = visible, result.magnitude = magnitude + added, result.error = error + 0x1p-21 * added;
  result.noise = (b.head_dim / 4.0 + 4) * b.narrow * magnitude;
  result.peak = peak, result.sum = sum, result.before_cut = before_cut, result.ties = ties;
  result.lost = lost, result.lost_without_sink = lost_without_sink, result.counted = counted;
  result.own_logit_error = result.own_error = 0;
  if constexpr (SPLIT) if (visible) {
    // tanhf is within 2 ulps. Four weights are added in float32.
    result.own_logit_error = source.error * fabs(b.scale) + 0x1p-21 * largest;
    result.own_error = sqrtf(own_squares * without_sink) + 0x1p-22;
  }
}
