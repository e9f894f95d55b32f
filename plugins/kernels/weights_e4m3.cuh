// The weight format whose levels are stored as they are, in FP8. weights.cuh says what a format defines.
#pragma once

constexpr float LEVEL_UNIT = 1;

DEVICE Pair level_pair(const uint4& stored, int i, u32 group) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)(word(stored, i / 2) >> 16 * (i % 2))));
  float2 values = unpack_half(halves);
  return DTYPE == BFLOAT16 ? pack(values.x, values.y) : from_stored(halves);
}
