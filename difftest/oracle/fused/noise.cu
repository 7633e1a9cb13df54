// `normal` of inputs/noise.py, bit for bit.
#include "common.cuh"

KERNEL normal(i64 key, i64 count, i64 heads, i64 length, i64 width, float *out) {
  EACH(i, count) {
    auto quotient = [&](i64 a, i64 b) { return count >> 32 ? a / b : unsigned(a) / unsigned(b); };  // The first is slow.
    i64 line = quotient(i, width), matrix = quotient(line, length), batch = quotient(matrix, heads);
    u64 place = (batch << 40) + ((matrix - batch * heads) << 26) + (line - matrix * length);
    u64 bits = mix(mix(place * GAMMA + key) + (i - line * width + 1) * GAMMA);
    int sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    out[i] = (float)(sum - 2 * 65535) * (14529495 * 0x1p-39f);
  }
}
