// Gives each pair of experts.cuh its row, by a counting sort in one block. Each expert's rows are padded to whole tiles
// of TILE. The padding's operands hold anything, and nothing reads its results.
//
// Atomics decide the order within an expert. That changes no result, since a product treats each row on its own.
#include "experts.cuh"

PARAMETER(TILE);

struct Params {
  const i64* ids;
  int *sorted_row, *sorted_pair;  // The latter is the inverse, and may be null.
  ExpertTile* tiles;
  int* count;  // of the rows, padding included
  int pairs;
};

constexpr int THREADS = 1024;
constexpr Needs NEEDS_OF_sort = {THREADS};
static_assert(TILE % SMALLEST_TILE == 0, "a tile has one expert");

// The first warp turns counts into first rows, 32 experts at a time.
DEVICE void find_starts(const int* counts, int* starts) {
  int before = 0;
  for (int first = 0; first < EXPERTS; first += 32) {
    const int expert = first + threadIdx.x, rows = expert < EXPERTS ? ceil_div(counts[expert], TILE) * TILE : 0;
    int end = rows;
  UNROLL for (int step = 1; step < 32; step *= 2) {
      const int lower = __shfl_up_sync(~0u, end, step);
      if (threadIdx.x >= step) end += lower;
    }
    if (expert < EXPERTS) starts[expert] = before + end - rows;
    before += __shfl_sync(~0u, end, 31);
  }
  if (threadIdx.x == 0) starts[EXPERTS] = before;
}

extern "C" __global__ void __launch_bounds__(THREADS) sort(const __grid_constant__ Params p) {
  __shared__ int counts[EXPERTS], placed[EXPERTS], starts[EXPERTS + 1];
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) counts[expert] = placed[expert] = 0;
  __syncthreads();
  wait_for_inputs();
  let_next_launch_start();
  _Pragma("unroll 4") for (int pair = threadIdx.x; pair < p.pairs; pair += THREADS)
    atomicAdd(counts + expert_of(p.ids, pair), 1);
  __syncthreads();
  if (threadIdx.x < 32) find_starts(counts, starts);
  __syncthreads();
  if (threadIdx.x == 0) *p.count = starts[EXPERTS];
  _Pragma("unroll 4") for (int pair = threadIdx.x; pair < p.pairs; pair += THREADS) {
    const int expert = expert_of(p.ids, pair), before = atomicAdd(placed + expert, 1), row = starts[expert] + before;
    p.sorted_row[pair] = row;
    if (p.sorted_pair) p.sorted_pair[row] = pair;
    if (row % TILE == 0) p.tiles[row / SMALLEST_TILE] = {expert, min(counts[expert] - before, TILE)};
  }
}
