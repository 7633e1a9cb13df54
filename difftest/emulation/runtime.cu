// The device side of the lowering: TMEM, its allocator, the MMA queue, bounded waits and work stealing.
//
// tcgen05.mma and tcgen05.commit only join a queue. Their effects can be seen only through an mbarrier,
// so the warps that wait on mbarriers run that queue. An MMA thus gets a whole warp although one thread
// issued it, and it finishes after its issue, as on Blackwell.
#include "multiply.cuh"

#define EXPORT extern "C" __device__ __noinline__

constexpr u32 FULL_WARP = 0xFFFFFFFF, QUEUE = 256, UNIT = 32, POISON = 0x7FEE7FEE, STEALABLE = 1 << 18;
// Waits are counted in polls and not in time, since a process that shares the GPU may be paused for long.
constexpr u32 POLL_NANOSECONDS = 1000, DEADLOCK_POLLS = 1 << 19;
// A lone thread runs an MMA 32 times slower, so it first leaves the queue to the whole warps.
constexpr u32 LONE_POLLS = 64;
constexpr u32 LONGEST_DELAY_NANOSECONDS = 400000;

struct Wait { u32 barrier, parity, line; };
struct Report { u32 fault, line, cta[3], warp, details[4]; Wait waits[32]; };

struct Operation {
  Mma mma;  // for a commit: no descriptor, the barrier in `d`, and the CTAs to signal, if not 0, in `b`
  u64 due;
  u32 line;
  volatile u32 ticket;  // its place in the queue, plus 1; written last
};

// A resident CTA's record. It is found through a register, since %smid may change when a CTA is paused.
struct Cta {
  alignas(16) u32 tmem[COLUMNS * LANES];
  Operation queue[QUEUE];
  volatile Wait waits[32];
  volatile u32 head, tail, allocated, starts, relinquished;  // allocated and starts: a bit for each UNIT
  u32 origin, running, exited, steals;
};

struct DeviceState {
  u32 seed, records;  // set by the host
  volatile u32 reported, pulse;  // pulse changes whenever any warp gets something done
  u32 taken[MOST_RECORDS];
  Cta ctas[1];
};
static_assert(sizeof(Cta) <= RECORD_BYTES && sizeof(Report) == 4 * REPORT_WORDS, "see state.py");

// The host replaces these in the cubin by the addresses of its DeviceState and its Report.
__device__ volatile u64 dt_anchors[2] = {ANCHOR_MACHINE, ANCHOR_REPORT};
// Cluster launch control: a bit for each CTA that has started or been cancelled.
__device__ u32 dt_claimed[STEALABLE / 32], dt_cancels, dt_retired;
__device__ u64 dt_launch;

