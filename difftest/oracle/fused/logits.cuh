// Where a block's rows and keys lie, and oracle/logits.py's masks and biases for one row.
#pragma once
#include "common.cuh"
#include "structures.h"  // from structures.py

constexpr int BINS = 1024;
constexpr double LOG2E = 1.4426950408889634;

// The 2-norms of a row of q, or the largest of a head's keys.
struct Norms { float whole, low; };

// Row `row` of KV head `head`, which counts through the batch.
struct Query {
  int batch, head_q, position;
  i64 index;  // among the rows of the problem's q

  __device__ Query(const Block &b, unsigned head, unsigned row) {
    unsigned heads_kv = b.heads_kv, length = b.seqlen_q, queries = b.entry_queries;
    batch = head / heads_kv, head_q = head % heads_kv * b.group + row / length, position = row % length;
    unsigned number = b.first_query + batch;
    index = ((number / queries * b.heads_kv * b.group + head_q) * length + position) * queries + number % queries;
  }
};

// The head and the row of this thread block, within the block of the problem.
__device__ inline unsigned own_head(const Block &b) { return blockIdx.x / (unsigned)b.rows; }
__device__ inline unsigned own_row(const Block &b) { return blockIdx.x % (unsigned)b.rows; }
__device__ inline Query own_query(const Block &b) { return {b, unsigned(b.first_head + own_head(b)), unsigned(b.first_row + own_row(b))}; }
// Where its row of each of the `Planes` starts.
__device__ inline i64 own_start(const Block &b) { return (own_row(b) * b.heads + own_head(b)) * b.width; }

// A key's index among the rows of the problem's k, or -1 for an unused slot.
__device__ inline i64 key_index(const Block &b, unsigned head, i64 key) {
  if (!b.gathered_keys) return head * b.seqlen_k + key;
  unsigned batch = head / (unsigned)b.heads_kv, entry = unsigned(b.first_query + batch) / (unsigned)b.entry_queries;
  key = b.gathered_keys[batch * b.seqlen_k + key];
  return key < 0 ? -1 : (entry * b.heads_kv + head % (unsigned)b.heads_kv) * b.entry_keys + key;
}

// Keys in one bin have weights with the same mantissa. Their sums are of integers, whose atomics are quick.
// Those are rounded down, so a mass can only be too small.
struct Bins {
  unsigned *sums;
  float offset, scale;

  // Weights count from the logit `origin`, and add up to at most `most`.
  __device__ Bins(unsigned *sums, double origin, float most) : sums(sums), scale(0x1p31f / most) {
    double turns = origin * LOG2E;
    offset = (turns - floor(turns)) * BINS - 0.5;
  }
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  __device__ int of(float log2_weight) const { return __float_as_uint(log2_weight * BINS + offset + 0x1.8p23f) & (BINS - 1); }
  __device__ void add(float log2_weight, float weight) const {
    if (unsigned units = weight * scale) atomicAdd(sums + of(log2_weight), units);
  }
  // Every thread calls it, between two synchronisations, after the last `add`.
  __device__ void finish() const { IN_BLOCK(j, BINS) sums[j] = __float_as_uint(sums[j] / scale); }
  __device__ float mass(float log2_weight, float weight) const { return fmaxf(__uint_as_float(sums[of(log2_weight)]), weight); }
};

__device__ inline void store_quad(u16 *row, int quad, Four<float> values) { ((Four<u16> *)row)[quad] = to_bf16(values); }

// j counts from the block's first key.
struct Modifiers {
  const Block &b;
  const u16 *listed;
  int first, stop;  // of the causal mask and the window
  int limit;  // of the keys that top-k may add
  i64 mask_start;
  float slope;
  int diagonal;  // ALiBi's

