// A few queries over many keys would leave most SMs idle. So blockIdx.y splits the keys, and `combine` joins the parts.
#pragma once
#include "attention.cuh"

constexpr int PEAK_AT = (HEAD + 1) / 2 * 2, PART = PEAK_AT + 2;  // A part is a row's outputs, its peak and its total.

// Some parts of a row, joined, for COUNT of its columns.
template <int COUNT>
struct JoinedOf {
  float peak = -3.4028235e38f, total = 0, sum[COUNT] = {};

  DEVICE void add(float their_peak, float their_total, const float (&their_sum)[COUNT]) {
    const float top = fmaxf(peak, their_peak);
    const float own = two_to((peak - top) * LOG2_E), theirs = two_to((their_peak - top) * LOG2_E);
    peak = top, total = own * total + theirs * their_total;
    UNROLL for (int i = 0; i < COUNT; i++) sum[i] = own * sum[i] + theirs * their_sum[i];
  }
};

// Writes a warp's rows to y, or where the keys are split, as this block's part of them.
template <typename Tile, typename Softmax>
DEVICE void store_rows(const Problem& p, const Tile& tile, const Softmax& softmax, const Outputs& outputs) {
  UNROLL for (int h = 0; h < 2; h++) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h;
    const float total = softmax.row_total(h), inverse = inverse_or_zero(total);
    if (!tile.has(row)) continue;
    const i64 place = tile.place(p, row);
    u32* part = (u32*)p.partial + (place * p.splits + blockIdx.y) * PART;
    if (p.splits > 1 && threadIdx.x % 4 == 0) *(float2*)(part + PEAK_AT) = {softmax.peak[h], total};
    UNROLL for (int j = 0; j < HEAD; j += 8) {
      const u32* two = outputs + j / 2 + 2 * h;
      const int column = column_of_pair<INT8_CACHE>(j);
      T* to = p.y + place * HEAD + column;
      if (column >= HEAD) break;
      if (p.splits > 1) {
        *(uint2*)(part + column) = {two[0], two[1]};
      } else if (HEAD % 2 == 0) {
        *(Pair*)to = scaled_pair(two, inverse);
      } else {
        to[0] = narrow(__uint_as_float(two[0]) * inverse);
        if (column + 1 < HEAD) to[1] = narrow(__uint_as_float(two[1]) * inverse);
      }
    }
  }
}
