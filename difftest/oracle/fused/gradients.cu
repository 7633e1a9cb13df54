// The steps of oracle/gradients.py's `gradient_block` that lie between its matrix products.
#include "logits.cuh"

extern __shared__ __align__(32) double row_cache[];

// A thread block takes a row of q.k, of dO.v and of |dO|.|v|. Each of the planes that is not null gets, in bf16:
//   p, ds: P, and dS times the scale      p_low, ds_low: what their rounding lost      tiny: t
//   weight: P times the softcap's slope      random, copied, floor, of_dk: the terms of the bounds, times |scale|
// `scale` is the problem's, and the block has the one that a prescaled q needs. With `refine`, the row's LSE
// and delta are near the right ones, and are replaced by them.
LARGE_KERNEL differentiate(Block b, const Four<double> *products, const Four<double> *of_dout, const Four<u16> *sizes,
                           RowGradient *rows, i64 refine, double scale, double regrouped, GradientPlanes planes) {
  __shared__ unsigned sums[BINS];
  const Query query = own_query(b);
  const i64 at = blockIdx.x * b.width / 4, start = own_start(b);
  const int quads = b.width / 4;
  const Modifiers modifiers(b, query, planes.floor + start);
  const RowGradient r = rows[query.index];
  const Bins bins(sums, r.lse, 1.5);
  const double unit = b.unit, factor = b.factor;
  float unused = 0;
  double total = 0, mean_gap = 0;
  auto compute = [&](int quad, Four<float> &p, Four<float> &gap) {
    Four<double> s = products[at + quad], gaps = of_dout[at + quad];
    modifiers.apply(quad, s, factor, unused);
    FOUR(i) s[i] = exp(s[i] * unit - r.lse), gaps[i] -= r.delta, total += s[i], mean_gap += s[i] * gaps[i];
    FOUR(i) p[i] = s[i], gap[i] = gaps[i];
  };
  Four<float> *cache = (Four<float> *)row_cache, p, gap;
  IN_BLOCK(j, BINS) sums[j] = 0;
  __syncthreads();
  IN_BLOCK(quad, quads) {
    compute(quad, p, gap);
    if (b.cached) cache[quad] = p, cache[quads + quad] = gap;
    FOUR(i) bins.add(__log2f(p[i]), fminf(p[i], 1));
  }
  double of_keys = reduced<Sum>(total), all = of_keys + (b.sinks ? exp(b.sinks[query.head_q] - r.lse) : 0);
  double moved = (reduced<Sum>(mean_gap) + r.delta * (of_keys - all)) / all;
  if (!(refine && all > 0 && all < INFINITE)) all = 1, moved = 0;
  bins.finish();
  __syncthreads();
  if (!threadIdx.x) rows[query.index].lse = r.lse + log(all), rows[query.index].delta = r.delta + moved;

  const float size = fabs(scale), steady = r.steady, delta_error = r.delta_error, underflow = b.underflow, most_copies = b.entry_keys;
  const float of_weights = 2 * b.rounding + b.exp, of_ds = r.weight_error + regrouped, to_p = 1 / all, to_gap = moved, signed_scale = scale;
  const float of_sizes = (b.head_dim_v / b.block + 4) * 0x1p-23, ds_underflow = b.underflow / (size ? fminf(size, 1) : 1);
  const float slope_error = b.softcap ? 2 * (b.tanh + r.error / b.softcap) : 0;
  IN_BLOCK(quad, quads) {
    auto store = [&](u16 *plane, Four<float> values) { store_quad(plane + start, quad, values); };
    auto store_square = [&](u16 *plane, Four<float> values) {
      FOUR(i) values[i] *= values[i];
      store(plane, values);
    };
    Four<float> magnitudes = from_bf16(sizes[at + quad]), copies, ds, tiny, random, values;
    if (b.cached) p = cache[quad], gap = cache[quads + quad];
    else compute(quad, p, gap);
    FOUR(i) copies[i] = p[i] > 0x1p-126f ? fminf(__fdividef(bins.mass(__log2f(p[i]), p[i]), p[i]), most_copies) : 0;
    FOUR(i) p[i] *= to_p, gap[i] -= to_gap;
    Four<float> weight = p;
    if (b.softcap) {
      Four<double> s = products[at + quad];
      FOUR(i) s[i] = tanh(s[i] * b.scale / b.softcap), weight[i] *= float(1 - s[i] * s[i]);
      store(planes.weight, weight), store_square(planes.weight_squared, weight);
    }
    FOUR(i) ds[i] = weight[i] * gap[i], tiny[i] = 2 * fminf(p[i], underflow), values[i] = ds[i] * signed_scale;
    store(planes.p, p), store(planes.p_low, remainder(p)), store_square(planes.p_squared, p);
    store(planes.ds, values), store(planes.ds_low, remainder(values));
    if (planes.tiny) store(planes.tiny, tiny);
    FOUR(i) ds[i] = fabsf(ds[i]), gap[i] = fabsf(gap[i]), random[i] = (of_weights * weight[i] + slope_error * p[i]) * gap[i] * size;
    store(planes.random, random);
    FOUR(i) values[i] = copies[i] * random[i] * random[i];
    store(planes.copied, values);
    FOUR(i) values[i] = random[i] + of_ds * ds[i] * size;
    store(planes.of_dk, values), store_square(planes.of_dk_squared, values);
    FOUR(i) values[i] = size * (steady * ds[i] + tiny[i] * gap[i] + weight[i] * magnitudes[i] * of_sizes + 2 * fminf(ds[i] + weight[i] * delta_error, ds_underflow));
    store(planes.floor, values);
  }
}
