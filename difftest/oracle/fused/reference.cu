// The steps of oracle/reference.py that lie between its matrix products. Names follow docs/oracle.md.
#include "common.cuh"
#include "structures.h"  // Block, Weighed, Row and the flags, from structures.py

constexpr int BINS = 1024;
constexpr double LOG2E = 1.4426950408889634;

extern __shared__ __align__(32) double row_cache[];

// Neighbours in a row, which are loaded and stored as one.
template <class T> struct alignas(4 * sizeof(T)) Four {
  T values[4];
  __device__ T &operator[](int i) { return values[i]; }
};
#define FOUR(i) _Pragma("unroll") for (int i = 0; i < 4; i++)

// x is (heads, rows, width). The copies have `padded` rows: one in float64, and one in bf16 that holds |x|
// and, if `moments` is 2, x^2 beside it.
__device__ void widen_one(const u16 *x, i64 dtype, i64 heads, i64 rows, i64 padded, i64 width, int moments,
                          double *wide, u16 *narrow) {
  EACH(i, heads * padded * width) {
    i64 line = i / width, column = i - line * width, head = line / padded, row = line - head * padded;
    float value = row < rows ? widened(x[(head * rows + row) * width + column], dtype) : 0.0f;
    wide[i] = value;
    narrow[line * moments * width + column] = to_bf16(fabsf(value));
    if (moments == 2) narrow[(2 * line + 1) * width + column] = to_bf16(value * value);
  }
}

KERNEL widen(Block b, i64 heads, i64 padded, const u16 *q, const u16 *k, const u16 *v, double *wide_q, u16 *narrow_q,
             double *wide_k, u16 *narrow_k, double *wide_v, u16 *narrow_v) {
  i64 rows = b.group * b.seqlen_q;
  widen_one(q, b.dtype, heads, rows, rows, b.head_dim, 1, wide_q, narrow_q);
  widen_one(k, b.dtype, heads, b.seqlen_k, padded, b.head_dim, 1, wide_k, narrow_k);
  widen_one(v, b.dtype, heads, b.seqlen_k, padded, b.head_dim_v, 2, wide_v, narrow_v);
}

// A block turns its row of q.k into e = exp(s - row maximum). `sizes` holds |q|.|k|, and becomes e times the
// sum of e in its bin. `weights` gets e, and `tiny`, if it is given, t.
__device__ void weigh_row(const Block &b, const i64 *sequences, const double *sinks, Four<double> *logits,
                          Four<u16> *sizes, Four<u16> *weights, Four<u16> *tiny, Weighed &result) {
  __shared__ float bins[BINS];
  // If the row fits in shared memory, it is read from global memory once. A thread touches only its own part.
  Four<double> *cache = (Four<double> *)row_cache;
  auto kept = [&](int quad) { return (Four<u16> *)(cache + quad); };
  i64 head = b.first_head + blockIdx.x / b.rows, row = b.first_row + blockIdx.x % b.rows;
  i64 batch = head / b.heads_kv, position = row % b.seqlen_q;
  i64 queries = sequences ? sequences[2 * batch] : b.seqlen_q, keys = sequences ? sequences[2 * batch + 1] : b.seqlen_k;
  i64 diagonal = b.top_left ? position : position + keys - queries;
  i64 low = max(diagonal - b.left, 0ll), high = position < queries ? min(diagonal + b.right + 1, keys) : 0;
  int first = min(max(low - b.first_key, 0ll), b.width), stop = max(min(high - b.first_key, b.width), (i64)first);
  int cut = b.cut - b.first_key, width = b.width;
  auto logit = [&](double product) {
    double s = product * b.scale;
    return b.softcap ? tanh(s / b.softcap) * b.softcap : s;
  };
  auto seen = [&](int j) { return (unsigned)(j - first) < (unsigned)(stop - first); };

  double most = -INFINITE, least = INFINITE;
  unsigned size = 0;  // Numbers of one sign are ordered as their bits are.
  IN_BLOCK(j, BINS) bins[j] = 0;
#pragma unroll 2
  IN_BLOCK(quad, width / 4) {
    Four<double> products = logits[quad];
    if (b.cached) cache[quad] = products;
    Four<u16> magnitudes = sizes[quad];
    FOUR(i) if (seen(4 * quad + i)) {
      most = products[i] > most ? products[i] : most, least = products[i] < least ? products[i] : least;
      size = max(size, (unsigned)magnitudes[i]);
    }
  }
  double peak = -INFINITE, largest = 0;
  if (stop > first) {
    double one_end = logit(reduced<Most>(most)), other_end = logit(-reduced<Most>(-least));
    peak = fmax(one_end, other_end), largest = fmax(fabs(one_end), fabs(other_end));
  }
  double magnitude = reduced<Most>(from_bf16(size)) * fabs(b.scale);
  double error = (b.head_dim / 16.0 + 4) * 0x1p-23 * magnitude;
  if (b.softcap) error += b.tanh * largest + 0x1p-22 * b.softcap;

  double sum = 0, before_cut = 0;
  IN_BLOCK(quad, width / 4) {
    Four<double> e = b.cached ? cache[quad] : logits[quad];
    Four<u16> rounded, places;
    float narrow[4];
    FOUR(i) {
      double s = logit(e[i]);
      // Adding 1.5 * 2^52 leaves the nearest integer in the low bits, with no slow conversion.
      places[i] = __double_as_longlong(s * (LOG2E * BINS) - 0.5 + 0x1.8p52) & (BINS - 1);
      e[i] = exp(seen(4 * quad + i) ? s - peak : 0.0) * seen(4 * quad + i);
      sum += e[i], before_cut += 4 * quad + i < cut ? e[i] : 0;
      narrow[i] = e[i], rounded[i] = to_bf16(narrow[i]);
    }
    logits[quad] = e, weights[quad] = rounded;
    if (b.cached) kept(quad)[0] = rounded, kept(quad)[1] = places;
    else sizes[quad] = places;
    FOUR(i) if (narrow[i] > 0) atomicAdd(bins + places[i], narrow[i]);
  }
  sum = reduced<Sum>(sum), before_cut = reduced<Sum>(before_cut);

  double of_keys = peak + log(sum), lse = of_keys, sink = 0, p_sink = 0;
  if (sinks) {
    sink = sinks[head % b.heads_kv * b.group + row / b.seqlen_q];
    double top = fmax(of_keys, sink);
    lse = top == -INFINITE ? top : top + log(exp(of_keys - top) + exp(sink - top));
    p_sink = sink == -INFINITE ? 0 : exp(sink - lse);
  }
  double factor = stop > first ? exp(peak - (b.normalized ? lse : of_keys)) : 0;

  float ties = 0, lost = 0, to_p = factor, underflow = b.underflow;
#pragma unroll 2
  IN_BLOCK(quad, width / 4) {
    Four<u16> rounded = b.cached ? kept(quad)[0] : weights[quad], flushed;
    Four<u16> tied = b.cached ? kept(quad)[1] : sizes[quad];
    FOUR(i) {
      float e = from_bf16(rounded[i]), w = e * bins[tied[i]], t = 2 * fminf(e * to_p, underflow);
      ties += w, lost += t, tied[i] = to_bf16(w), flushed[i] = to_bf16(t);
    }
    sizes[quad] = tied;
    if (tiny) tiny[quad] = flushed;
  }
  float all_ties = reduced<Sum>(ties), all_lost = reduced<Sum>(lost);
  if (threadIdx.x) return;
  result.visible = stop - first, result.magnitude = magnitude, result.error = error;
  result.lse = lse, result.factor = factor, result.sum = sum, result.before_cut = before_cut;
  result.ties = all_ties, result.lost = all_lost;
  result.p_sink = p_sink, result.sink_error = p_sink ? 0x1p-21 * p_sink * fabs(sink) : 0;
}

