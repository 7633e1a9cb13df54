// The TMA loads that Hopper lacks, as plain loads and stores: tile::gather4, whose rows need not be aligned as
// a box must be, and cta_group::2, which signals a barrier in another CTA than the data's.
#pragma once
#include "proxy.cuh"

INLINE u32 rank_of(u32 address) {
  asm("getctarank.shared::cluster.u32 %0, %0;" : "+r"(address));
  return address;
}

INLINE void complete_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void store_chunk(u32 address, uint4 w) {
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w) : "memory");
}

// The 16 bytes at this offset of the box. What lies outside the tensor is 0.
INLINE uint4 read_box(const Load& load, const TensorMap& map, u32 offset) {
  u32 row = offset / map.row_bytes();
  long long first = (long long)load.coordinates[0] * map.element_bytes() + offset % map.row_bytes();
  long long end = (map.last[0] + 1ll) * map.element_bytes();
  u64 address = map.base + first;
  for (u32 axis = 1; axis < load.axes; axis++) {
    long long index = load.flags & TMA_GATHER ? load.coordinates[1 + row] : load.coordinates[axis] + (long long)(row % map.box(axis));
    if (index < 0 || index > map.last[axis]) return {};
    address += index * map.stride(axis), row /= map.box(axis);
  }
  if (first >= 0 && first + 16 <= end && address % 16 == 0) return __ldcg(reinterpret_cast<const uint4*>(address));
  u32 words[4] = {};
#pragma unroll 1
  for (int i = 0; i < 16; i++)
    if (first + i >= 0 && first + i < end) words[i / 4] |= u32(__ldcg(reinterpret_cast<const unsigned char*>(address + i))) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

__device__ __noinline__ void run_load(const Operation& operation, Cta* issuer, Team team) {
  const Load load = operation.load;
  const TensorMap map = *load.map;
  u32 bytes = load.flags & TMA_GATHER ? 4 * map.row_bytes() : map.box_bytes(load.axes);
  u32 targets = load.multicast ? load.multicast : 1 << rank_of(load.destination);
  for (u32 rank = 0; rank < cluster_size(); rank++) {
    if (!((targets & ~operation.exited) >> rank & 1)) continue;
    Cta* cta = issuer->cluster[rank];
    check_load(cta, load.destination, bytes, operation.line, team);
    for (u32 offset = 16 * team.rank(); offset < bytes; offset += 16 * team.size())
      store_chunk(in_cta(cta, swizzled(load.destination + offset, map.swizzle())), read_box(load, map, offset));
    asm volatile("fence.proxy.async;" ::: "memory");
    fence();
    __syncwarp(team.mask);
    // With cta_group::2, a multicast signals the CTA of each pair that is even or odd as the barrier's is.
    u32 signalled = !load.multicast ? rank_of(load.barrier) : load.flags & TMA_PAIR ? (rank & ~1) | (rank_of(load.barrier) & 1) : rank;
    if (team.rank() == 0 && !(operation.exited >> signalled & 1)) complete_bytes(in_cta(issuer->cluster[signalled], load.barrier), bytes);
  }
}
