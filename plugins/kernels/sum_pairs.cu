// The sum of pair_sums.cuh as a launch of its own. A thread has 8 columns of one token.
#include "pair_sums.cuh"

PARAMETER(WIDTH);
PARAMETER(THREADS);

struct Params {
  PairSums sums;
};

constexpr Needs NEEDS_OF_sum = {THREADS};

extern "C" __global__ void __launch_bounds__(THREADS) sum(const __grid_constant__ Params p) {
  const int column = 8 * (blockIdx.y * THREADS + threadIdx.x);
  if (column < WIDTH) p.sums.sum_eight<WIDTH % 8 == 0, true>(blockIdx.x, column, WIDTH);
}