KERNEL weigh(Block b, const i64 *sequences, const double *sinks, Four<double> *logits, Four<u16> *sizes,
             Four<u16> *weights, Four<u16> *tiny, Weighed *results) {
  i64 at = blockIdx.x * b.width / 4;
  weigh_row(b, sequences, sinks, logits + at, sizes + at, weights + at, tiny ? tiny + at : tiny, results[blockIdx.x]);
}

// A block's row of the result. `early` and `late` are e @ v before the last tile and within it. `moments` is
// e @ |v| beside e @ v^2, `tied` is the same with the ties and v^2, and `tiny` is t @ |v|.
// `tally` starts as zeros: the flags of all rows, the number of distinct ones, and a hash set of those.
__device__ void bound_row(const Block &b, const Weighed w, const double *early, const double *late, const float *moments,
                          const float *tied, const float *tiny, double *out, float *bounds, float *deviation,
                          u16 *truncated, Row *rows, unsigned *tally) {
  i64 row = (b.first_head + blockIdx.x / b.rows) * b.group * b.seqlen_q + b.first_row + blockIdx.x % b.rows;
  i64 to = row * b.head_dim_v;
  double f = w.factor, u = b.rounding + b.exp, R = sqrt(w.ties * f * f + w.p_sink * w.p_sink);
  double c = u * fmin(4 * R, 1.0) + w.sink_error, e_a = (w.visible / 16 + 8) * 0x1p-23;
  double drift = expm1(fmin((b.normalized ? 1 : 2) * w.error, 20.0)), kept = w.before_cut * f + w.p_sink;
  double total = 0;
  unsigned flags = (w.visible == 0) * EMPTY | (b.normalized && w.visible && R < 0.25) * AVERAGED;
  IN_BLOCK(j, b.head_dim_v) {
    double part = early[j] * f, o = part + late[j] * f;
    double L1 = moments[j] * f, squares = moments[b.head_dim_v + j] * f;
    double L2 = sqrt((double)tied[j]) * f, rounding = u * fmin(L1, 4 * L2);
    double F = (e_a + 0x1p-21 * w.magnitude) * L1 + (tiny ? tiny[j] : 0) + 0x1p-126, most, usual;
    if (b.normalized) {
      F += drift * fmin(sqrt(fmax(squares - o * o, 0.0)), L1 + fabs(o)) + w.lost * fabs(o);
      most = rounding + c * fabs(o) + F, usual = u * (L2 + R * fabs(o)) / sqrt(3.0) + F;
      part = kept > 0 ? part / kept : 0;
    } else {
      most = usual = w.sum * (rounding + drift * L1 + F);
      o *= w.sum, part *= w.sum;
    }
    out[to + j] = o, bounds[to + j] = most, deviation[to + j] = usual, truncated[to + j] = narrowed(part, b.dtype);
    // A wrong output's excess is at least its error less two roundings of it.
    auto clearly_fails = [&](double x) { return (fabs(x - o) - 4 * b.rounding * fabs(x) - b.underflow) * CLEAR > most; };
    total += o;
    flags |= (o != 0) * NONZERO | (part != 0) * HAS_CUT | (fabs(part - o) > 1e-12 * fabs(o)) * CUT_DIFFERS;
    flags |= clearly_fails(0) * ZEROS_FAIL | clearly_fails(1.1 * o) * GAIN_FAILS | clearly_fails(part) * CUT_FAILS;
    flags |= !(most + squares + L2 + w.magnitude + fabs(o) < 1e38) * OVERFLOWED;
  }
  total = reduced<Sum>(total), flags = reduced<Any>(flags);
  if (threadIdx.x) return;
  rows[row].lse = w.lse, rows[row].flags = flags;
  rows[row].lse_bound = c + b.exp + w.error + e_a + w.lost + (w.lse == -INFINITE ? 0 : 0x1p-22 * fabs(w.lse));
  if (flags & ~tally[0]) atomicOr(tally, flags);
  if (!(flags & AVERAGED)) return;
  unsigned signature = ~__float_as_uint(w.lse + total), *set = tally + 2;
  // The set has twice as many slots as there are rows, so a free one is always found.
  for (u64 slot = mix(signature) % b.slots;; slot = (slot + 1) % b.slots) {
    unsigned found = atomicCAS(set + slot, 0u, signature);
    if (!found) atomicAdd(tally + 1, 1u);
    if (!found || found == signature) return;
  }
}

