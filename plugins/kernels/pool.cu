// One row for each sequence, as ops/pool.py defines. A block takes COLUMNS columns of a sequence, and every warp reads
// the whole mask for itself. For a mean the block's threads share out the tokens, and add up in a fixed order.
#include "rows.cuh"

PARAMETER(KIND);
PARAMETER(COLUMNS);
PARAMETER(THREADS);

enum { MEAN, WEIGHTED_MEAN, MASKED_MEAN, TOKEN, FIRST, LAST, COUNTED };

struct Params {
  const T* x;
  const i64* mask;
  T* y;
  float* wide;
  i64 length, place;
  float least;
};

constexpr Needs NEEDS_OF_pool = {THREADS};
constexpr int ACROSS = COLUMNS / 8, BLOCKS = (WIDTH + COLUMNS - 1) / COLUMNS;
static_assert(32 % ACROSS == 0, "a warp takes whole tokens");

DEVICE i64 sum_of(const i64* mask, int length) {
  i64 sum = 0;
  for (int s = threadIdx.x % 32; s < length; s += 32) sum += mask[s];
  UNROLL for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  return sum;
}

DEVICE int place_of_largest(const i64* mask, int length) {
  i64 largest = mask[0];
  int place = 0;
  auto consider = [&](i64 value, int at) {
    if (value > largest || (value == largest && (KIND == LAST ? at > place : at < place))) largest = value, place = at;
  };
  for (int s = threadIdx.x % 32; s < length; s += 32) consider(mask[s], s);
  UNROLL for (int step = 16; step; step /= 2)
    consider(__shfl_xor_sync(~0u, largest, step), __shfl_xor_sync(~0u, place, step));
  return place;
}

// The block's first ACROSS threads get the result. A thread whose columns lie past the row's end has no x.
DEVICE Floats average(const Params& p, const T* x, const i64* mask) {
  __shared__ Floats by_warp[THREADS / 32][ACROSS];
  const int length = p.length;
  const float count = KIND == MEAN ? length : fmaxf(sum_of(mask, length), p.least);
  Floats sum = {};
#pragma unroll 4
  for (int s = threadIdx.x / ACROSS; s < length; s += THREADS / ACROSS) {
    const float weight = KIND == MEAN ? 1 : KIND == MASKED_MEAN ? mask[s] != 0 : mask[s];
    const Floats row = x && weight != 0 ? read_widened(x + (i64)s * WIDTH) : Floats{};
    UNROLL for (int j = 0; j < 8; j++) sum.v[j] += weight * row.v[j];
  }
  UNROLL for (int j = 0; j < 8; j++)
    UNROLL for (int step = 16; step >= ACROSS; step /= 2) sum.v[j] += __shfl_xor_sync(~0u, sum.v[j], step);
  if (threadIdx.x % 32 < ACROSS) by_warp[threadIdx.x / 32][threadIdx.x % 32] = sum;
  __syncthreads();
  if (threadIdx.x >= ACROSS) return sum;
  UNROLL for (int j = 0; j < 8; j++) {
    UNROLL for (int w = 1; w < THREADS / 32; w++) sum.v[j] += by_warp[w][threadIdx.x].v[j];
    sum.v[j] /= count;
  }
  return sum;
}

DEVICE Floats pick(const Params& p, const T* x, const i64* mask) {
  const i64 place = KIND == TOKEN     ? p.place
                    : KIND == COUNTED ? sum_of(mask, p.length) - 1
                                      : place_of_largest(mask, p.length);
  const i64 row = row_named(place, p.length);
  return x && row >= 0 ? read_widened(x + row * WIDTH) : Floats{};
}

extern "C" __global__ void __launch_bounds__(THREADS) pool(const __grid_constant__ Params p) {
  wait_for_inputs();
  let_next_launch_start();
  const i64 sequence = blockIdx.x / BLOCKS;
  const int column = blockIdx.x % BLOCKS * COLUMNS + threadIdx.x % ACROSS * 8;
  const T* x = column < WIDTH ? p.x + sequence * p.length * WIDTH + column : nullptr;
  const i64* mask = p.mask + sequence * p.length;
  const Floats result = KIND <= MASKED_MEAN ? average(p, x, mask) : pick(p, x, mask);
  if (column < WIDTH && threadIdx.x < ACROSS) write_results(p.y, p.wide, sequence * WIDTH + column, result);
}
