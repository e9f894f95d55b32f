// Rounding activations to 8 bits: codes = round(z * (CODE_LIMIT / peak)), where peak = max |z|.
#pragma once
#include "barriers.cuh"

constexpr float CODE_LIMIT = ROWS == E4M3 ? 448 : 127, SMALLEST_PEAK = 1e-30f;

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE u32 four_codes(const float* z, float factor) {
  float v[4];
  UNROLL for (int j = 0; j < 4; j++) v[j] = __fmul_rn(z[j], factor);
#if ROWS == E4M3
  u16 half[2];
  UNROLL for (int j = 0; j < 2; j++)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(half[j]) : "f"(v[2 * j]), "f"(v[2 * j + 1]));
  return half[0] | (u32)half[1] << 16;
#else
  u32 bits[4];  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  UNROLL for (int j = 0; j < 4; j++) bits[j] = __float_as_uint(v[j] + 12582912.0f);
  return permute(permute(bits[0], bits[1], 0x40), permute(bits[2], bits[3], 0x40), 0x5410);
#endif
}

// Over a team of SIZE threads: a warp, or the first warps of a block. `by_warp` is shared memory with a value for each
// warp. Calls that follow each other take different ones, which saves a barrier.
template <int SIZE, typename Merge>
DEVICE float over_team(float value, float* by_warp, Merge merge) {
  UNROLL for (int step = 16; step; step /= 2) value = merge(value, __shfl_xor_sync(~0u, value, step));
  if (SIZE == 32) return value;
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  meet(1, SIZE);
  value = by_warp[0];
  UNROLL for (int w = 1; w < SIZE / 32; w++) value = merge(value, by_warp[w]);
  return value;
}
