// TMEM: its allocator, and the checks of each access.
#pragma once
#include "queue.cuh"

constexpr u32 UNIT = 32, TMEM_POISON = 0x7FEE7FEE;

INLINE u32 units(u32 first, u32 count) { return ((2u << (first + count - 1) / UNIT) - 1) & ~((1u << first / UNIT) - 1); }
INLINE bool within(u32 allocation, u32 first, u32 count) { return first + count <= COLUMNS && !(units(first, count) & ~allocation); }
INLINE bool overlap(u32 a, u32 a_count, u32 b, u32 b_count) { return a < b + b_count && b < a + a_count; }

// Check that these columns are allocated. Returns the address to use, which is always inside TMEM.
__device__ __noinline__ u32 checked(Cta* cta, u32 address, u32 count, u32 line) {
  u32 first = column_in(address), allocated = cta->allocated;
  if (within(allocated, first, count)) return address;
  u32 base = cta->base;
  if (first < base && within(allocated, first + base, count)) return report(ASSUMED_BASE, line, first, base), address + base;
  report(within(allocated | cta->freed, first, count) ? USE_AFTER_FREE : OUTSIDE_ALLOCATION, line, first, first + count - 1, 0, allocated);
  return first + count <= COLUMNS ? address : address - first;
}

// Whether this CTA now has these columns. A CTA has all 512 to itself.
INLINE bool reserve(Cta* cta, u32 first, u32 count) {
  u32 before = cta->allocated, wanted = units(first, count);
  return !(before & wanted) && atomicCAS(plain(cta->allocated), before, before | wanted) == before;
}

INLINE u32 allocate(Cta* cta, u32 count, u32 line) {
  if (cta->allocations && count > cta->last_size) report(GROWING_ALLOCATION, line, count, cta->last_size);
  // Where two CTAs fit on an SM, the other may have column 0.
  u32 first = cta->flags & KERNEL_SHARES_SM ? count % COLUMNS : 0;
  for (Patience patience; !reserve(cta, first, count); first = (first + count) % COLUMNS) {
    if (patience.poll() == DEADLOCK_POLLS) give_up(cta, EXHAUSTED, line, count, cta->allocated);
    __nanosleep(POLL_NANOSECONDS);
  }
  if (!cta->allocations) cta->base = first;
  cta->last_size = count;
  atomicOr(plain(cta->starts), 1u << first / UNIT);
  return first;
}

// The two CTAs of a pair allocate together.
INLINE void wait_for_peer(Cta* cta, u32 line) {
  Cta* peer = peer_of(cta);
  for (Patience patience; peer->allocations < cta->allocations; __nanosleep(POLL_NANOSECONDS)) {
    if (cta->cluster[0]->exited_ctas >> peer->rank & 1 && peer->allocations < cta->allocations) return report(PEER_EXITED, line);
    if (patience.poll() == DEADLOCK_POLLS / 2) give_up(cta, LONE_ALLOCATION, line);
  }
}

EXPORT void dt_alloc(Cta* cta, u32 destination, u32 count, u32 line) {
  __syncwarp();
  if (cta->relinquished) report(AFTER_RELINQUISH, line);
  if (count < UNIT || count > COLUMNS || count & (count - 1)) {
    report(BAD_SIZE, line, count);
    count = COLUMNS;
  }
  u32 first = whole_warp().first(lane_index() ? 0 : allocate(cta, count, line));
  uint4* cells = reinterpret_cast<uint4*>(cta->tmem + first * LANES);
  for (u32 i = lane_index(); i < count * LANES / 4; i += 32) cells[i] = {TMEM_POISON, TMEM_POISON, TMEM_POISON, TMEM_POISON};
  fence();
  __syncwarp();
  if (lane_index() == 0) {
    atomicAdd(plain(cta->allocations), 1);
    if (group_size(cta) == 2) wait_for_peer(cta, line);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(destination), "r"(first) : "memory");
  }
  fence();
  whole_warp().merge();
}

INLINE void release(Cta* cta, u32 first, u32 count, u32 line) {
  if (first == 0 && cta->base && !(cta->starts & 1)) report(ASSUMED_BASE, line, first, cta->base), first = cta->base;
  bool inside = count && (first | count) % UNIT == 0 && first < COLUMNS && count <= COLUMNS - first;
  u32 span = inside ? units(first, count) : 0, start = span & -span, after = start + span;
  bool whole = span && !(span & ~cta->allocated) && (span & cta->starts) == start && !(after & cta->allocated & ~cta->starts);
  if (!whole) return report(BAD_FREE, line, first, count);
  atomicOr(plain(cta->freed), span);
  atomicAnd(plain(cta->starts), ~span);
  atomicAnd(plain(cta->allocated), ~span);
}

