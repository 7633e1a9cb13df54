// `weigh_row` for a block whose products come from torch.
#include "weights.cuh"

LARGE_KERNEL weigh(Block b, Four<double> *products, const Four<u16> *sizes, Planes planes, Weighed *results) {
  i64 at = blockIdx.x * b.width / 4;
  weigh_row(b, WholeProducts{products + at}, sizes + at, planes, own_start(b), results[blockIdx.x]);
}

KERNEL weigh_split(Block b, const Four<float> *coarse, const Four<float> *rest, const Norms *of_q, const Norms *of_k,
                   const Four<u16> *sizes, Planes planes, Weighed *results) {
  i64 at = blockIdx.x * b.width / 4;
  SplitProducts source{coarse + at};
  if (rest) {
    // The rest is coarse(q).low(k) + low(q).k, and Cauchy-Schwarz bounds the size of its terms.
    Norms q = of_q[own_head(b) * b.group * b.seqlen_q + b.first_row + own_row(b)], k = of_k[own_head(b)];
    source.rest = rest + at, source.error = float(b.product_error) * ((q.whole + q.low) * k.low + q.low * k.whole);
  }
  weigh_row(b, source, sizes + at, planes, own_start(b), results[blockIdx.x]);
}