#define SPECIAL(type, constraint, name) \
  ([] { type value; asm volatile("mov." #type " %0, %%" #name ";" : "=" constraint(value)); return value; }())

INLINE DeviceState* device_state() { return reinterpret_cast<DeviceState*>(dt_anchors[0]); }
INLINE u32 thread_index() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
INLINE u32 warp_index() { return thread_index() / 32; }
INLINE u32 cluster_size() { return SPECIAL(u32, "r", cluster_nctarank); }
INLINE u64 grid_size() { return u64(gridDim.x) * gridDim.y * gridDim.z; }
INLINE u32 cta_index() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
INLINE u64 now() { return SPECIAL(u64, "l", globaltimer); }
INLINE void beat() { device_state()->pulse = SPECIAL(u32, "r", clock); }

INLINE u32 in_cta(u32 shared_address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(shared_address) : "r"(rank));
  return shared_address;
}

// The kernel's code assumes that a warp which made a call together returns together, and may then run
// elect.sync or bar.arrive once for each part of it. __syncwarp only makes the parts meet. An aligned
// instruction makes the assembler merge them.
INLINE void merge(u32 mask = FULL_WARP) {
  __syncwarp(mask);
  u32 unused = 0;
  if (mask == FULL_WARP) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(unused)::"memory");
}

// ---- Reports and delays ----

// Only a launch's first fault is reported. The caller skips the operation, and the kernel goes on.
__device__ __noinline__ void report(Cta* cta, Fault fault, u32 line, u32 a = 0, u32 b = 0, u32 c = 0, u32 d = 0) {
  if (atomicCAS(const_cast<u32*>(&device_state()->reported), 0, 1)) return;
  volatile u32* out = reinterpret_cast<u32*>(dt_anchors[1]);
  const u32 words[] = {line, blockIdx.x, blockIdx.y, blockIdx.z, warp_index(), a, b, c, d};
  for (int i = 0; i < 9; i++) out[1 + i] = words[i];
  for (int i = 0; cta && i < 96; i++) out[10 + i] = reinterpret_cast<volatile u32*>(cta->waits)[i];
  __threadfence_system();
  out[0] = fault;
  __threadfence_system();
  device_state()->reported = 2;
}

// A wait that cannot end has no way on: named barriers would hold the other warps for ever.
INLINE void give_up(Cta* cta, Fault fault, u32 line, u32 a = 0, u32 d = 0) {
  report(cta, fault, line, a, 0, 0, d);
  for (u32 i = 0; i < DEADLOCK_POLLS && device_state()->reported != 2; i++) __nanosleep(POLL_NANOSECONDS);
  __trap();
}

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

EXPORT void dt_dawdle(Cta* cta, u32 line) {
  u32 mask = __activemask();
  pause(delay(warp_index(), line, cta->tail - cta->origin));
  merge(mask);
}

// ---- The queue ----

INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Run the operations that are due, up to the first commit. All the threads in `mask` call this together.
__device__ __noinline__ bool run_queue(Cta* cta, u32 mask) {
  u32 rank = __popc(mask & SPECIAL(u32, "r", lanemask_lt)), leader = __ffs(mask) - 1;
  if (!__shfl_sync(mask, rank == 0 && cta->head != cta->tail && !atomicCAS(&cta->running, 0, 1), leader)) return false;
  bool ran = false;
  for (bool more = true; more;) {
    __threadfence_block();
    u32 head = __shfl_sync(mask, cta->head, leader);
    Operation& next = cta->queue[head % QUEUE];
    bool ready = next.ticket == head + 1;
    __threadfence_block();
    if (!__all_sync(mask, ready && (!next.due || next.due <= now()))) break;
    const Mma mma = next.mma;
    more = mma.descriptor;
    u32 window = in_cta(0, SPECIAL(u32, "r", cluster_ctarank));
    if (more && InstructionDescriptor{mma.descriptor}.bf16()) multiply<true>(mma, cta->tmem, window, rank, __popc(mask));
    else if (more) multiply<false>(mma, cta->tmem, window, rank, __popc(mask));
    __threadfence_block();
    __syncwarp(mask);
    if (rank == 0) {
      if (!more && !mma.b) arrive(mma.d);
      for (u32 peer = 0; !more && peer < 16; peer++)
        if (mma.b >> peer & 1) arrive(in_cta(mma.d, peer));
      cta->head = head + 1;
      beat();
    }
    __syncwarp(mask);
    ran = true;
  }
  __threadfence_block();
  if (rank == 0) atomicExch(&cta->running, 0);
  __syncwarp(mask);
  return ran;
}

// Return once the queue has run up to `place`. Nothing in it can block, so that always happens.
INLINE void drain(Cta* cta, u32 place, u32 mask) {
  for (u32 polls = 0, seen = cta->head; __any_sync(mask, int(place - cta->head) > 0);) {
    if (__any_sync(mask, mask == FULL_WARP || polls >= LONE_POLLS) && run_queue(cta, mask)) continue;
    polls = seen == cta->head ? polls + 1 : 0;
    seen = cta->head;
    __nanosleep(POLL_NANOSECONDS);
  }
}

INLINE u32 enqueue(Cta* cta, const Mma& mma, u32 line) {
  u32 place = atomicAdd(const_cast<u32*>(&cta->tail), 1), wait = delay(32, line, place - cta->origin);
  drain(cta, place + 1 - QUEUE, 1u << thread_index() % 32);
  Operation& entry = cta->queue[place % QUEUE];
  entry.mma = mma, entry.line = line, entry.due = wait ? now() + wait : 0;
  __threadfence_block();
  entry.ticket = place + 1;
  return place;
}

// ---- Waits ----

// An mbarrier test has failed. `state` holds the pulse last seen, and the polls since it changed.
EXPORT u64 dt_idle(Cta* cta, u64 state, u32 barrier, u32 parity, u32 line) {
  u32 mask = __activemask();
  if (!state) beat();
  u32 pulse = device_state()->pulse, polls = pulse == u32(state >> 32) ? u32(state) + 1 : 1;
  // Another CTA's pulse must not keep a lone thread from its own queue, so its patience is a matter of chance.
  bool turn = mask == FULL_WARP || mix(SPECIAL(u32, "r", clock), 0) % LONE_POLLS == 0;
  if (!(__shfl_sync(mask, turn, __ffs(mask) - 1) && run_queue(cta, mask))) __nanosleep(POLL_NANOSECONDS);
  // By the time that one warp gives up, all that are stuck have said where.
  if (polls == DEADLOCK_POLLS / 8) {
    volatile Wait& wait = cta->waits[warp_index()];
    wait.barrier = barrier, wait.parity = parity, wait.line = line;
  }
  if (polls == DEADLOCK_POLLS) give_up(cta, DEADLOCK, line);
  merge(mask);
  return u64(pulse) << 32 | polls;
}

// ---- TMEM ----

INLINE u32 units(u32 first, u32 count) { return ((2u << (first + count - 1) / UNIT) - 1) & ~((1u << first / UNIT) - 1); }

INLINE bool owns(Cta* cta, u32 first, u32 count, u32 line) {
  if (first + count <= COLUMNS && !(units(first, count) & ~cta->allocated)) return true;
  report(cta, OUTSIDE_ALLOCATION, line, first, first + count - 1, 0, cta->allocated);
  return false;
}

// Whether this CTA now has these columns. A CTA has all 512 to itself, as if alone on its SM.
INLINE bool reserve(Cta* cta, u32 first, u32 count) {
  u32 before = cta->allocated, wanted = units(first, count);
  return !(before & wanted) && atomicCAS(const_cast<u32*>(&cta->allocated), before, before | wanted) == before;
}

EXPORT void dt_alloc(Cta* cta, u32 destination, u32 count, u32 line) {
  __syncwarp();
  u32 lane = thread_index() % 32, first = 0;
  if (cta->relinquished) report(cta, AFTER_RELINQUISH, line);
  if (count < UNIT || count > COLUMNS || count & (count - 1)) {
    report(cta, BAD_SIZE, line, count);
    count = COLUMNS;
  }
  if (lane == 0) {
    for (u32 polls = 0, pulse = 0; !reserve(cta, first, count); first = (first + count) % COLUMNS) {
      polls = pulse == device_state()->pulse ? polls + 1 : 0;
      pulse = device_state()->pulse;
      if (polls == DEADLOCK_POLLS) give_up(cta, EXHAUSTED, line, count, cta->allocated);
      __nanosleep(POLL_NANOSECONDS);
    }
    atomicOr(const_cast<u32*>(&cta->starts), 1u << first / UNIT);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(destination), "r"(first) : "memory");
  }
  uint4* cells = reinterpret_cast<uint4*>(cta->tmem + __shfl_sync(FULL_WARP, first, 0) * LANES);
  for (u32 i = lane; i < count * LANES / 4; i += 32) cells[i] = {POISON, POISON, POISON, POISON};
  __threadfence_block();
  merge();
}

