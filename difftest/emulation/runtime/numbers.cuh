// The narrow number formats that Hopper cannot convert. Plain C++, so that a CPU can test them.
#pragma once
#include "descriptors.cuh"

INLINE float as_float(u32 word) {
  float value;
  memcpy(&value, &word, 4);
  return value;
}

INLINE u32 as_word(float value) {
  u32 word;
  memcpy(&word, &value, 4);
  return word;
}

INLINE float from_ue8m0(u32 code) { return as_float(code == 255 ? 0x7FFFFFFF : code ? code << 23 : 1 << 22); }

INLINE u32 to_ue8m0(float value, bool round_up, bool saturate) {
  u32 word = as_word(value) & 0x7FFFFFFF;
  if (word > 0x7F800000) return 255;
  u32 code = (word >> 23) + (round_up && word % (1 << 23) && word > 1 << 22);
  return saturate && code > 254 ? 254 : code;
}

// A format with no infinity or NaN: e2m1, e2m3 or e3m2.
struct SmallFloat {
  u32 exponent_bits, mantissa_bits;

  INLINE u32 sign() const { return 1 << (exponent_bits + mantissa_bits); }
  INLINE float rebias() const { return as_float((255 - (1 << (exponent_bits - 1))) << 23); }

  INLINE float decode(u32 code) const {
    return as_float((code & sign() ? 1u << 31 : 0) | (code & (sign() - 1)) << (23 - mantissa_bits)) * rebias();
  }

  // To nearest, ties to even, saturating. NaN gives the largest positive value.
  INLINE u32 encode(float value) const {
    u32 code = 0;
    for (float size = fabsf(value); code < sign() - 1; code++) {
      float middle = (decode(code) + decode(code + 1)) / 2;
      if (size < middle || (size == middle && code % 2 == 0)) break;
    }
    return code | (value == value && as_word(value) >> 31 ? sign() : 0);
  }
};

// s2f6 is a signed byte that counts 64ths. Its range is symmetric.
INLINE float from_s2f6(u32 code) { return static_cast<signed char>(code) / 64.f; }
INLINE u32 to_s2f6(float value) { return int(rintf(fmaxf(fminf(value * 64, 127), -127))) & 255; }
