// Enough of CUDA to run difftest's fused kernels on a CPU, with one thread in each block.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>
using std::exp, std::fabs, std::max, std::min, std::tanh;

#define KERNEL extern "C" void
#define LARGE_KERNEL KERNEL
#define __device__
#define __shared__
#define __align__(bytes)
alignas(32) double row_cache[16384];
struct Index { unsigned x; };
Index blockIdx, gridDim;
constexpr Index threadIdx{0}, blockDim{1};

inline void __syncthreads() {}
template <class Op, class T> T in_warp(Op, T x) { return x; }
template <class T> void atomicAdd(T *sum, T x) { *sum += x; }
inline void atomicMax(unsigned *most, unsigned x) { *most = max(*most, x); }
inline float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
#define __log2f log2f
inline float __fdividef(float a, float b) { return a / b; }
inline void atomicOr(unsigned *flags, unsigned x) { *flags |= x; }
inline unsigned atomicCAS(unsigned *slot, unsigned expected, unsigned x) {
  return *slot == expected ? std::exchange(*slot, x) : *slot;
}
inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float from_fp16(unsigned short x) { return std::bit_cast<_Float16>(x); }
inline unsigned short to_fp16(float x) { return std::bit_cast<unsigned short>((_Float16)x); }
