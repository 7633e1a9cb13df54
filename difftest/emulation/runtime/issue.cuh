// The issue of tcgen05.mma, tcgen05.cp and tcgen05.commit: each is checked, and joins the queue.
#pragma once
#include "tmem.cuh"

// Whether it can run. Its TMEM addresses are moved inside TMEM.
INLINE bool check_mma(Cta* cta, Mma& mma, u32 masks, u32 line) {
  const MmaShape shape = mma.shape;
  const bool a_in_tmem = shape.flags & MMA_A_IN_TMEM;
  Hazard hazard = shape.check();
  if (!hazard) hazard = MatrixDescriptor{mma.b}.check();
  if (!hazard) hazard = !a_in_tmem ? MatrixDescriptor{mma.a}.check() : shape.a_is_mn_major() ? TRANSPOSED_TMEM : NONE;
  if (!hazard && masks) hazard = MASKS;
  if (hazard) return report(hazard, line, shape.word), false;
  u32 lane = lane_in(mma.d);
  if (lane && (lane != 16 || !shape.half_lanes())) report(MMA_LANES, line, shape.m(), lane), mma.d = column_in(mma.d);
  if (a_in_tmem && lane_in(mma.a) != lane) report(MMA_LANES, line, shape.m(), lane_in(mma.a));
  mma.d = checked(cta, mma.d, shape.columns(), line);
  if (a_in_tmem) mma.a = checked(cta, mma.a, 8, line);
  if (shape.scaled()) {
    mma.a_scales = checked(cta, mma.a_scales, shape.rows() / 32, line);
    mma.b_scales = checked(cta, mma.b_scales, (shape.columns() + 31) / 32, line);
  }
  return true;
}

// A commit covers the MMAs of its own warp, and so those that they follow on the same accumulator (9.7.16.6.2).
INLINE void mark_uncommitted(Cta* cta, const Mma& mma, u32 line) {
  u64 columns = column_mask(column_in(mma.d), mma.shape.columns(), true);
  volatile Warp& own = cta->warps[warp_index()];
  for (u32 half = 0; half < 2; half++) {
    if ((mma.shape.half_lanes() && lane_in(mma.d) / 16 != half) || !(columns & ~own.uncommitted[half])) continue;
    own.uncommitted_line = line;
    for (u32 warp = 0; warp * 32 < thread_count(); warp++) atomicAnd(plain(cta->warps[warp].uncommitted[half]), ~columns);
    atomicOr(plain(own.uncommitted[half]), columns);
  }
}

INLINE void enqueue_in_group(Cta* cta, const Operation& operation) {
  for (u32 index = 0; index < group_size(cta); index++) enqueue(in_group(cta, group_size(cta), index), operation);
}

// `masks` is not 0 if it disables an output lane or a column of B.
EXPORT void dt_mma(Cta* cta, u64 a, u64 b, u32 d, u32 descriptor, u32 flags, u32 a_scales, u32 b_scales, u32 masks, u32 line) {
  Team team = active();
  Operation operation{Operation::MMA, line};
  operation.mma = {a, b, d, a_scales, b_scales, {descriptor, flags}};
  if (check_mma(cta, operation.mma, masks, line)) {
    mark_uncommitted(cta, operation.mma, line);
    enqueue_in_group(cta, operation);
  }
  team.merge();
}

EXPORT void dt_copy(Cta* cta, u64 source, u32 destination, u32 rows, u32 row_bytes, u32 adjacent_warps, u32 line) {
  Team team = active();
  Operation operation{Operation::COPY, line};
  operation.copy = {source, checked(cta, destination, row_bytes / 4, line), rows, row_bytes, bool(adjacent_warps)};
  Hazard hazard = lane_in(destination) ? COPY_LANE : MatrixDescriptor{source}.check();
  if (hazard) report(hazard, line);
  else enqueue_in_group(cta, operation);
  team.merge();
}

EXPORT void dt_commit(Cta* cta, u32 barrier, u32 multicast, u32 ctas, u32 line) {
  Team team = active();
  volatile Warp& warp = cta->warps[warp_index()];
  warp.uncommitted[0] = warp.uncommitted[1] = warp.unsynced_line = 0;
  Operation operation{Operation::COMMIT, line};
  operation.signal = {barrier, multicast ? ctas : 1u << rank_of(barrier), 0, peer_of(cta)->tail};
  enqueue(cta, operation);
  team.merge();
}
