// What other work on a GPU does to a kernel. Neither of these waits for anything but the clock.
#include "common.cuh"

constexpr unsigned ALL_ONES = 0xFFFFFFFF;  // NaN in fp32, bf16, fp16, e4m3 and e5m2
constexpr u64 LINGER_CYCLES = 10000;
constexpr int TURN_BITS = 14;  // A scheduler keeps its kind of work for 2^14 cycles, about 10 us.
constexpr int BURST = 64, CHAINS = 8, LOADS = 8;
enum Work { SLEEP, MULTIPLY, EXPONENTIATE, READ, KINDS };

// Unsigned, so a block that is preempted and resumed under an earlier clock ends at once.
__device__ inline u64 cycles_since(i64 start) { return clock64() - start; }

// Launched with one block for each SM, and with all the shared memory that a block can have.
KERNEL dirty_shared_memory(i64 words) {
  extern __shared__ unsigned shared[];
  i64 start = clock64();
  IN_BLOCK(i, words) ((volatile unsigned *)shared)[i] = ALL_ONES;
  // While this block stays, its SM has no room for a second, so each SM gets one.
  while (cycles_since(start) < LINGER_CYCLES) __nanosleep(200);
}

// An even load would slow all of a kernel's warps alike. So each of an SM's four schedulers gets its own kind
// of work, which keeps changing. `lines` of 32 floats are read at random, and are a power of two.
KERNEL load(i64 seed, i64 most_cycles, float *memory, i64 lines) {
  unsigned sm, warp;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  asm volatile("mov.u32 %0, %%warpid;" : "=r"(warp));
  // A kernel that needs a whole SM gets them one by one, so its blocks start far apart.
  u64 of_sm = mix(seed * GAMMA + sm), cycles = most_cycles / 16 * (4 + of_sm % 13);
  unsigned line = mix(of_sm + warp);
  float x[CHAINS];
  for (int i = 0; i < CHAINS; i++) x[i] = threadIdx.x + i;
  for (i64 start = clock64(); cycles_since(start) < cycles;) {
    unsigned work = mix(of_sm + (clock64() >> TURN_BITS) * 4 + warp % 4) % KINDS;
    if (work == MULTIPLY) {
#pragma unroll
      for (int i = 0; i < BURST * CHAINS; i++) x[i % CHAINS] = fmaf(x[i % CHAINS], 0.5f, 1.0f);
    } else if (work == EXPONENTIATE) {
#pragma unroll
      for (int i = 0; i < BURST; i++) asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x[i % CHAINS]) : "f"(-x[i % CHAINS]));
    } else if (work == READ) {
#pragma unroll
      for (int i = 0; i < LOADS; i++) {
        line = line * 1664525 + 1013904223;  // The low bits of an LCG repeat soon.
        x[i % CHAINS] += ((volatile float *)memory)[(line >> 8 & (unsigned)(lines - 1)) * 32 + threadIdx.x % 32];
      }
    } else {
      __nanosleep(500);
    }
  }
  float sum = 0;
  for (int i = 0; i < CHAINS; i++) sum += x[i];
  if (sum < 0) *memory = sum;  // It never is, but the compiler must keep the work.
}