EXPORT void dt_dealloc(Cta* cta, u32 first, u32 count, u32 line) {
  __syncwarp();
  drain(cta, whole_warp().first(cta->tail), whole_warp());
  if (lane_index() == 0) release(cta, first, count, line);
  __syncwarp();
  // With another allocation left, a warp may have been using that one.
  u32 used = cta->warps[lane_index()].unsynced_line;
  if (used && lane_index() != warp_index() && !cta->allocated) report(EARLY_FREE, line, lane_index(), used);
  whole_warp().merge();
}

EXPORT void dt_relinquish(Cta* cta) { cta->relinquished = 1; }

struct Access { u32 lane, lanes, first, count, store, line; };

INLINE bool conflicts(const Operation& operation, const Access& access) {
  if (operation.kind == Operation::COPY)
    return overlap(access.first, access.count, column_in(operation.copy.destination), operation.copy.row_bytes / 4);
  const Mma& mma = operation.mma;
  if (operation.kind != Operation::MMA || (mma.shape.half_lanes() && !overlap(access.lane % 32, access.lanes, lane_in(mma.d), 16))) return false;
  return overlap(access.first, access.count, column_in(mma.d), mma.shape.columns()) ||
         (access.store && mma.shape.flags & MMA_A_IN_TMEM && overlap(access.first, access.count, column_in(mma.a), 8));
}

// Nothing may touch the accumulator of an unfinished MMA, or overwrite its A. If this does, that MMA runs first.
INLINE void check_in_flight(Cta* cta, const Access& access) {
  u32 last = access.first + access.count - 1;
  bool uncommitted = false, queued = false;
  for (u32 index = 0; index < group_size(cta); index++) {
    volatile Warp& warp = in_group(cta, group_size(cta), index)->warps[lane_index()];
    u64 open = (access.lane % 32 < 16 ? warp.uncommitted[0] : 0) | (access.lane % 32 + access.lanes > 16 ? warp.uncommitted[1] : 0);
    if (!(open & column_mask(access.first, access.count))) continue;
    report(UNCOMMITTED, access.line, access.first, last, warp.uncommitted_line, lane_index());
    uncommitted = true;
  }
  uncommitted = __any_sync(FULL_WARP, uncommitted);
  for (u32 place = cta->head + lane_index(); int(cta->tail - place) > 0; place += 32) {
    if (cta->tickets[place % QUEUE] != place + 1) continue;
    fence();
    const Operation& entry = cta->queue[place % QUEUE];
    bool found = conflicts(entry, access);
    u32 line = entry.line;
    fence();
    if (!found || int(place - cta->head) < 0) continue;
    if (!uncommitted) report(IN_FLIGHT, access.line, access.first, last, line);
    queued = true;
  }
  if (__any_sync(FULL_WARP, queued)) drain(cta, whole_warp().first(cta->tail), whole_warp());
}

// The global address of a tcgen05.ld or tcgen05.st. `second` is the offset of the second half of 16x32bx2.
EXPORT u64 dt_access(Cta* cta, u32 address, u32 lanes, u32 count, u32 second, u32 store, u32 line) {
  __syncwarp();
  delay_warp(cta, line);
  u32 common = whole_warp().first(address);
  if (address != common) report(DIVERGENT_ADDRESS, line, address, lane_index(), common);
  u32 lane = lane_in(common), own = warp_index() % 4 * 32;
  if (lane < own || lane + lanes > own + 32) {
    report(lane + lanes <= 32 ? FIRST_WARPS_LANES : FOREIGN_LANES, line, lane, lane + lanes - 1, own, own + 31);
    lane = own + min(lane % 32, 32 - lanes);
  }
  u32 first = column_in(checked(cta, common, count, line));
  if (second) first = min(first, COLUMNS - count - second), checked(cta, first + second, count, line);
#pragma unroll 1
  for (u32 half = 0; half < (second ? 2 : 1); half++) check_in_flight(cta, {lane, lanes, first + half * second, count, store, line});
  if (lane_index() == 0) {
    volatile Warp& warp = cta->warps[warp_index()];
    warp.unsynced_line = warp.unwaited_line[store] = line;
    warp.unwaited[store] = warp.unwaited[store] | column_mask(first, count);
  }
  fence();
  whole_warp().merge();
  return __cvta_generic_to_global(cta->tmem + first * LANES + lane);
}
