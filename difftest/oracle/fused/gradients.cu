// The steps of oracle/gradients.py's `gradient_block` that lie between its matrix products.
#include "logits.cuh"

// A thread block turns its row of q.k into P, and of dO.v into dS times the scale. `sizes` holds |dO|.|v|.
// The planes get the terms of the bounds, in bf16: for dQ the first four, for dK `floor` and the next four,
// and for dV the rest. `scale` is the problem's, and the block has the one that a prescaled q needs.
ROW_KERNEL differentiate(Block b, Four<double> *products, Four<double> *of_dout, const Four<u16> *sizes, const RowGradient *rows,
                     double scale, double regrouped, GradientPlanes planes) {
  __shared__ float bins[BINS];
  const Query query = own_query(b);
  const i64 at = blockIdx.x * b.width / 4, start = own_start(b);
  const Modifiers modifiers(b, query, planes.lost + start);
  const RowGradient r = rows[query.index];
  float unused = 0;
  auto logits = [&](int quad) {
    Four<double> s = products[at + quad];
    modifiers.apply<double>(quad, s, unused);
    return s;
  };
  IN_BLOCK(j, BINS) bins[j] = 0;
  __syncthreads();
  IN_BLOCK(quad, b.width / 4) {
    Four<double> s = logits(quad);
    FOUR(i) if (float p = expf(s[i] - r.lse)) atomicAdd(bins + bin_of(s[i]), p);
  }
  __syncthreads();

  const float size = fabs(scale), steady = r.steady, delta_error = r.delta_error, underflow = b.underflow, most_copies = b.entry_keys;
  const float of_weights = 2 * b.rounding + b.exp, of_ds = r.weight_error + regrouped, of_p = b.rounding + b.exp + of_ds;
  const float of_sizes = (b.head_dim_v / b.block + 4) * 0x1p-23, ds_underflow = b.underflow / (size ? fminf(size, 1) : 1);
  const float slope_error = b.softcap ? 2 * (b.tanh + r.error / b.softcap) : 0;
  IN_BLOCK(quad, b.width / 4) {
    Four<double> s = logits(quad), gaps = of_dout[at + quad], exact_p, exact_ds;
    Four<u16> magnitudes = sizes[at + quad];
    Four<u16> random, copied, floor, shifted, shifted_squared, of_dk, of_dk_squared, of_dv, of_dv_squared, lost;
    FOUR(i) {
      double weighted = exact_p[i] = exp(s[i] - r.lse), exact_gap = gaps[i] - r.delta;
      if (b.softcap && s[i] != -INFINITE) {
        double tanh = (s[i] - (modifiers.additive(4 * quad + i) + modifiers.alibi(4 * quad + i))) / b.softcap;
        weighted *= 1 - fmin(tanh * tanh, 1.0);
      }
      exact_ds[i] = weighted * exact_gap * scale;
      float p = exact_p[i], weight = weighted, gap = fabs(exact_gap), ds = weight * gap, t = 2 * fminf(p, underflow);
      float noise = (of_weights * weight + slope_error * p) * gap * size, shift = weight * delta_error;
      float least = steady * ds + t * gap + weight * from_bf16(magnitudes[i]) * of_sizes + 2 * fminf(ds + shift, ds_underflow);
      float copies = p > 0 ? fminf(bins[bin_of(s[i])] / p, most_copies) : 0, dk = noise + of_ds * ds * size, dv = of_p * p;
      shift *= size;
      random[i] = to_bf16(noise), copied[i] = to_bf16(copies * noise * noise), floor[i] = to_bf16(least * size);
      shifted[i] = to_bf16(shift), shifted_squared[i] = to_bf16(shift * shift);
      of_dk[i] = to_bf16(dk), of_dk_squared[i] = to_bf16(dk * dk);
      of_dv[i] = to_bf16(dv), of_dv_squared[i] = to_bf16(dv * dv), lost[i] = to_bf16(steady * p + t);
    }
    products[at + quad] = exact_p, of_dout[at + quad] = exact_ds;
#define STORE(name) ((Four<u16> *)(planes.name + start))[quad] = name
    STORE(random), STORE(copied), STORE(floor), STORE(shifted), STORE(shifted_squared);
    STORE(of_dk), STORE(of_dk_squared), STORE(of_dv), STORE(of_dv_squared), STORE(lost);
  }
}
