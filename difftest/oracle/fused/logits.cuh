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

// A key's index among the rows of the problem's k.
__device__ inline i64 key_index(const Block &b, unsigned head, i64 key) {
  if (!b.gathered_keys) return head * b.seqlen_k + key;
  unsigned batch = head / (unsigned)b.heads_kv, entry = unsigned(b.first_query + batch) / (unsigned)b.entry_queries;
  return (entry * b.heads_kv + head % (unsigned)b.heads_kv) * b.entry_keys + max(b.gathered_keys[batch * b.seqlen_k + key], 0ll);
}

// Keys in one bin have weights with the same mantissa. Adding 1.5 * 2^52 leaves the nearest integer in the low bits.
__device__ inline int bin_of(double s) { return __double_as_longlong(s * (LOG2E * BINS) - 0.5 + 0x1.8p52) & (BINS - 1); }

// j counts from the block's first key.
struct Modifiers {
  const Block &b;
  const u16 *listed;
  int first, stop;  // of the causal mask and the window
  int limit;  // of the keys that top-k may add
  i64 mask_start;
  double slope, diagonal;  // ALiBi's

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
  __device__ double additive(int j) const { return b.mask && b.mask_dtype != BOOL ? element(b.mask, b.mask_dtype, mask_start + j * b.mask_key) : 0; }
  __device__ double alibi(int j) const { return b.slopes ? -slope * fabs(j - diagonal) : 0; }

  // Turns four products q.k into logits, with -inf for a hidden key. `largest` follows their size under a softcap.
  template <class Real> __device__ void apply(int quad, Four<double> &s, float &largest) const {
    Four<bool> seen;
    FOUR(i) seen[i] = unsigned(4 * quad + i - first) < unsigned(stop - first), s[i] *= b.scale;
    if (b.listed) FOUR(i) seen[i] |= listed[4 * quad + i];
    if (b.mask && b.mask_dtype == BOOL) {
      const unsigned char *flags = (const unsigned char *)b.mask + mask_start + 4 * quad * b.mask_key;
      FOUR(i) seen[i] = seen[i] && flags[i * b.mask_key];
    }
    Four<double> bias = {};
    if (has_bias()) FOUR(i) if (seen[i]) bias[i] = additive(4 * quad + i) + alibi(4 * quad + i), seen[i] = bias[i] != -INFINITE;
    if (b.softcap) FOUR(i) {
      s[i] = tanh(Real(s[i] / b.softcap)) * b.softcap;
      if (seen[i]) largest = fmaxf(largest, fabs(s[i]));
    }
    if (has_bias()) FOUR(i) s[i] += bias[i];
    FOUR(i) s[i] = seen[i] ? s[i] : -INFINITE;
  }
};