  // Every thread of the block must call it. `scratch` gets a flag for each key.
  __device__ Modifiers(const Block &b, const Query &query, u16 *scratch) : b(b), listed(scratch) {
    i64 queries = b.sequences ? b.sequences[2 * query.batch] : b.seqlen_q;
    i64 keys = b.sequences ? b.sequences[2 * query.batch + 1] : b.seqlen_k;
    i64 bottom_right = query.position + keys - queries, middle = b.top_left ? query.position : bottom_right;
    auto column = [&](i64 key) { return (int)min(max(key - b.first_key, 0ll), b.width); };
    int end = query.position < queries ? column(keys) : 0;
    first = column(middle - b.left), stop = max(min(column(middle + b.right + 1), end), first);
    limit = b.causal ? min(column(middle + 1), end) : end;
    mask_start = query.batch * b.mask_batch + query.head_q * b.mask_head + query.position * b.mask_row + b.first_key * b.mask_key;
    slope = b.slopes ? b.slopes[query.batch * b.heads_kv * b.group + query.head_q] : 0, diagonal = bottom_right - b.first_key;
    if (!b.listed) return;
    if (!b.windowed) stop = first;
    IN_BLOCK(j, b.width) scratch[j] = 0;
    __syncthreads();
    IN_BLOCK(slot, b.slots) {
      i64 j = b.listed[(query.batch * b.seqlen_q + query.position) * b.slots + slot] - b.first_key;
      if (j >= 0 && j < limit) scratch[j] = 1;
    }
    __syncthreads();
  }

  __device__ bool has_bias() const { return b.slopes || (b.mask && b.mask_dtype != BOOL); }

  // The biases of the keys that are `seen`, and their sizes.
  template <class Real> __device__ Four<Real> biases(int quad, Four<bool> seen, Four<Real> &sizes) const {
    Four<Real> sum = {};
    if (b.mask && b.mask_dtype != BOOL) {
      i64 at = mask_start + 4 * quad * b.mask_key;
      if (b.mask_dtype == FP64) { FOUR(i) if (seen[i]) sum[i] = ((const double *)b.mask)[at + i * b.mask_key]; }
      else if (b.mask_dtype == FP32) { FOUR(i) if (seen[i]) sum[i] = ((const float *)b.mask)[at + i * b.mask_key]; }
      else { FOUR(i) if (seen[i]) sum[i] = widened(((const u16 *)b.mask)[at + i * b.mask_key], b.mask_dtype == FP16); }
    }
    FOUR(i) sizes[i] = fabs(sum[i]);
    if (b.slopes) FOUR(i) {
      Real alibi = Real(slope) * abs(4 * quad + i - diagonal);
      sum[i] -= alibi, sizes[i] += fabs(alibi);
    }
    return sum;
  }

  __device__ Four<bool> seen(int quad) const {
    Four<bool> flags;
    FOUR(i) flags[i] = unsigned(4 * quad + i - first) < unsigned(stop - first);
    if (b.listed) FOUR(i) flags[i] |= listed[4 * quad + i];
    if (b.mask && b.mask_dtype == BOOL) {
      const unsigned char *mask = (const unsigned char *)b.mask + mask_start + 4 * quad * b.mask_key;
      FOUR(i) flags[i] = flags[i] && mask[i * b.mask_key];
    }
    return flags;
  }

  // Turns four products q.k into logits in the block's `unit`, with -inf for a hidden key. `factor` is the
  // block's, and `largest` follows their size under a softcap.
  template <class Real> __device__ void apply(int quad, Four<Real> &s, Real factor, float &largest) const {
    Four<bool> flags = seen(quad);
    FOUR(i) s[i] *= factor;
    if (b.softcap || has_bias()) {
      Four<Real> sizes, bias = biases(quad, flags, sizes);
      if (b.softcap) FOUR(i) {
        s[i] = tanh(s[i] / Real(b.softcap)) * Real(b.softcap);
        if (flags[i] && bias[i] != -Real(INFINITE)) largest = fmaxf(largest, fabs(s[i]));
      }
      FOUR(i) s[i] += bias[i];
    }
    FOUR(i) s[i] = flags[i] ? s[i] : -Real(INFINITE);
  }
};
