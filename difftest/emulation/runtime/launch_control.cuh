// Cluster launch control: a CTA takes over the index of one that has not started.
#pragma once
#include "tma.cuh"

constexpr u32 STEALABLE = 1 << 18;
// The last word of an answer is 0 or 1 once it has come.
constexpr u32 NO_ANSWER = 0xFFFFFFFF;

__device__ u32 dt_claimed[STEALABLE / 32];  // a bit for each CTA that has started or been cancelled
__device__ u32 dt_cancels, dt_retired;
__device__ u64 dt_launch;

INLINE bool claim(u32 index) { return !(atomicOr(&dt_claimed[index / 32], 1u << index % 32) >> index % 32 & 1); }

// The launch's last CTA clears the claims for the next launch.
INLINE void retire() {
  __threadfence();
  if (atomicAdd(&dt_retired, 1) != grid_size() - 1) return;
  for (u32 i = 0; i * 32 < grid_size(); i++) dt_claimed[i] = 0;
  dt_cancels = dt_retired = 0, dt_launch = 0;
}

// Whether this CTA may start, and has not been cancelled.
INLINE bool claim_self() {
  u64 launch = SPECIAL(u64, "l", gridid) + 1, other = atomicCAS(&dt_launch, 0, launch);
  if (other && other != launch) report(CONCURRENT_STEALING, 0);
  pause(delay(33, 0, 0));  // A late start lets even a small grid be stolen from.
  return claim(cta_index()) || (retire(), false);
}

// Take over the last CTA that has not started. In a larger cluster this always fails, which the ISA allows.
INLINE void run_cancel(const Operation& operation, Cta* cta) {
  u32 turn = cta->flags & KERNEL_STEALS ? atomicAdd(&dt_cancels, 1) : STEALABLE, index = u32(grid_size()) - 1 - turn;
  u32 cancelled = cta->flags & KERNEL_STEALS && turn < grid_size() && claim(index);
  for (u32 rank = 0; rank < cluster_size(); rank++) {
    if (!((operation.signal.multicast & ~operation.exited) >> rank & 1)) continue;
    store_chunk(in_cta(cta->cluster[rank], operation.signal.answer),
                {index % gridDim.x, index / gridDim.x % gridDim.y, index / gridDim.x / gridDim.y, cancelled});
    fence();
    complete_bytes(in_cta(cta->cluster[rank], operation.signal.barrier), 16);
  }
}

EXPORT void dt_early_answer(Cta*, u32 line) {
  Team team = active();
  report(EARLY_ANSWER, line);
  team.merge();
}
