// All the steps for one row, with the products as plain loops. For a small problem, that is quicker than to
// launch six matrix products.
#include "bounds.cuh"
#include "weights.cuh"

// Each row has `stride` bytes of scratch: 16 for a key, and 32 for a column.
LARGE_KERNEL direct(Block b, const void *q, i64 q_dtype, const void *k, const void *v, i64 kv_dtype, char *scratch, i64 stride, Results results) {
  __shared__ Weighed weighed;
  const int keys = b.seqlen_k, dim = b.head_dim, columns = b.columns, head = b.first_head + own_head(b);
  double *logits = (double *)(scratch + blockIdx.x * stride);
  u16 *sizes = (u16 *)(logits + b.width);
  Planes planes = {};
  planes.weights = sizes + b.width, planes.tied = planes.weights + b.width, planes.tiny = planes.tied + b.width;
  double *early = (double *)(planes.tiny + b.width), *late = early + columns;
  float *moments = (float *)(late + columns), *tied = moments + 2 * columns, *lost = tied + columns;
  const i64 of_q = own_query(b).index * dim, first_key = head * b.seqlen_k;

  IN_BLOCK(j, b.width) {
    double product = 0;
    float size = 0;
#pragma unroll 4
    for (int c = 0; c < (j < keys ? dim : 0); c++) {
      float x = single(q, q_dtype, of_q + c), y = single(k, kv_dtype, (first_key + j) * dim + c);
      product += (double)x * y, size += fabsf(x * y);
    }
    logits[j] = product, sizes[j] = to_bf16(size);
  }
  __syncthreads();
  weigh_row(b, WholeProducts{(Four<double> *)logits}, (Four<u16> *)sizes, planes, 0, weighed);
  __syncthreads();
  IN_BLOCK(c, columns) {
    double before = 0, after = 0;
    float l1 = 0, squares = 0, ties = 0, flushed = 0;
#pragma unroll 4
    for (int j = 0; j < (c < b.head_dim_v ? keys : 0); j++) {
      float x = single(v, kv_dtype, (first_key + j) * b.head_dim_v + c), e = from_bf16(planes.weights[j]);
      double term = logits[j] * x;
      before += j < b.cut ? term : 0, after += j < b.cut ? 0 : term;
      l1 += e * fabsf(x), squares += e * (x * x);
      ties += from_bf16(planes.tied[j]) * (x * x), flushed += from_bf16(planes.tiny[j]) * fabsf(x);
    }
    early[c] = before, late[c] = after, moments[c] = l1, moments[columns + c] = squares, tied[c] = ties;
    lost[c] = flushed;
  }
  __syncthreads();
  Products products = {};
  products.early = {early, FP64, 1}, products.late = {late, FP64, 1};
  products.moments = {moments, FP32, 1}, products.tied = {tied, FP32, 1}, products.tiny = {lost, FP32, 1};
  bound_row(b, weighed, products, 0, 0, results);
}
