// Numbers of each dtype, and reductions. Every kernel works with any number of warps, and with one thread,
// which is how the tests run them on a CPU.
#pragma once

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned short u16;
enum Dtype { BF16, FP16, FP32, FP64, BOOL };  // as in structures.py

#define INFINITE __longlong_as_double(0x7FF0000000000000ll)
#define EACH(i, count) \
  for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)
#define IN_BLOCK(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)

#define FOUR(i) _Pragma("unroll") for (int i = 0; i < 4; i++)

// Neighbours in a row, which are loaded and stored as one.
template <class T> struct alignas(sizeof(T) < 4 ? 8 : 16) Four {
  T values[4];
  __device__ T &operator[](int i) { return values[i]; }
};

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ __launch_bounds__(1024) void
// For up to 768 threads. That leaves each 80 registers, where KERNEL leaves 64.
#define LARGE_KERNEL extern "C" __global__ __launch_bounds__(768) void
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
__device__ inline Four<u16> to_bf16(Four<float> x) {
  union { unsigned pairs[2]; Four<u16> words; };
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[0]) : "f"(x[1]), "f"(x[0]));
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[1]) : "f"(x[3]), "f"(x[2]));
  return words;
}
// Within 2 ulps, and 0 below 2^-126.
__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

__device__ inline float from_bf16(u16 bits) { return __uint_as_float((unsigned)bits << 16); }
__device__ inline u16 to_bf16(float x) {
  unsigned bits = __float_as_uint(x);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#ifndef __CUDACC__
inline Four<u16> to_bf16(Four<float> x) { return {to_bf16(x[0]), to_bf16(x[1]), to_bf16(x[2]), to_bf16(x[3])}; }
#endif
__device__ inline Four<float> from_bf16(Four<u16> x) { return {from_bf16(x[0]), from_bf16(x[1]), from_bf16(x[2]), from_bf16(x[3])}; }
// What a rounding to bf16 loses.
__device__ inline Four<float> remainder(Four<float> x) {
  Four<float> kept = from_bf16(to_bf16(x));
  FOUR(i) x[i] -= kept[i];
  return x;
}

// These take any float dtype but FP64.
__device__ inline float widened(unsigned bits, int dtype) {
  return dtype == BF16 ? from_bf16(bits) : dtype == FP16 ? from_fp16(bits) : __uint_as_float(bits);
}
__device__ inline unsigned narrowed(float x, int dtype) {
  return dtype == BF16 ? to_bf16(x) : dtype == FP16 ? to_fp16(x) : __float_as_uint(x);
}
__device__ inline unsigned load_bits(const void *x, int dtype, i64 i) {
  return dtype == FP32 ? ((const unsigned *)x)[i] : ((const u16 *)x)[i];
}
__device__ inline float single(const void *x, int dtype, i64 i) { return widened(load_bits(x, dtype, i), dtype); }

__device__ inline double element(const void *x, int dtype, i64 i) {
  return dtype == FP64 ? ((const double *)x)[i] : single(x, dtype, i);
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

#ifdef __CUDACC__
template <class Op, class T> __device__ T in_warp(Op op, T x) {
#pragma unroll
  for (int step = 16; step; step /= 2) x = op(x, __shfl_xor_sync(~0u, x, step));
  return x;
}
__device__ inline unsigned in_warp(Sum, unsigned x) { return __reduce_add_sync(~0u, x); }
__device__ inline unsigned in_warp(Most, unsigned x) { return __reduce_max_sync(~0u, x); }
__device__ inline unsigned in_warp(Any, unsigned x) { return __reduce_or_sync(~0u, x); }
#endif
template <class T> __device__ T no_change(Sum, T) { return 0; }
template <class Op, class T> __device__ T no_change(Op, T x) { return x; }

// Over the block, in a fixed order. Every thread gets the result.
template <class Op, class T> __device__ T reduced(T x) {
  __shared__ T warps[32];
  x = in_warp(Op(), x);
  __syncthreads();
  if (blockDim.x <= 32) return x;
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  return in_warp(Op(), threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : no_change(Op(), x));
}

// Elements `first` to `first + 3` of a tensor that has `count`, with 0 beyond its end.
template <class T> __device__ Four<T> load_four(const T *x, i64 first, i64 count) {
  if (first + 4 <= count && (u64)x % alignof(Four<T>) == 0) return *(const Four<T> *)(x + first);
  Four<T> values;
  FOUR(i) values[i] = first + i < count ? x[first + i] : 0;
  return values;
}
// The same as bits, for any float dtype but FP64.
__device__ inline Four<unsigned> load_bits(const void *x, int dtype, i64 first, i64 count) {
  if (dtype == FP32) return load_four((const unsigned *)x, first, count);
  Four<u16> words = load_four((const u16 *)x, first, count);
  return {words[0], words[1], words[2], words[3]};
}