EXPORT void dt_dealloc(Cta* cta, u32 first, u32 count, u32 line) {
  __syncwarp();
  drain(cta, __shfl_sync(FULL_WARP, cta->tail, 0), FULL_WARP);
  if (thread_index() % 32 == 0) {
    bool inside = count && (first | count) % UNIT == 0 && first < COLUMNS && count <= COLUMNS - first;
    u32 span = inside ? units(first, count) : 0, start = span & -span, after = start + span;
    bool whole = span && !(span & ~cta->allocated) && (span & cta->starts) == start && !(after & cta->allocated & ~cta->starts);
    if (whole) {
      atomicAnd(const_cast<u32*>(&cta->starts), ~span);
      atomicAnd(const_cast<u32*>(&cta->allocated), ~span);
    } else {
      report(cta, BAD_FREE, line, first, count);
    }
  }
  merge();
}

EXPORT void dt_relinquish(Cta* cta) { cta->relinquished = 1; }

INLINE bool overlap(u32 a, u32 a_count, u32 b, u32 b_count) { return a < b + b_count && b < a + a_count; }

// A queued MMA has not finished, so nothing may touch its accumulator, or overwrite its A.
INLINE void check_queue(Cta* cta, u32 lane, u32 lanes, u32 first, u32 count, bool store, u32 line) {
  for (u32 place = cta->head + thread_index() % 32; int(cta->tail - place) > 0; place += 32) {
    Operation& entry = cta->queue[place % QUEUE];
    if (entry.ticket != place + 1) continue;
    __threadfence_block();
    const Mma mma = entry.mma;
    const InstructionDescriptor shape{mma.descriptor};
    bool same_lanes = shape.m() == LANES || overlap(lane % 32, lanes, lane_in(mma.d), 16);
    bool same_columns = overlap(first, count, column_in(mma.d), shape.n()) ||
                        (store && mma.a_in_tmem && overlap(first, count, column_in(mma.a), K / 2));
    __threadfence_block();
    if (mma.descriptor && same_lanes && same_columns && int(place - cta->head) >= 0)
      report(cta, IN_FLIGHT, line, first, first + count - 1, entry.line);
  }
}

