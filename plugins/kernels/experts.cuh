// What makes a layer's kernels serve a mixture of experts, whose stored tensors are those of EXPERTS layers, stacked.
//
// A pair is a token with one of its experts, and `ids` has the expert of each. A few pairs are multiplied one by one.
// More are sorted by expert first, and each expert's rows then start a tile of the product.
#pragma once
#include "common.cuh"

#ifndef EXPERTS
#define EXPERTS 0
#endif
PARAMETER(EXPERTS);  // An ordinary layer leaves it out.

struct alignas(8) ExpertTile {
  int expert, pairs;  // Its other rows are padding.
};

#if EXPERTS
constexpr int SMALLEST_TILE = 8;  // The table of tiles has room for one at every so many sorted rows.

// An id may hold anything, and counts modulo the number of experts.
DEVICE int expert_of(const i64* ids, int pair) {
  const int rest = ids[pair] % EXPERTS;
  return rest < 0 ? rest + EXPERTS : rest;
}

struct Routes {
  const i64* ids;
  const int* sorted_row;  // of each pair, or null where the pairs aren't sorted
  int top_k;  // in the first layer, which reads tokens; 0 in the second, which reads the first's rows

  DEVICE int row(int pair) const { return sorted_row ? sorted_row[pair] : pair; }
  DEVICE int input_row(int pair) const { return top_k ? pair / top_k : row(pair); }
};
#endif
