// Attention over one key, which is V. Each kernel has a block for each head, of 32 columns, and is right if `fixed`.
#include "common.cuh"

// Like a partial tile of V whose other rows get a weight of 0, but were never written.
KERNEL reads_a_whole_tile(const float *v, float *out, i64 words, i64 fixed) {
  extern __shared__ float shared[];
  volatile float *tile = shared;
  int column = threadIdx.x, rows = words / 32;
  for (int row = 1; fixed && row < rows; row++) tile[row * 32 + column] = 0;
  tile[column] = v[blockIdx.x * 32 + column];
  float sum = tile[column];
  for (int row = 1; row < rows; row++) sum += 0.0f * tile[row * 32 + column];
  out[blockIdx.x * 32 + column] = sum;
}

// Arithmetic whose time is set by the issue slots that the warp gets. The result is positive.
__device__ inline float busy(int rounds) {
  float x[8], sum = 0;
  for (int i = 0; i < 8; i++) x[i] = threadIdx.x + i;
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
#pragma unroll
    for (int i = 0; i < 128; i++) x[i % 8] = fmaf(x[i % 8], 0.5f, 1.0f);
  }
  for (int i = 0; i < 8; i++) sum += x[i];
  return sum;
}

// Warp 0 reads the row sum, and warp 1 overwrites it with the next tile's. Warp 1 has a quarter more to do
// first, which hides the missing barrier unless warp 0 is delayed.
KERNEL overwrites_the_row_sum(const float *v, float *out, i64 fixed) {
  __shared__ volatile float row_sum;
  int warp = threadIdx.x / 32, column = threadIdx.x % 32;
  if (threadIdx.x == 0) row_sum = 1;
  __syncthreads();
  // Both accesses depend on the work, so that neither can move ahead of it.
  bool done = busy(warp ? 80 : 64) > 0;
  float sum = done && !warp ? row_sum : 0;
  if (fixed) __syncthreads();
  if (done && warp) row_sum = 2;
  if (!warp) out[blockIdx.x * 32 + column] = v[blockIdx.x * 32 + column] / sum;
}
