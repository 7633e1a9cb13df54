// Reports of hazards, bounded waits, and seeded delays.
#pragma once
#include "record.cuh"

// Waits are counted in polls and not in time, since a process that shares the GPU may be paused for long.
constexpr u32 POLL_NANOSECONDS = 1000, DEADLOCK_POLLS = 1 << 19, LONGEST_DELAY_NANOSECONDS = 400000;

// In host memory. hazards.py reads it.
struct Reports {
  u32 any;
  Wait waits[LARGEST_CLUSTER][32];
  struct { u32 hazard, module, line, cta[3], warp, details[4]; } entries[HAZARD_KINDS][REPORTS_OF_A_KIND];
};
static_assert(sizeof(Reports) == 4 * REPORT_WORDS, "see constants.py");

INLINE volatile Reports* reports() { return reinterpret_cast<Reports*>(dt_anchors[1]); }

// Each hazard is reported once for each line, and the kernel goes on.
__device__ __noinline__ void report(Hazard hazard, u32 line, u32 a = 0, u32 b = 0, u32 c = 0, u32 d = 0) {
  u64 key = dt_anchors[2] << 32 | (line + 1);
#pragma unroll 1
  for (u32 slot = 0; slot < REPORTS_OF_A_KIND; slot++) {
    volatile u64& taken = device_state()->reported[hazard][slot];
    u64 before = taken;
    if (!before) before = atomicCAS(plain(taken), 0, key);
    if (before == key) return;
    if (before) continue;
    volatile auto& entry = reports()->entries[hazard][slot];
    entry.module = dt_anchors[2], entry.line = line, entry.warp = warp_index();
    entry.cta[0] = blockIdx.x, entry.cta[1] = blockIdx.y, entry.cta[2] = blockIdx.z;
    entry.details[0] = a, entry.details[1] = b, entry.details[2] = c, entry.details[3] = d;
    entry.hazard = hazard, reports()->any = 1;
    return __threadfence_system();
  }
}

// A wait that cannot end has no way on: named barriers would hold the other warps for ever.
__device__ __noinline__ void give_up(Cta* cta, Hazard hazard, u32 line, u32 a = 0, u32 d = 0) {
  volatile u32& stage = device_state()->giving_up;
  if (!atomicCAS(plain(stage), 0, 1)) {
#pragma unroll 1
    for (u32 index = 0; cta && index < 32 * cluster_size(); index++) {
      Cta* member = cta->cluster[index / 32];
      volatile Wait &from = member->waits[index % 32], &to = reports()->waits[index / 32][index % 32];
      u32 named = member->warps[index % 32].barrier_line;
      to.barrier = named ? 0 : from.barrier, to.parity = from.parity, to.line = named ? named : from.line;
    }
    report(hazard, line, a, 0, 0, d);
    stage = 2;
  }
  for (u32 i = 0; i < DEADLOCK_POLLS && stage != 2; i++) __nanosleep(POLL_NANOSECONDS);
  __trap();
}

// Counts the polls since any warp of the device last got something done.
struct Patience {
  u32 pulse = 0, polls = 0;

  INLINE u32 poll() {
    u32 current = device_state()->pulse;
    polls = current == pulse ? polls + 1 : 1, pulse = current;
    return polls;
  }
};

INLINE u32 mix(u32 x, u32 y) {
  x = (x ^ y * 0x9E3779B9u) * 0x85EBCA6Bu;
  x = (x ^ x >> 15) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// Under a seed, half of the (actor, line) pairs of each CTA are slow, by a different time at each step.
INLINE u32 delay(u32 actor, u32 line, u32 step) {
  u32 seed = device_state()->seed, choice = mix(mix(mix(seed, cta_index()), actor), line);
  return seed && choice & 1 ? mix(choice, step) % LONGEST_DELAY_NANOSECONDS : 0;
}

INLINE void pause(u32 nanoseconds) {
  if (nanoseconds) __nanosleep(nanoseconds);
}

INLINE void delay_warp(Cta* cta, u32 line) { pause(delay(warp_index(), line, cta->tail - cta->origin)); }
