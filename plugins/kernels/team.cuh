// Sums and peaks over a team: one of the COUNT groups of SIZE threads that a block starts with.
#pragma once
#include "barriers.cuh"

// `by_warp` is the team's own shared memory, with a value for each warp. Calls that follow each other take different
// ones, which saves a barrier.
template <int SIZE, int COUNT = 1>
struct TeamOf {
  static_assert(SIZE % 32 == 0 && SIZE * COUNT <= 1024, "teams are whole warps of one block");
  static_assert(SIZE == 32 || COUNT < 16, "a block has too few barriers");

  DEVICE static int number() { return COUNT > 1 ? threadIdx.x / SIZE : 0; }

  DEVICE static void synchronize() {
    if (SIZE == 32)
      __syncwarp();
    else
      meet(1 + number(), SIZE);
  }

  DEVICE static void share(float of_warp, float* by_warp) {
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x % SIZE / 32] = of_warp;
    synchronize();
  }

  DEVICE static float sum(float value, float* by_warp) {
    UNROLL for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    if (SIZE == 32) return value;
    share(value, by_warp);
    value = by_warp[0];
    UNROLL for (int w = 1; w < SIZE / 32; w++) value += by_warp[w];
    return value;
  }

  // Magnitudes are in the order of their bits, with NaN above all, so one instruction finds a warp's largest.
  DEVICE static float peak(float magnitude, float* by_warp) {
    auto over_warp = [](float value) { return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(value))); };
    if (SIZE == 32) return over_warp(magnitude);
    share(over_warp(magnitude), by_warp);
    return over_warp(by_warp[min(threadIdx.x % 32, SIZE / 32 - 1)]);
  }
};
