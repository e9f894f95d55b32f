// Turning stored weights into the layer's float type. Every level is exact in fp16, bf16 and tf32.
//
// Each weight format has a file of its own, which defines:
//   LEVEL_UNIT                      a power of two, by which levels may be divided where that is cheaper
//   level_pair(stored, i, group)    pair i of the levels in 16 stored bytes, divided by LEVEL_UNIT
//   four_levels(word, i, group)     half of a word's levels as 8-bit operands, if 4-bit weights meet rounded tokens
// `group` is the 16 bits that the format stores for these weights' group, or 0. A format may also set OWN_FRAGMENTS, to
// convert in an order of its own; fragments.cuh says how.
#pragma once
#include "codes.cuh"

PARAMETER(WEIGHT_FORMAT);  // the name of the format's file
PARAMETER(WEIGHT_BITS);
PARAMETER(GROUPED);  // whether the format stores something for each group of columns

static_assert(WEIGHT_BITS == 4 || WEIGHT_BITS == 8, "weights are nibbles or bytes");
constexpr int PER_FETCH = 128 / WEIGHT_BITS;  // weights in 16 bytes

DEVICE int weight_row_bytes(int k) { return WEIGHT_BITS == 4 ? (k + 1) / 2 : k; }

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

#include WEIGHT_FORMAT

#ifndef OWN_FRAGMENTS
#define OWN_FRAGMENTS 0
#endif
