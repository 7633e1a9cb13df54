// Numbers of each dtype, and reductions. Every kernel works with any power of two of threads, down to one,
// which is how the tests run them on a CPU.
#pragma once

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned short u16;
enum Dtype { BF16, FP16, FP32, FP64 };  // as in launch.py

#define INFINITE __longlong_as_double(0x7FF0000000000000ll)
#define EACH(i, count) \
  for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)
#define IN_BLOCK(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ __launch_bounds__(1024) void
__device__ inline float from_fp16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
__device__ inline u16 to_fp16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

__device__ inline float from_bf16(u16 bits) { return __uint_as_float((unsigned)bits << 16); }
__device__ inline u16 to_bf16(float x) {
  unsigned bits = __float_as_uint(x);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
__device__ inline float widened(u16 bits, i64 dtype) { return dtype == BF16 ? from_bf16(bits) : from_fp16(bits); }
__device__ inline u16 narrowed(double x, i64 dtype) { return dtype == BF16 ? to_bf16(x) : to_fp16(x); }

__device__ inline double element(const void *x, i64 dtype, i64 i) {
  if (dtype == FP64) return ((const double *)x)[i];
  return dtype == FP32 ? ((const float *)x)[i] : widened(((const u16 *)x)[i], dtype);
}

// SplitMix64's finaliser, as in inputs/noise.py.
__device__ inline u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}
constexpr u64 GAMMA = 0x9E3779B97F4A7C15ull;

struct Sum {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Most {  // NaN wins
  template <class T> __device__ T operator()(T a, T b) const { return a > b || a != a ? a : b; }
};
struct Any {
  __device__ unsigned operator()(unsigned a, unsigned b) const { return a | b; }
};

// Over the block, in a fixed order. Every thread gets the result.
template <class Op, class T> __device__ T reduced(T x) {
  __shared__ T warps[32];
  for (int step = (blockDim.x < 32 ? blockDim.x : 32) / 2; step; step /= 2) x = Op()(x, __shfl_xor_sync(~0u, x, step));
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = warps[0];
  for (int warp = 1; warp < blockDim.x / 32; warp++) x = Op()(x, warps[warp]);
  return x;
}
