// What the runtime keeps in global memory: a record for each resident CTA, and the state of the device.
#pragma once
#include "descriptors.cuh"

#define EXPORT extern "C" __device__ __noinline__
#define SPECIAL(type, constraint, name) \
  ([] { type value; asm volatile("mov." #type " %0, %%" #name ";" : "=" constraint(value)); return value; }())

constexpr u32 FULL_WARP = 0xFFFFFFFF, QUEUE = 256, TRACKED_STORES = 64;

struct Mma {
  u64 a, b;  // matrix descriptors; `a` is a TMEM address under MMA_A_IN_TMEM
  u32 d, a_scales, b_scales;
  MmaShape shape;
};

struct Copy {
  u64 source;
  u32 destination, rows, row_bytes;
  bool adjacent_warps;  // With 64 rows, whether warps 0 and 1 get the same ones, and not warps 0 and 2.
};

// Addresses are of shared::cluster. `multicast` is 0, or has a bit for each CTA that gets the data or the signal.
struct Load {
  const TensorMap* map;
  u32 destination, barrier, multicast, axes, flags;
  int coordinates[5];
};

// A pair's commit follows what the peer's queue held at its issue, up to `peer_place`.
struct Signal { u32 barrier, multicast, answer, peer_place; };

// An asynchronous instruction that has been issued.
struct Operation {
  enum : u32 { SKIPPED, MMA, COPY, COMMIT, LOAD, CANCEL } kind;
  u32 line, exited;  // exited: the CTAs of the cluster that had exited by its issue
  u64 due, issued, fenced;  // due is in nanoseconds; the others are ticks, of its issue and of the last proxy fence
  union { Mma mma; Copy copy; Load load; Signal signal; };
};

// The masks have a bit for each 8 columns of TMEM.
struct Warp {
  u32 unsynced_line;  // of its last TMEM access, until it next arrives on a barrier
  u32 registers;
  u64 uncommitted[2];  // accumulators of its MMAs, in lanes 0-15 and 16-31 of each 32
  u64 unwaited[2];  // its tcgen05.ld and tcgen05.st
  u32 uncommitted_line, unwaited_line[2];
  u32 barrier_line;  // while it waits at a named barrier
};

struct BulkStore { u64 issued; u32 warp, start, bytes, line, commits; };
struct Wait { u32 barrier, parity, line; };  // `barrier` is an mbarrier's address, or 0 for a named barrier

// It is found through a register, since %smid may change when a CTA is paused.
struct Cta {
  u64 writes[SHARED_CHUNKS];  // the tick and the line of the last generic write to each 16 bytes of shared memory
  volatile Warp warps[32];
  alignas(16) u32 tmem[COLUMNS * LANES];
  Operation queue[QUEUE];
  volatile u32 tickets[QUEUE];  // an entry's place in the queue, plus 1; written last
  volatile BulkStore stores[TRACKED_STORES];
  volatile Wait waits[32];
  Cta* cluster[LARGEST_CLUSTER];
  volatile u64 cluster_key, fenced, stores_taken, stores_pending;
  volatile u32 head, tail;
  volatile u32 allocated, starts, freed;  // a bit for each 32 columns
  volatile u32 allocations, last_size, base, relinquished;
  volatile int spare_registers;
  volatile u32 exited_ctas, ended_ctas;  // of the cluster, in its first CTA's record
  u32 rank, window, origin, running, exited_threads, flags, stores_issued;
};

struct DeviceState {
  u64 clock;  // counts ticks, above the bits of a line
  u32 seed, records;  // set by the host
  volatile u64 reported[HAZARD_KINDS][REPORTS_OF_A_KIND];  // cleared by the host
  volatile u32 pulse;  // changes whenever any warp gets something done
  volatile u32 giving_up;
  u32 taken[MOST_RECORDS];
  Cta ctas[1];
};
static_assert(sizeof(Cta) <= RECORD_BYTES && sizeof(Warp) == WARP_BYTES, "see constants.py");
static_assert(sizeof(Cta::writes) == WARPS_OFFSET && 8 + sizeof(Warp::uncommitted) == UNWAITED_OFFSET, "see constants.py");
static_assert(UNWAITED_OFFSET + 28 == BARRIER_LINE_OFFSET, "see constants.py");

// The host replaces these in the cubin: the addresses of its DeviceState and its Reports, and the module's number.
__device__ volatile u64 dt_anchors[3] = {ANCHOR_STATE, ANCHOR_REPORTS, ANCHOR_MODULE};

INLINE DeviceState* device_state() { return reinterpret_cast<DeviceState*>(dt_anchors[0]); }
INLINE u32 thread_index() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
INLINE u32 thread_count() { return blockDim.x * blockDim.y * blockDim.z; }
INLINE u32 warp_index() { return thread_index() / 32; }
INLINE u32 lane_index() { return SPECIAL(u32, "r", laneid); }
INLINE u32 cluster_size() { return SPECIAL(u32, "r", cluster_nctarank); }
INLINE u64 grid_size() { return u64(gridDim.x) * gridDim.y * gridDim.z; }
INLINE u32 cta_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
INLINE u64 now() { return SPECIAL(u64, "l", globaltimer); }
INLINE void beat() { device_state()->pulse = SPECIAL(u32, "r", clock); }
INLINE u64 tick() { return atomicAdd(&device_state()->clock, 1ull << LINE_BITS) + (1ull << LINE_BITS); }

template <typename T>
INLINE T* plain(volatile T& value) { return const_cast<T*>(&value); }

// An address in this CTA's shared memory, as any CTA of the cluster can use it.
INLINE u32 in_cta(const Cta* cta, u32 address) { return cta->window | (address & 0xFFFFFF); }
// One of the CTAs that an instruction of this CTA works on: itself, or both of its pair.
INLINE Cta* in_group(Cta* cta, u32 ctas, u32 index) { return ctas == 2 ? cta->cluster[(cta->rank & ~1) + index] : cta; }
INLINE u32 group_size(const Cta* cta) { return cta->flags & KERNEL_PAIRS ? 2 : 1; }
INLINE Cta* peer_of(Cta* cta) { return cta->flags & KERNEL_PAIRS ? cta->cluster[cta->rank ^ 1] : cta; }

// Any CTA of a cluster may run an operation, so records are shared among them.
INLINE void fence() {
  if (cluster_size() > 1) asm volatile("fence.acq_rel.cluster;" ::: "memory");
  else __threadfence_block();
}

// The threads of a warp that are at hand.
struct Team {
  u32 mask;

  INLINE u32 size() const { return __popc(mask); }
  INLINE u32 rank() const { return __popc(mask & SPECIAL(u32, "r", lanemask_lt)); }
  template <typename T>
  INLINE T first(T value) const { return __shfl_sync(mask, value, __ffs(mask) - 1); }

  // The kernel's code assumes that a warp which made a call together returns together, and may then run
  // elect.sync or bar.arrive once for each part of it. __syncwarp only makes the parts meet. An aligned
  // instruction makes the assembler merge them.
  INLINE void merge() const {
    __syncwarp(mask);
    u32 unused = 0;
    if (mask == FULL_WARP) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(unused)::"memory");
  }
};

INLINE Team active() { return {__activemask()}; }
INLINE Team alone() { return {1u << lane_index()}; }
INLINE Team whole_warp() { return {FULL_WARP}; }
