// A few queries over many keys would leave most SMs idle. So blockIdx.y splits the keys, and `combine` joins the parts.
#pragma once
#include "attention.cuh"

constexpr int PEAK_AT = (HEAD + 1) / 2 * 2, PART = PEAK_AT + 2;  // A part is a row's outputs, its peak and its total.

// Writes a warp's rows to y, or where the keys are split, as this block's part of them.
template <typename Tile, typename Softmax>
DEVICE void store_rows(const Problem& p, const Tile& tile, const Softmax& softmax, const Outputs& outputs) {
  UNROLL for (int h = 0; h < 2; h++) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h, column = threadIdx.x % 4 * 2;
    const float total = softmax.row_total(h), inverse = inverse_or_zero(total);
    if (!tile.has(row)) continue;
    const i64 place = tile.place(p, row);
    u32* part = (u32*)p.partial + (place * p.splits + blockIdx.y) * PART;
    if (p.splits > 1 && column == 0) *(float2*)(part + PEAK_AT) = {softmax.peak[h], total};
    UNROLL for (int j = 0; j < HEAD; j += 8) {
      const u32* two = outputs + j / 2 + 2 * h;
      T* to = p.y + place * HEAD + j + column;
      if (j + column >= HEAD) break;
      if (p.splits > 1) {
        *(uint2*)(part + j + column) = {two[0], two[1]};
      } else if (HEAD % 2 == 0) {
        *(Pair*)to = scaled_pair(two, inverse);
      } else {
        to[0] = narrow(__uint_as_float(two[0]) * inverse);
        if (j + column + 1 < HEAD) to[1] = narrow(__uint_as_float(two[1]) * inverse);
      }
    }
  }
}

// Some of a row's parts, joined.
struct Joined {
  float peak = -3.4028235e38f, total = 0, sum = 0;

  DEVICE void add(float their_peak, float their_total, float their_sum) {
    const float top = fmaxf(peak, their_peak);
    const float own = two_to((peak - top) * LOG2_E), theirs = two_to((their_peak - top) * LOG2_E);
    peak = top, total = own * total + theirs * their_total, sum = own * sum + theirs * their_sum;
  }
};

// A block for each row. It has TEAMS threads for each column, which share out the parts.
extern "C" __global__ void __launch_bounds__(HEAD* TEAMS) combine(const __grid_constant__ Problem p) {
  __shared__ float3 by_team[TEAMS][HEAD];
  const int team = threadIdx.x / HEAD, column = threadIdx.x % HEAD;
  wait_for_inputs();
  let_next_launch_start();
  const float* parts = p.partial + (i64)blockIdx.x * p.splits * PART;
  Joined row;
  for (int first = team; first < p.splits; first += 8 * TEAMS) {
    float3 loaded[8];
    UNROLL for (int i = 0; i < 8; i++) {
      const float* part = parts + min(first + i * TEAMS, p.splits - 1) * PART;
      loaded[i] = {part[PEAK_AT], part[PEAK_AT + 1], part[column]};
    }
    UNROLL for (int i = 0; i < 8; i++) if (first + i * TEAMS < p.splits) row.add(loaded[i].x, loaded[i].y, loaded[i].z);
  }
  by_team[team][column] = {row.peak, row.total, row.sum};
  __syncthreads();
  if (team) return;
  UNROLL for (int t = 1; t < TEAMS; t++) row.add(by_team[t][column].x, by_team[t][column].y, by_team[t][column].z);
  p.y[(i64)blockIdx.x * HEAD + column] = narrow(row.sum * inverse_or_zero(row.total));
}
