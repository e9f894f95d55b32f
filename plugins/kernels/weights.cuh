// Turning stored weights into the layer's float type. Every level is exact in fp16, bf16 and tf32.
#pragma once
#include "common.cuh"

constexpr int PER_FETCH = GRID == INT4 ? 32 : 16;  // weights in 16 bytes

DEVICE int weight_row_bytes(int k) { return GRID == INT4 ? (k + 1) / 2 : k; }

// Outlier weights are stored as fp16 in an fp32 layer.
DEVICE Pair from_stored(u32 pair) {
#if DTYPE == FLOAT32
  return unpack_half(pair);
#else
  return pair;
#endif
}

// Bytes 2i and 2i + 1.
DEVICE Pair from_int8(u32 four, int i) {
#if DTYPE == BFLOAT16
  u32 spread = permute(four, 0, i ? 0x4342 : 0x4140);  // (128 + the low 7 bits) - (128 + the sign bit's 128)
  return fma_bfloat((spread & 0x007f007f) | 0x43004300, 0x3f803f80, (spread & 0x00800080) | 0xc300c300);
#else
  u32 raised = permute(four ^ 0x80808080, 0x64, i ? 0x4342 : 0x4140);  // 1024 + 128 + level
  return from_stored(fma_half(raised, 0x3c003c00, 0xe480e480));
#endif
}

#if GRID == E4M3
DEVICE Pair from_e4m3(u32 four, int i) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)(four >> 16 * i)));
  float2 values = unpack_half(halves);
  return DTYPE == BFLOAT16 ? pack(values.x, values.y) : from_stored(halves);
}
#endif

// Four of the eight 4-bit codes in a word as INT8 levels. `group` holds the step, then the base.
DEVICE u32 int4_levels(u32 eight, int i, u32 group) {
  u32 codes = permute(eight & 0x0f0f0f0f, eight >> 4 & 0x0f0f0f0f, i ? 0x7362 : 0x5140);
  return (codes * (group & 0xff) + permute(group ^ 0x8000, 0, 0x1111)) ^ 0x80808080;  // no byte carries
}

// A 4-bit code read as an fp16 subnormal is code / 2^24, so one multiply-add gives level / 2^13.
constexpr bool SUBNORMAL_CODES = GRID == INT4 && DTYPE != BFLOAT16;
constexpr float LEVEL_UNIT = SUBNORMAL_CODES ? 8192 : 1;

// Pair i of a fetch's levels, divided by LEVEL_UNIT.
DEVICE Pair level_pair(const uint4& stored, int i, u32 group) {
#if GRID == INT8
  return from_int8(word(stored, i / 2), i % 2);
#elif GRID == E4M3
  return from_e4m3(word(stored, i / 2), i % 2);
#else
  u32 eight = word(stored, i / 4);
  if (!SUBNORMAL_CODES) return from_int8(int4_levels(eight, i / 2 % 2, group), i % 2);
  u32 step = fma_half(fma_half(permute(group, 0x64, 0x4040), 0x3c003c00, 0xe400e400), 0x68006800, 0x80008000);
  u32 base = fma_half(permute(group ^ 0x8000, 0x64, 0x4141), 0x08000800, 0xb080b080);
  u32 codes = permute(eight & 0x0f0f0f0f, eight >> 4 & 0x0f0f0f0f, 0x8480 + 0x0101 * (i % 4));
  return from_stored(fma_half(codes, step, base));
#endif
}
