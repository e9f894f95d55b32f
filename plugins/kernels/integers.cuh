// Turning INT8 into the node's float type, in which every such integer is exact.
#pragma once
#include "common.cuh"

// A stored pair of 16-bit floats, which are fp16 in an fp32 node.
DEVICE Pair from_stored(u32 pair) {
#if DTYPE == FLOAT32
  return unpack_half(pair);
#else
  return pair;
#endif
}

// Two of a word's four bytes, by their numbers.
DEVICE Pair from_int8(u32 four, int first, int second) {
  const u32 selectors = 0x4040 | second << 8 | first;
#if DTYPE == BFLOAT16
  u32 spread = permute(four, 0, selectors);  // (128 + the low 7 bits) - (128 + the sign bit's 128)
  return fma_bfloat((spread & 0x007f007f) | 0x43004300, 0x3f803f80, (spread & 0x00800080) | 0xc300c300);
#else
  u32 raised = permute(four ^ 0x80808080, 0x64, selectors);  // 1024 + 128 + level
  return from_stored(fma_half(raised, 0x3c003c00, 0xe480e480));
#endif
}

// Bytes 2i and 2i + 1.
DEVICE Pair from_int8(u32 four, int i) {
  return from_int8(four, 2 * i, 2 * i + 1);
}
