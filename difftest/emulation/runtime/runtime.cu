// The device side of the lowering. The rules call the functions marked EXPORT, here and in the headers.
// This file has a CTA's start and end, its registers, and the conversions.
#include "issue.cuh"

// NaN in every float format, FP8 included.
constexpr u32 SHARED_POISON = 0xFFFFFFFF;
constexpr u32 SM_SHARED_BYTES = 228 << 10;

// The index of a free record, plus 1; or 0 if this CTA has been cancelled.
INLINE u32 open_record(u32 flags) {
  DeviceState* state = device_state();
  if (flags & KERNEL_STEALS && !claim_self()) return 0;
  u32 index = cta_index() % state->records;
  for (Patience patience; atomicCAS(&state->taken[index], 0, 1); index = (index + 1) % state->records)
    if (patience.poll() == DEADLOCK_POLLS) give_up(nullptr, TOO_MANY_CTAS, 0);
  __threadfence();
  Cta* cta = &state->ctas[index];
  // Places go on from the last CTA's, so that its tickets are stale.
  cta->head = cta->origin = cta->tail;
  cta->allocated = cta->starts = cta->freed = cta->allocations = cta->base = cta->relinquished = 0;
  cta->running = cta->exited_threads = cta->exited_ctas = cta->ended_ctas = cta->spare_registers = 0;
  cta->stores_taken = cta->stores_pending = 0, cta->fenced = tick();
  cta->flags = flags, cta->rank = SPECIAL(u32, "r", cluster_ctarank), cta->cluster[cta->rank] = cta;
  asm("mapa.shared::cluster.u32 %0, 0, %1;" : "=r"(cta->window) : "r"(cta->rank));
  return index + 1;
}

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

INLINE void find_cluster(Cta* cta) {
  u32 x = SPECIAL(u32, "r", clusterid.x), y = SPECIAL(u32, "r", clusterid.y), z = SPECIAL(u32, "r", clusterid.z);
  u64 key = (SPECIAL(u64, "l", gridid) + 1) << 32 | (x + gridDim.x * (y + gridDim.y * z));
  cta->cluster_key = key;
  sync_cluster();
  for (u32 index = thread_index(); index < device_state()->records; index += thread_count())
    if (Cta* other = &device_state()->ctas[index]; other->cluster_key == key) cta->cluster[other->rank] = other;
  sync_cluster();
}

EXPORT Cta* dt_begin(u32 flags, u32 line) {
  u32 shared_bytes = SPECIAL(u32, "r", total_smem_size);
  if (cluster_size() > 1 || grid_size() > STEALABLE) flags &= ~KERNEL_STEALS;
  if (2 * (shared_bytes + RESERVED_SHARED) > SM_SHARED_BYTES) flags &= ~KERNEL_SHARES_SM;
  if (flags & KERNEL_PAIRS && cluster_size() % 2) give_up(nullptr, NO_PAIR, line, cluster_size());
  u32 mine = thread_index() == 0 ? open_record(flags) : 0, found = 0;
  // A bit at a time, because the kernel may need every byte of shared memory.
  for (u32 bit = 1; bit <= MOST_RECORDS; bit *= 2) found |= __syncthreads_or(mine & bit) ? bit : 0;
  if (!found) return nullptr;
  Cta* cta = &device_state()->ctas[found - 1];
  for (u32 index = thread_index(); index < 32; index += thread_count()) {
    volatile Warp& warp = cta->warps[index];
    warp.uncommitted[0] = warp.uncommitted[1] = warp.unwaited[0] = warp.unwaited[1] = 0;
    warp.unsynced_line = warp.barrier_line = warp.registers = cta->waits[index].line = 0;
  }
  for (u32 offset = 16 * thread_index(); offset + 16 <= shared_bytes; offset += 16 * thread_count())
    store_chunk(in_cta(cta, RESERVED_SHARED + offset), {SHARED_POISON, SHARED_POISON, SHARED_POISON, SHARED_POISON});
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  if (cluster_size() > 1) find_cluster(cta);
  return cta;
}

// The records of a cluster are freed together, since its CTAs look into each other's.
INLINE void close_record(Cta* cta) {
  Cta* first = cta->cluster[0];
  if (cluster_size() > 1) {
    atomicOr(plain(first->exited_ctas), 1 << cta->rank);
    __threadfence();
    for (u32 rank = 0; rank < cluster_size(); rank++) drain(cta->cluster[rank], cta->cluster[rank]->tail, alone());
  }
  __threadfence();
  if (atomicAdd(plain(first->ended_ctas), 1) != cluster_size() - 1) return;
  for (u32 rank = cluster_size(); rank--;) {
    Cta* member = first->cluster[rank];
    member->cluster_key = 0;
    __threadfence();
    atomicExch(&device_state()->taken[member - device_state()->ctas], 0);
  }
}

EXPORT void dt_end(Cta* cta, u32 line) {
  __threadfence();
  if (atomicAdd(&cta->exited_threads, 1) != thread_count() - 1) return;
  if (cta->allocated) report(LEAK, line, 0, 0, 0, cta->allocated);
  check_stores_at_exit(cta);
  if (cta->flags & KERNEL_STEALS) retire();
  beat();
  close_record(cta);
}

// setmaxnreg moves no registers here. An increase waits for the CTA's pool as it would on Blackwell, but not for ever.
EXPORT void dt_registers(Cta* cta, u32 wanted, u32 at_launch, u32 line) {
  __syncwarp();
  if (lane_index() == 0) {
    volatile Warp& warp = cta->warps[warp_index()];
    int more = wanted - (warp.registers ? warp.registers : at_launch);
    warp.registers = wanted;
    for (Patience patience;; __nanosleep(POLL_NANOSECONDS)) {
      int spare = cta->spare_registers;
      bool stuck = spare < more && more > 0;
      if (stuck && !device_state()->reported[REGISTERS][0] && patience.poll() < DEADLOCK_POLLS / 4) continue;
      if (stuck && !device_state()->reported[REGISTERS][0]) report(REGISTERS, line, wanted, at_launch);
      if (atomicCAS(plain(cta->spare_registers), spare, spare - more) == spare) break;
    }
    beat();
  }
  whole_warp().merge();
}

// One value of a cvt. `format` is a FORMAT_ constant, and `scale` is ue8m0.
EXPORT u64 dt_narrow(u32 format, u32 word, u32 scale, u32 round_up, u32 saturate) {
  Team team = active();
  float value = as_float(word);
  u32 code = format == FORMAT_UE8M0  ? to_ue8m0(value, round_up, saturate)
             : format == FORMAT_S2F6 ? to_s2f6(value / from_ue8m0(scale))
                                     : SmallFloat{format / 16, format % 16}.encode(value);
  team.merge();
  return code;
}

EXPORT u64 dt_widen(u32 format, u32 code, u32 scale) {
  float value = format == FORMAT_UE8M0 ? from_ue8m0(code) : format == FORMAT_S2F6 ? from_s2f6(code) : SmallFloat{format / 16, format % 16}.decode(code);
  return as_word(value * from_ue8m0(scale));
}
