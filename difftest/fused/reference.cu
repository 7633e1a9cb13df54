// The steps of oracle/reference.py that lie between its matrix products. Names follow docs/oracle.md.
#include "common.cuh"
#include "structures.h"  // Block, Weighed, Row and the flags, from structures.py

constexpr int BINS = 1024;
constexpr double LOG2E = 1.4426950408889634;

// x is (heads, rows, width). The copies have `padded` rows: one in float64, and one in bf16 that holds |x|
// and, if `moments` is 2, x^2 beside it.
KERNEL widen(const u16 *x, i64 dtype, i64 heads, i64 rows, i64 padded, i64 width, i64 moments, double *wide,
             u16 *narrow) {
  EACH(i, heads * padded * width) {
    i64 line = i / width, column = i - line * width, head = line / padded, row = line - head * padded;
    float value = row < rows ? widened(x[(head * rows + row) * width + column], dtype) : 0.0f;
    wide[i] = value;
    narrow[line * moments * width + column] = to_bf16(fabsf(value));
    if (moments == 2) narrow[(2 * line + 1) * width + column] = to_bf16(value * value);
  }
}

// One block for each row of q.k, which it turns into e = exp(s - row maximum). `sizes` holds |q|.|k|, and
// becomes e times the sum of e in its bin. `weights` gets e, and `tiny`, if it is given, t.
KERNEL weigh(Block b, const i64 *sequences, const double *sinks, double *logits, u16 *sizes, u16 *weights, u16 *tiny,
             Weighed *results) {
  __shared__ float bins[BINS];
  i64 head = b.first_head + blockIdx.x / b.rows, row = b.first_row + blockIdx.x % b.rows;
  i64 batch = head / b.heads_kv, position = row % b.seqlen_q;
  i64 queries = sequences ? sequences[2 * batch] : b.seqlen_q, keys = sequences ? sequences[2 * batch + 1] : b.seqlen_k;
  i64 diagonal = b.top_left ? position : position + keys - queries;
  i64 low = max(diagonal - b.left, 0ll), high = position < queries ? min(diagonal + b.right + 1, keys) : 0;
  int first = min(max(low - b.first_key, 0ll), b.width), stop = max(min(high - b.first_key, b.width), (i64)first);
  int cut = b.cut - b.first_key, width = b.width;
  i64 start = blockIdx.x * b.width;
  logits += start, sizes += start, weights += start;
  auto logit = [&](int j) {
    double s = logits[j] * b.scale;
    return b.softcap ? tanh(s / b.softcap) * b.softcap : s;
  };

  double peak = -INFINITE, least = INFINITE;
  float size = 0;
  IN_BLOCK(j, BINS) bins[j] = 0;
#pragma unroll 4
  IN_BLOCK(j, stop) if (j >= first) {
    double s = logit(j);
    peak = fmax(peak, s), least = fmin(least, s), size = fmaxf(size, from_bf16(sizes[j]));
  }
  peak = reduced<Most>(peak);
  double magnitude = reduced<Most>((double)size) * fabs(b.scale);
  double error = (b.head_dim / 16.0 + 4) * 0x1p-23 * magnitude;
  if (b.softcap) error += b.tanh * fmax(fmax(reduced<Most>(-least), peak), 0.0) + 0x1p-22 * b.softcap;

  double sum = 0, before_cut = 0;
#pragma unroll 2
  IN_BLOCK(j, width) {
    double e = 0;
    int bin = 0;
    if (j >= first && j < stop) {
      double s = logit(j);
      e = exp(s - peak), bin = (i64)floor(s * (LOG2E * BINS)) & (BINS - 1);
      sum += e, before_cut += j < cut ? e : 0;
      if ((float)e > 0) atomicAdd(bins + bin, (float)e);
    }
    logits[j] = e, weights[j] = to_bf16(e), sizes[j] = bin;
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
#pragma unroll 4
  IN_BLOCK(j, width) {
    float e = from_bf16(weights[j]), w = e * bins[sizes[j]], t = 2 * fminf(e * to_p, underflow);
    ties += w, lost += t, sizes[j] = to_bf16(w);
    if (tiny) tiny[start + j] = to_bf16(t);
  }
  double all_ties = reduced<Sum>((double)ties), all_lost = reduced<Sum>((double)lost);
  if (threadIdx.x) return;
  Weighed &result = results[blockIdx.x];
  result.visible = stop - first, result.magnitude = magnitude, result.error = error;
  result.lse = lse, result.factor = factor, result.sum = sum, result.before_cut = before_cut;
  result.ties = all_ties, result.lost = all_lost;
  result.p_sink = p_sink, result.sink_error = p_sink ? 0x1p-21 * p_sink * fabs(sink) : 0;
}

// One block for each row. `early` and `late` are e @ v before the last tile and within it. `moments` is
// e @ |v| beside e @ v^2, `tied` is the same with the ties and v^2, and `tiny` is t @ |v|.
KERNEL bound(Block b, const Weighed *weighed, const double *early, const double *late, const float *moments,
             const float *tied, const float *tiny, double *out, float *limit, float *deviation, u16 *truncated,
             Row *rows) {
  const Weighed w = weighed[blockIdx.x];
  i64 row = (b.first_head + blockIdx.x / b.rows) * b.group * b.seqlen_q + b.first_row + blockIdx.x % b.rows;
  i64 from = blockIdx.x * b.head_dim_v, to = row * b.head_dim_v;
  double f = w.factor, u = b.rounding + b.exp, R = sqrt(w.ties * f * f + w.p_sink * w.p_sink);
  double c = u * fmin(4 * R, 1.0) + w.sink_error, e_a = (w.visible / 16 + 8) * 0x1p-23;
  double drift = expm1(fmin((b.normalized ? 1 : 2) * w.error, 20.0)), kept = w.before_cut * f + w.p_sink;
  double total = 0, nonzero = 0, has_decoy = 0, decoy_differs = 0, overflowed = 0;
  IN_BLOCK(j, b.head_dim_v) {
    double part = early[from + j] * f, o = part + late[from + j] * f;
    double L1 = moments[2 * from + j] * f, squares = moments[2 * from + b.head_dim_v + j] * f;
    double L2 = sqrt((double)tied[from + j]) * f, rounding = u * fmin(L1, 4 * L2);
    double F = (e_a + 0x1p-21 * w.magnitude) * L1 + (tiny ? tiny[from + j] : 0) + 0x1p-126, most, usual;
    if (b.normalized) {
      F += drift * fmin(sqrt(fmax(squares - o * o, 0.0)), L1 + fabs(o)) + w.lost * fabs(o);
      most = rounding + c * fabs(o) + F, usual = u * (L2 + R * fabs(o)) / sqrt(3.0) + F;
      part = kept > 0 ? part / kept : 0;
    } else {
      most = usual = w.sum * (rounding + drift * L1 + F);
      o *= w.sum, part *= w.sum;
    }
    out[to + j] = o, limit[to + j] = most, deviation[to + j] = usual, truncated[to + j] = narrowed(part, b.dtype);
    total += o, nonzero += o != 0, has_decoy += part != 0, decoy_differs += fabs(part - o) > 1e-12 * fabs(o);
    overflowed += !(most + squares + L2 + w.magnitude < 1e38);
  }
  total = reduced<Sum>(total);
  i64 flags = (w.visible == 0) * EMPTY | (b.normalized && w.visible && R < 0.25) * AVERAGED;
  flags |= (reduced<Sum>(nonzero) > 0) * NONZERO;
  flags |= (reduced<Sum>(has_decoy) > 0) * HAS_DECOY;
  flags |= (reduced<Sum>(decoy_differs) > 0) * DECOY_DIFFERS;
  flags |= (reduced<Sum>(overflowed) > 0) * OVERFLOWED;
  if (threadIdx.x) return;
  rows[row].lse = w.lse, rows[row].flags = flags;
  rows[row].lse_limit = c + b.exp + w.error + e_a + w.lost + (w.lse == -INFINITE ? 0 : 0x1p-22 * fabs(w.lse));
  rows[row].signature = flags & AVERAGED ? (float)(w.lse + total) : INFINITE;
}
