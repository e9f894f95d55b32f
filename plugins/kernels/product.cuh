// What the two product kernels share:
//   y = gate * (scale * (row_scale * (codes @ levels.T) + kept @ outlier_weight.T) + bias) + residual
// Both walk K in blocks of 128 bytes, first the codes and then the outlier columns, with one set of accumulators.
#pragma once
#include "codes.cuh"
#include "vectors.cuh"

PARAMETER(BM);        // the tokens in a tile
PARAMETER(STAGES);    // the buffers in shared memory
PARAMETER(RESIDUAL);  // whether y gets a residual
PARAMETER(GATE);      // whether each sequence has factors for what the residual is added to
PARAMETER(COUNTED);   // whether a tensor says how many rows are tokens

constexpr int BLOCK_BYTES = 128;

struct Product {
  const float *row_scale, *scale, *bias;
  const T* residual;
  T* y;
  const int* count;  // The launch before this one has waited for it, so it can be read at once.
  Vectors gate;
  int m, n, k_bytes, kept_bytes, band;
#if EXPERTS
  const ExpertTile* tiles;  // It can be read at once too.
#endif
};

// Return whose the tile of tokens at `top` is. An ordinary layer is like one expert that has them all.
DEVICE ExpertTile expert_tile(const Product& p, int top) {
#if EXPERTS
  static_assert(COUNTED && BM % SMALLEST_TILE == 0, "the sort has counted the rows, and has made tiles of BM");
  return p.tiles[top / SMALLEST_TILE];
#else
  return {0, BM};
#endif
}

// Return the first row of the stored tensors that such a tile reads.
DEVICE int stored_base(const Product& p, int top) {
  return expert_tile(p, top).expert * p.n;
}

// Return whether that tile has only an expert's padding from this one of its rows on.
DEVICE bool is_padding(const Product& p, int top, int row) {
  return EXPERTS && row >= expert_tile(p, top).pairs;
}

// The offset of 16 bytes in a box with rows of BYTES, with the copy engine's swizzle.
template <int BYTES>
DEVICE u32 swizzled(u32 row, u32 unit) {
  return row * BYTES + (unit ^ (BYTES >= 128 ? row % 8 : row / 2 % 4)) * 16;
}

// Tiles go down a band of tile rows before they move right, so that those in flight share operands in L2.
DEVICE int2 tile_at(int tile, int down, int across, int band) {
  int first = tile / (band * across) * band, height = min(band, down - first), within = tile - first * across;
  return make_int2(first + within % height, within / height);
}

DEVICE float row_scale_of(const Product& p, int row) { return ROWS == UNROUNDED ? 1 : p.row_scale[min(row, p.m - 1)]; }

// An accumulator after the codes, as the float that the outlier columns are added to.
DEVICE u32 rescaled(u32 sum, float row_scale) {
  return __float_as_uint((ROWS == INT8 ? (float)(int)sum : __uint_as_float(sum)) * row_scale);
}

// Return two neighbouring results times their gates, plus their residuals.
DEVICE Pair with_residual(float a, float b, Pair gate, Pair residual) {
  const float2 factor = unpack(gate), added = RESIDUAL ? unpack(residual) : float2{};
  return GATE ? pack(fmaf(a, factor.x, added.x), fmaf(b, factor.y, added.y)) : pack(a + added.x, b + added.y);
}

// Two neighbours in a row; `column` is even.
DEVICE void store_pair(const Product& p, int row, int column, float a, float b) {
  if (row >= p.m || column >= p.n) return;
  const i64 at = (i64)row * p.n + column;
  const T* gate = GATE ? p.gate.of_token(row) + column : nullptr;
  if (p.n % 2 == 0) {
    *(Pair*)(p.y + at) =
        with_residual(a, b, GATE ? *(const Pair*)gate : Pair{}, RESIDUAL ? *(const Pair*)(p.residual + at) : Pair{});
    return;
  }
  auto store = [&](int j, float value) {
    p.y[at + j] = narrow((GATE ? value * widen(gate[j]) : value) + (RESIDUAL ? widen(p.residual[at + j]) : 0));
  };
  store(0, a);
  if (column + 1 < p.n) store(1, b);
}