// The global address of a tcgen05.ld or tcgen05.st. `second` is the offset of the second half of 16x32bx2.
EXPORT u64 dt_access(Cta* cta, u32 address, u32 lanes, u32 count, u32 second, u32 store, u32 line) {
  __syncwarp();
  pause(delay(warp_index(), line, cta->tail - cta->origin));
  u32 lane = lane_in(address), first = column_in(address), own = warp_index() % 4 * 32;
  bool valid = lane >= own && lane + lanes <= own + 32;
  if (!valid) report(cta, FOREIGN_LANES, line, lane, lane + lanes - 1, own, own + 31);
  valid = valid && owns(cta, first, count, line) && owns(cta, first + second, count, line);
  check_queue(cta, lane, lanes, first, count, store, line);
  if (second) check_queue(cta, lane, lanes, first + second, count, store, line);
  merge();
  return __cvta_generic_to_global(cta->tmem + (valid ? first * LANES + lane : 0));
}

// ---- MMA ----

INLINE bool accepts(Cta* cta, const Mma& mma, u32 disabled_lanes, u32 line) {
  const InstructionDescriptor shape{mma.descriptor};
  Fault fault = shape.check();
  if (!fault) fault = MatrixDescriptor{mma.b}.check();
  if (!fault) fault = !mma.a_in_tmem ? MatrixDescriptor{mma.a}.check() : shape.a_is_mn_major() ? TRANSPOSED_TMEM : NONE;
  if (!fault && disabled_lanes) fault = DISABLED_LANES;
  if (fault) return report(cta, fault, line, mma.descriptor), false;
  u32 lane = lane_in(mma.d);
  if (lane && (lane != 16 || shape.m() != 64)) return report(cta, MMA_LANES, line, shape.m(), lane), false;
  if (mma.a_in_tmem && lane_in(mma.a) != lane) return report(cta, MMA_LANES, line, shape.m(), lane_in(mma.a)), false;
  return owns(cta, column_in(mma.d), shape.n(), line) && (!mma.a_in_tmem || owns(cta, column_in(mma.a), K / 2, line));
}

EXPORT void dt_mma(Cta* cta, u64 a, u64 b, u32 d, u32 descriptor, u32 a_in_tmem, u32 accumulate, u32 disabled_lanes, u32 line) {
  const Mma mma{a, b, d, descriptor, a_in_tmem, accumulate};
  if (accepts(cta, mma, disabled_lanes, line)) enqueue(cta, mma, line);
}

