// Each CTA's queue of asynchronous instructions, and the waits that run it.
//
// An instruction only joins the queue. Its effects can be seen only through an mbarrier, so the warps that wait
// on mbarriers, in any CTA of the cluster, run the queue. An MMA thus gets a whole warp although one thread
// issued it, and it finishes after its issue, as on Blackwell.
#pragma once
#include "launch_control.cuh"
#include "multiply.cuh"

// A lone thread runs an MMA 32 times slower, so it first leaves the queue to the whole warps.
constexpr u32 LONE_POLLS = 64;
// So long that a kernel which does not wait reads the answer too early.
constexpr u32 CANCEL_NANOSECONDS = 50000;

INLINE void run_commit(const Operation& operation, Cta* cta) {
  for (u32 rank = 0; rank < cluster_size(); rank++)
    if ((operation.signal.multicast & ~operation.exited) >> rank & 1)
      asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(in_cta(cta->cluster[rank], operation.signal.barrier)) : "memory");
}

// Run the operations that are due, up to the first that signals a barrier. Returns whether any ran.
__device__ __noinline__ bool run_queue(Cta* cta, Team team) {
  const bool leads = team.rank() == 0;
  if (!team.first(leads && cta->head != cta->tail && !atomicCAS(&cta->running, 0, 1))) return false;
  bool ran = false;
  for (bool more = true; more; ran = true) {
    u32 head = team.first(cta->head);
    const Operation& next = cta->queue[head % QUEUE];
    bool ready = cta->tickets[head % QUEUE] == head + 1;
    fence();
    ready = ready && (!next.due || next.due <= now());
    if (ready && next.kind == Operation::COMMIT && group_size(cta) == 2) ready = int(peer_of(cta)->head - next.signal.peer_place) >= 0;
    if (!__all_sync(team.mask, ready)) break;
    more = next.kind < Operation::COMMIT;
    if (next.kind == Operation::MMA) run_mma(next, cta, team);
    else if (USES_COPY && next.kind == Operation::COPY) run_copy(next, cta, team);
    else if (USES_TMA && next.kind == Operation::LOAD) run_load(next, cta, team);
    fence();
    __syncwarp(team.mask);
    if (leads) {
      if (next.kind == Operation::COMMIT) run_commit(next, cta);
      if (next.kind == Operation::CANCEL) run_cancel(next, cta);
      cta->head = head + 1;
      beat();
    }
    __syncwarp(team.mask);
  }
  fence();
  if (leads) atomicExch(&cta->running, 0);
  __syncwarp(team.mask);
  return ran;
}

// Return once the queue has run up to `place`. Only earlier work of the peer can hold it up, so that always happens.
__device__ __noinline__ void drain(Cta* cta, u32 place, Team team, u32 lone_polls = LONE_POLLS) {
  for (u32 polls = 0, seen = cta->head; __any_sync(team.mask, int(place - cta->head) > 0);) {
    bool turn = __any_sync(team.mask, team.mask == FULL_WARP || polls >= lone_polls);
    if (turn && (run_queue(cta, team) || (group_size(cta) == 2 && run_queue(peer_of(cta), team)))) continue;
    polls = seen == cta->head ? polls + 1 : 0;
    seen = cta->head;
    __nanosleep(POLL_NANOSECONDS);
  }
  fence();
}

__device__ __noinline__ void enqueue(Cta* cta, Operation operation) {
  u32 place = atomicAdd(plain(cta->tail), 1), wait = delay(32, operation.line, place - cta->origin);
  if (operation.kind == Operation::CANCEL) wait += CANCEL_NANOSECONDS;
  operation.due = wait ? now() + wait : 0, operation.exited = 0;
  if (cluster_size() > 1) {
    // An exiting CTA sets its bit and then drains the queues, so it stays for all that have not seen the bit.
    __threadfence();
    operation.exited = cta->cluster[0]->exited_ctas;
  }
  if (operation.kind == Operation::MMA || operation.kind == Operation::COPY) {
    operation.fenced = cta->fenced, operation.issued = tick();
    if (group_size(cta) == 2 && operation.exited >> (cta->rank & ~1) & 3) report(PEER_EXITED, operation.line), operation.kind = Operation::SKIPPED;
  }
  if (int(place - cta->head) >= int(QUEUE)) drain(cta, place + 1 - QUEUE, alone());
  cta->queue[place % QUEUE] = operation;
  fence();
  cta->tickets[place % QUEUE] = place + 1;
  // A kernel with no commit cannot wait. Its MMAs run at once, so that its numbers can still be judged.
  if (!(cta->flags & KERNEL_COMMITS) && operation.kind < Operation::COMMIT) drain(cta, place + 1, alone(), 0);
}

// An mbarrier test has failed. `state` holds the wait's Patience.
EXPORT u64 dt_idle(Cta* cta, u64 state, u32 barrier, u32 parity, u32 line) {
  Team team = active();
  if (!state) beat();
  Patience patience{u32(state >> 32), u32(state)};
  u32 polls = patience.poll(), chance = team.first(mix(SPECIAL(u32, "r", clock), 0));
  // Another CTA's pulse must not keep a lone thread from its own queue, so its patience is a matter of chance.
  bool turn = team.mask == FULL_WARP || chance % LONE_POLLS == 0;
  Cta* other = cta->cluster[chance / LONE_POLLS % cluster_size()];
  if (!turn || !(run_queue(cta, team) || (other != cta && run_queue(other, team)))) __nanosleep(POLL_NANOSECONDS);
  // By the time that one warp gives up, all that are stuck have said where.
  if (polls == DEADLOCK_POLLS / 8) {
    volatile Wait& wait = cta->waits[warp_index()];
    wait.barrier = barrier, wait.parity = parity, wait.line = line;
  }
  if (polls == DEADLOCK_POLLS) give_up(cta, DEADLOCK, line, cta->rank, cta->cluster[0]->exited_ctas);
  team.merge();
  return u64(patience.pulse) << 32 | polls;
}

EXPORT void dt_tensor_load(Cta* cta, const TensorMap* map, u32 destination, u32 barrier, u32 multicast, u32 axes, u32 flags,
                           int c0, int c1, int c2, int c3, int c4, u32 line) {
  Team team = active();
  Operation operation{Operation::LOAD, line};
  operation.load = {map, destination, barrier, multicast, axes, flags, {c0, c1, c2, c3, c4}};
  if (!map->plain()) give_up(cta, TENSOR_MAP, line);
  if (destination % 128 || (flags & TMA_GATHER && map->box(1) != 1)) report(TMA_OPERANDS, line, destination % 128);
  operation.load.destination &= ~15;
  enqueue(cta, operation);
  team.merge();
}

EXPORT void dt_try_cancel(Cta* cta, u32 answer, u32 barrier, u32 multicast, u32 line) {
  Team team = active();
  Operation operation{Operation::CANCEL, line};
  operation.signal = {barrier, multicast ? (1u << cluster_size()) - 1 : 1u << cta->rank, answer};
  store_chunk(in_cta(cta, answer), {0, 0, 0, NO_ANSWER});
  enqueue(cta, operation);
  team.merge();
}