KERNEL bound(Block b, const Weighed *weighed, const double *early, const double *late, const float *moments,
             const float *tied, const float *tiny, double *out, float *bounds, float *deviation, u16 *truncated,
             Row *rows, unsigned *tally) {
  i64 at = blockIdx.x * b.head_dim_v;
  bound_row(b, weighed[blockIdx.x], early + at, late + at, moments + 2 * at, tied + at, tiny ? tiny + at : tiny, out,
            bounds, deviation, truncated, rows, tally);
}

// All the steps for one row, with the products as plain loops. For a small problem, that is quicker than to
// launch six matrix products. Each row has `stride` bytes of scratch: 14 for a key, and 32 for a column.
KERNEL direct(Block b, const i64 *sequences, const double *sinks, const u16 *q, const u16 *k, const u16 *v,
              char *scratch, i64 stride, double *out, float *bounds, float *deviation, u16 *truncated, Row *rows,
              unsigned *tally) {
  __shared__ Weighed weighed;
  int keys = b.seqlen_k, dim = b.head_dim, columns = b.head_dim_v;
  double *logits = (double *)(scratch + blockIdx.x * stride);
  u16 *sizes = (u16 *)(logits + b.width), *weights = sizes + b.width, *tiny = weights + b.width;
  double *early = (double *)(tiny + b.width), *late = early + columns;
  float *moments = (float *)(late + columns), *tied = moments + 2 * columns, *lost = tied + columns;
  q += blockIdx.x * b.head_dim, k += blockIdx.x / b.rows * keys * dim, v += blockIdx.x / b.rows * keys * columns;

  IN_BLOCK(j, b.width) {
    double product = 0;
    float size = 0;
#pragma unroll 8
    for (int c = 0; c < (j < keys ? dim : 0); c++) {
      float x = widened(q[c], b.dtype), y = widened(k[j * dim + c], b.dtype);
      product += (double)x * y, size += fabsf(x * y);
    }
    logits[j] = product, sizes[j] = to_bf16(size);
  }
  __syncthreads();
  weigh_row(b, sequences, sinks, (Four<double> *)logits, (Four<u16> *)sizes, (Four<u16> *)weights, (Four<u16> *)tiny,
            weighed);
  __syncthreads();
  IN_BLOCK(c, columns) {
    double before = 0, after = 0;
    float l1 = 0, squares = 0, ties = 0, flushed = 0;
#pragma unroll 8
    for (int j = 0; j < keys; j++) {
      float x = widened(v[j * columns + c], b.dtype), e = from_bf16(weights[j]);
      double term = logits[j] * x;
      before += j < b.cut ? term : 0, after += j < b.cut ? 0 : term;
      l1 += e * fabsf(x), squares += e * (x * x);
      ties += from_bf16(sizes[j]) * (x * x), flushed += from_bf16(tiny[j]) * fabsf(x);
    }
    early[c] = before, late[c] = after, moments[c] = l1, moments[columns + c] = squares, tied[c] = ties;
    lost[c] = flushed;
  }
  bound_row(b, weighed, early, late, moments, tied, lost, out, bounds, deviation, truncated, rows, tally);
}