EXPORT void dt_commit(Cta* cta, u32 barrier, u32 multicast, u32 ctas, u32 line) {
  if (multicast && !ctas) return;
  u32 place = enqueue(cta, Mma{0, ctas, barrier}, line);
  // The warps that wait for it may be in another CTA, from where they cannot run this queue.
  if (cluster_size() > 1) drain(cta, place + 1, 1u << thread_index() % 32);
}

// ---- Cluster launch control ----

INLINE bool claim(u32 index) { return !(atomicOr(&dt_claimed[index / 32], 1u << index % 32) >> index % 32 & 1); }

// The launch's last CTA clears the claims for the next launch.
INLINE void retire() {
  __threadfence();
  if (atomicAdd(&dt_retired, 1) != grid_size() - 1) return;
  for (u32 i = 0; i * 32 < grid_size(); i++) dt_claimed[i] = 0;
  dt_cancels = dt_retired = 0, dt_launch = 0;
}

// Take over the last CTA that has not started. In a larger cluster this always fails, which the ISA allows.
EXPORT void dt_try_cancel(Cta* cta, u32 answer, u32 barrier, u32 multicast) {
  u32 turn = cta->steals ? atomicAdd(&dt_cancels, 1) : STEALABLE, index = u32(grid_size()) - 1 - turn;
  u32 cancelled = cta->steals && turn < grid_size() && claim(index);
  u32 x = index % gridDim.x, y = index / gridDim.x % gridDim.y, z = index / gridDim.x / gridDim.y;
  for (u32 peer = 0; peer < cluster_size(); peer++) {
    if (!multicast && peer != SPECIAL(u32, "r", cluster_ctarank)) continue;
    asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(in_cta(answer, peer)), "r"(x), "r"(y), "r"(z), "r"(cancelled) : "memory");
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], 16;" ::"r"(in_cta(barrier, peer)) : "memory");
  }
}

// ---- A CTA's life ----

// The index of a free record, plus 1; or 0 if this CTA has been cancelled.
INLINE u32 open_record(bool steals) {
  DeviceState* m = device_state();
  if (steals) {
    u64 launch = SPECIAL(u64, "l", gridid) + 1, other = atomicCAS(&dt_launch, 0, launch);
    if (other && other != launch) report(nullptr, CONCURRENT_STEALING, 0);
    // A late start lets even a small grid be stolen from.
    pause(delay(33, 0, 0));
    if (!claim(cta_index())) return retire(), 0;
  }
  u32 index = cta_index() % m->records;
  for (u32 polls = 0, pulse = 0; atomicCAS(&m->taken[index], 0, 1); index = (index + 1) % m->records) {
    polls = pulse == m->pulse ? polls + 1 : 0;
    pulse = m->pulse;
    if (polls == DEADLOCK_POLLS) give_up(nullptr, TOO_MANY_CTAS, 0);
  }
  __threadfence();
  Cta* cta = &m->ctas[index];
  // Places go on from the last CTA's, so that its tickets are stale.
  cta->head = cta->origin = cta->tail;
  cta->allocated = cta->starts = cta->relinquished = 0;
  cta->running = cta->exited = 0, cta->steals = steals;
  for (volatile Wait& wait : cta->waits) wait.line = 0;
  return index + 1;
}

EXPORT Cta* dt_begin(u32 uses_launch_control) {
  bool steals = uses_launch_control && cluster_size() == 1 && grid_size() <= STEALABLE;
  u32 mine = thread_index() == 0 ? open_record(steals) : 0, shared = 0;
  // A bit at a time, because the kernel may need every byte of shared memory.
  for (u32 bit = 1; bit <= MOST_RECORDS; bit *= 2) shared |= __syncthreads_or(mine & bit) ? bit : 0;
  return shared ? &device_state()->ctas[shared - 1] : nullptr;
}

EXPORT void dt_end(Cta* cta) {
  __threadfence();
  if (atomicAdd(&cta->exited, 1) != blockDim.x * blockDim.y * blockDim.z - 1) return;
  if (cta->allocated) report(cta, LEAK, 0, 0, 0, 0, cta->allocated);
  if (cta->steals) retire();
  beat();
  __threadfence();
  atomicExch(&device_state()->taken[cta - device_state()->ctas], 0);
}
