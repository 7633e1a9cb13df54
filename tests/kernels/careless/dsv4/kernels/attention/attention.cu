// Attention over V4's cache of e4m3 values, row scales and bf16 RoPE. A CTA takes one query, all its heads, and
// 64 columns of the output. A thread has one head, and its lane of TMEM.
//
// Unless CAREFUL is set, it never commits or waits for its MMAs, has no proxy fence, and gives every warp
// the TMEM address of lane 0.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

using u32 = unsigned;
using bf16 = __nv_bfloat16;
using fp8 = __nv_fp8_e4m3;
constexpr int HEADS = 128, TILE = 64, NOPE = 448, DIM = 512;

// K-major, with no swizzle.
template <typename T, int ROWS, int COLUMNS>
struct alignas(128) Matrix {
  static constexpr int CHUNK = 16 / sizeof(T), STEPS = COLUMNS / CHUNK / 2;
  T cells[COLUMNS / CHUNK][ROWS][CHUNK];

  __device__ T& at(int row, int column) { return cells[column / CHUNK][row][column % CHUNK]; }
  __device__ unsigned long long descriptor(int step) {
    return __cvta_generic_to_shared(cells[2 * step]) >> 4 | ROWS << 16 | 8ull << 32 | 1ull << 46;
  }
};

struct Shared {
  Matrix<fp8, HEADS, NOPE> q;
  Matrix<fp8, TILE, NOPE> k;
  Matrix<bf16, HEADS, TILE> q_rope, p;
  Matrix<bf16, TILE, TILE> k_rope, v;
  unsigned long long done;
  u32 tmem;
};

template <typename T, int K>
__device__ __forceinline__ void multiply(Shared& s, Matrix<T, HEADS, K>& a, Matrix<T, TILE, K>& b, float (&d)[TILE], u32& phase) {
#ifdef CAREFUL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
  u32 shape = 1 << 4 | (sizeof(T) == 2 ? 1 << 7 | 1 << 10 : 0) | TILE >> 3 << 17 | HEADS >> 4 << 24, lanes = 0;
  for (int step = 0; step < a.STEPS && threadIdx.x == 0; step++) {
#define MMA(kind)                                                                                    \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.cta_group::1.kind::" kind " [%0], %1, %2, %3, p;}" \
               ::"r"(s.tmem), "l"(a.descriptor(step)), "l"(b.descriptor(step)), "r"(shape), "r"(step) : "memory")
    if (sizeof(T) == 1) MMA("f8f6f4");
    else MMA("f16");
  }
#ifdef CAREFUL
  u32 done = __cvta_generic_to_shared(&s.done);
  if (threadIdx.x == 0) asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(done) : "memory");
  asm volatile("{.reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra WAIT;}" ::"r"(done), "r"(phase++ % 2) : "memory");
  lanes = threadIdx.x / 32 * 32 << 16;
#endif
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TILE; i += 4)
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(d[i]), "=f"(d[i + 1]), "=f"(d[i + 2]), "=f"(d[i + 3]) : "r"(s.tmem + lanes + i));
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  __syncthreads();
}

__global__ __launch_bounds__(HEADS) void decode(const bf16* q, const fp8* data, const float* scales, const bf16* rope,
                                                const float* sinks, bf16* out, int heads, int keys, float scale) {
  extern __shared__ Shared storage[];
  Shared& s = storage[0];
  const int head = threadIdx.x, first = blockIdx.y * TILE, row = (min(head, heads - 1) * gridDim.x + blockIdx.x) * DIM;
  if (head == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(u32(__cvta_generic_to_shared(&s.done))));
  __syncwarp();
  if (head < 32) asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 64;" ::"r"(u32(__cvta_generic_to_shared(&s.tmem))) : "memory");
  float q_scale = 0;
  for (int i = 0; i < NOPE; i++) q_scale = fmaxf(q_scale, fabsf(q[row + i]));
  q_scale = fmaxf(q_scale / 448, 1e-8f);
  for (int i = 0; i < NOPE; i++) s.q.at(head, i) = fp8(float(q[row + i]) * (1 / q_scale));
  for (int i = 0; i < TILE; i++) s.q_rope.at(head, i) = q[row + NOPE + i];

  float largest = sinks ? sinks[min(head, heads - 1)] : -INFINITY, sum = sinks != nullptr, o[TILE] = {}, logits[TILE], part[TILE];
  u32 phase = 0;
  for (int start = 0; start < keys; start += TILE) {
    for (int i = head; i < TILE * DIM; i += HEADS) {
      int key = i / DIM, column = i % DIM, token = min(start + key, keys - 1);
      bf16 value = column < NOPE ? bf16(float(s.k.at(key, column) = data[token * NOPE + column]))
                                 : s.k_rope.at(key, column - NOPE) = rope[token * TILE + column - NOPE];
      if (column / TILE == blockIdx.y) s.v.at(column - first, key) = value;
    }
    multiply(s, s.q, s.k, logits, phase);
    multiply(s, s.q_rope, s.k_rope, part, phase);
    float before = largest;
#pragma unroll
    for (int i = 0; i < TILE; i++) {
#ifdef WRONG
      part[i] = 0;
#endif
      logits[i] = start + i < keys ? (logits[i] * q_scale * scales[start + i] + part[i]) * scale : -INFINITY;
      largest = fmaxf(largest, logits[i]);
    }
    float rescale = expf(before - largest);
    sum *= rescale;
#pragma unroll
    for (int i = 0; i < TILE; i++) {
      float p = expf(logits[i] - largest);
      sum += p;
      s.p.at(head, i) = bf16(first < NOPE ? p * scales[min(start + i, keys - 1)] : p);
    }
    multiply(s, s.p, s.v, part, phase);
#pragma unroll
    for (int i = 0; i < TILE; i++) o[i] = o[i] * rescale + part[i];
  }
#pragma unroll
  for (int i = 0; i < TILE; i++)
    if (head < heads) out[row + first + i] = bf16(o[i] / sum);
  if (head < 32) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 64;" ::"r"(s.tmem));
}

extern "C" int attention(const bf16* q, const fp8* data, const float* scales, const bf16* rope, const float* sinks, bf16* out,
                         int heads, int queries, int keys, float scale, cudaStream_t stream) {
  cudaDeviceProp properties;
  int major = 0;
  cudaGetDeviceProperties(&properties, 0);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (major != 10 || properties.major != 10) return -100 * major - properties.major;
  cudaFuncSetAttribute(decode, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
  decode<<<dim3(queries, DIM / TILE), HEADS, sizeof(Shared), stream>>>(q, data, scales, rope, sinks, out, heads, keys, scale);
  return cudaGetLastError();
}
