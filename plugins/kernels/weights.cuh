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
#include "integers.cuh"

PARAMETER(WEIGHT_FORMAT);  // the name of the format's file
PARAMETER(WEIGHT_BITS);
PARAMETER(GROUPED);  // whether the format stores something for each group of columns

static_assert(WEIGHT_BITS == 4 || WEIGHT_BITS == 8, "weights are nibbles or bytes");
constexpr int PER_FETCH = 128 / WEIGHT_BITS;  // weights in 16 bytes

DEVICE int weight_row_bytes(int k) { return WEIGHT_BITS == 4 ? (k + 1) / 2 : k; }

#include WEIGHT_FORMAT

#ifndef OWN_FRAGMENTS
#define OWN_FRAGMENTS 0
#endif
