// Generic writes to shared memory, against the asynchronous instructions that read it (9.7.16.6.5).
//
// A write leaves the current tick in Cta::writes. A proxy fence and the issue of a reader each take a new
// tick. A fence by any thread of the cluster counts, so no right kernel is blamed.
#pragma once
#include "report.cuh"

INLINE u64* write_of(Cta* cta, u32 address) { return &cta->writes[address / 16 % SHARED_CHUNKS]; }
INLINE u32 line_of(u64 write) { return bits(write, 0, LINE_BITS); }

INLINE u64 last_write(Cta* cta, u32 start, u32 bytes, Team team) {
  u64 last = 0;
#pragma unroll 8
  for (u32 offset = 16 * team.rank(); offset < bytes; offset += 16 * team.size()) last = max(last, __ldcg(write_of(cta, start + offset)));
  return last;
}

// `write` is the last to any part of what the operation reads.
INLINE void check_read(const Operation& operation, u64 write) {
  if (write >= operation.issued) report(OVERWRITTEN, operation.line, line_of(write));
  else if (write >= operation.fenced) report(NO_PROXY_FENCE, operation.line, line_of(write));
}

EXPORT void dt_proxy_fence(Cta* cta) {
  Team team = active();
  if (team.rank() == 0) {
    u64 time = tick();
    for (u32 rank = 0; rank < cluster_size(); rank++) atomicMax(plain(cta->cluster[rank]->fenced), time);
    __threadfence();
  }
  team.merge();
}

// A TMA load replaces what generic writes left here.
INLINE void check_load(Cta* cta, u32 start, u32 bytes, u32 line, Team team) {
  start &= 0xFFFFFF;
  for (u64 rest = cta->stores_pending; rest; rest &= rest - 1) {
    volatile BulkStore& store = cta->stores[__ffsll(rest) - 1];
    if (start < store.start + store.bytes && store.start < start + bytes && cta->stores_pending & rest & -rest)
      report(STORE_OVERWRITTEN, store.line, line);
  }
  for (u32 offset = 16 * team.rank(); offset < bytes; offset += 16 * team.size()) *write_of(cta, start + offset) = 0;
  __threadfence();
}

// The box of a map that is not plain is not tracked.
INLINE u32 bulk_bytes(const TensorMap* map, u32 bytes_or_axes) {
  return !map ? bytes_or_axes : map->plain() ? map->box_bytes(bytes_or_axes) : 0;
}

// Before a TMA load that Hopper runs itself.
EXPORT void dt_bulk_load(Cta* cta, const TensorMap* map, u32 destination, u32 bytes_or_axes, u32 multicast, u32 line) {
  Team team = active();
  if (map && !map->element_bytes()) give_up(cta, TENSOR_MAP_TYPE, line);
  delay_warp(cta, line);
  u32 own;
  asm("getctarank.shared::cluster.u32 %0, %1;" : "=r"(own) : "r"(destination));
  for (u32 rank = 0; rank < cluster_size(); rank++)
    if (multicast ? multicast >> rank & 1 : rank == own)
      check_load(cta->cluster[rank], destination, bulk_bytes(map, bytes_or_axes), line, alone());
  team.merge();
}

// Before a bulk copy out of shared memory. If it is in a bulk group, it is pending until its warp waits for that.
EXPORT void dt_bulk_store(Cta* cta, const TensorMap* map, u32 source, u32 bytes_or_axes, u32 in_group, u32 line) {
  Team team = active();
  u32 bytes = bulk_bytes(map, bytes_or_axes);
  u64 fenced = cta->fenced, write = last_write(cta, source, bytes, alone());
  if (write >= fenced) report(NO_PROXY_FENCE, line, line_of(write));
  // A retry would be a spin, in which an elected thread yields. The rest of its warp then runs on without it,
  // through code that assumes a whole warp. So a store gets one try at a slot, and each starts its search at another.
  bool first_of_its_source = __ffs(__match_any_sync(team.mask, source)) - 1 == lane_index();
  u64 free = in_group && first_of_its_source ? ~cta->stores_taken : 0;
  if (u64 later = free ? free & ~0ull << atomicAdd(&cta->stores_issued, 1) % TRACKED_STORES : 0) free = later;
  if (u64 bit = free & -free; bit && !(atomicOr(plain(cta->stores_taken), bit) & bit)) {
    volatile BulkStore& store = cta->stores[__ffsll(bit) - 1];
    store.issued = tick(), store.warp = warp_index(), store.start = source & 0xFFFFFF;
    store.bytes = bytes, store.line = line, store.commits = 0;
    __threadfence();
    atomicOr(plain(cta->stores_pending), bit);
  }
  team.merge();
}

INLINE void finish_store(Cta* cta, u32 index, Team team) {
  volatile BulkStore& store = cta->stores[index];
  u64 write = last_write(cta, store.start, store.bytes, team);
  if (write >= store.issued) report(STORE_OVERWRITTEN, store.line, line_of(write));
  __syncwarp(team.mask);
  if (team.rank() == 0) {
    atomicAnd(plain(cta->stores_pending), ~(1ull << index));
    __threadfence();
    atomicAnd(plain(cta->stores_taken), ~(1ull << index));
  }
}

// A commit_group, or a wait_group that leaves the `newest` groups pending.
EXPORT void dt_bulk_group(Cta* cta, u32 wait, u32 newest) {
  Team team = active();
  for (u64 rest = team.first(cta->stores_pending); rest; rest &= rest - 1) {
    u32 index = __ffsll(rest) - 1;
    volatile BulkStore& store = cta->stores[index];
    if (!team.first(store.warp == warp_index() && cta->stores_pending >> index & 1)) continue;
    if (wait && team.first(store.commits) > newest) finish_store(cta, index, team);
    if (!wait && team.rank() == 0) store.commits = store.commits + 1;
  }
  team.merge();
}

INLINE void check_stores_at_exit(Cta* cta) {
  for (u64 rest = cta->stores_pending; rest; rest &= rest - 1) {
    report(STORE_AT_EXIT, cta->stores[__ffsll(rest) - 1].line);
    finish_store(cta, __ffsll(rest) - 1, alone());
  }
}

// st.bulk
EXPORT void dt_zero(Cta* cta, u32 start, u32 bytes, u32 line) {
  Team team = active();
  u64 write = __ldcg(&device_state()->clock) | line;
  for (u32 offset = 0; offset < bytes; offset += 8) {
    asm volatile("st.shared.b64 [%0], 0;" ::"r"(start + offset) : "memory");
    *write_of(cta, start + offset) = write;
  }
  team.merge();
}
