// Rounding activations to 8 bits: codes = round(z * (CODE_LIMIT / peak)), where peak = max |z|.
#pragma once
#include "common.cuh"
#include "experts.cuh"

PARAMETER(ROWS);  // what tokens are rounded to: INT8, E4M3 or UNROUNDED

constexpr float CODE_LIMIT = ROWS == E4M3 ? 448 : 127, SMALLEST_PEAK = 1e-30f;
constexpr int CODE_BYTES = ROWS == UNROUNDED ? sizeof(T) : 1;

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE u32 four_codes(const float* z, float factor) {
#if ROWS == E4M3
  u16 half[2];
  UNROLL for (int j = 0; j < 2; j++)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(half[j]) : "f"(z[2 * j] * factor), "f"(z[2 * j + 1] * factor));
  return half[0] | (u32)half[1] << 16;
#else
  u32 bits[4];  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  UNROLL for (int j = 0; j < 4; j++) bits[j] = __float_as_uint(fmaf(z[j], factor, 12582912.0f));
  return permute(permute(bits[0], bits[1], 0x40), permute(bits[2], bits[3], 0x40), 0x5410);
#endif
}
