// The three ops of ops/steps.py, each an entry. The grid's first axis counts the sequences.
#include "common.cuh"

PARAMETER(THREADS);

struct Params {
  const void* x;
  const int* last_positions;
  void* y;
  int length, width, limit;
};

constexpr Needs NEEDS_OF_count = {THREADS}, NEEDS_OF_pick = {THREADS}, NEEDS_OF_number = {THREADS};

extern "C" __global__ void __launch_bounds__(THREADS) count(const __grid_constant__ Params p) {
  __shared__ int by_warp[THREADS / 32];
  wait_for_inputs();
  let_next_launch_start();
  const i64* mask = (const i64*)p.x + (i64)blockIdx.x * p.length;
  int sum = 0;
#pragma unroll 16  // Under CUDA graphs the mask has room for the longest text, so many loads must be in flight.
  for (int s = threadIdx.x; s < p.length; s += THREADS) sum += mask[s];
  by_warp[threadIdx.x / 32] = __reduce_add_sync(~0u, sum);
  __syncthreads();
  if (threadIdx.x >= 32) return;
  sum = __reduce_add_sync(~0u, threadIdx.x < THREADS / 32 ? by_warp[threadIdx.x] : 0);
  if (threadIdx.x == 0) ((int*)p.y)[blockIdx.x] = sum - 1;
}

extern "C" __global__ void __launch_bounds__(THREADS) pick(const __grid_constant__ Params p) {
  wait_for_inputs();
  let_next_launch_start();
  const i64 row = (i64)blockIdx.x * p.length + max(min(p.last_positions[blockIdx.x], p.length - 1), 0);
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column < p.width) ((T*)p.y)[(i64)blockIdx.x * p.width + column] = ((const T*)p.x)[row * p.width + column];
}

extern "C" __global__ void __launch_bounds__(THREADS) number(const __grid_constant__ Params p) {
  wait_for_inputs();
  let_next_launch_start();
  bool is_long = false;
  for (int b = threadIdx.x; b < gridDim.x; b += THREADS) is_long |= p.last_positions[b] >= p.limit;
  const i64 first = max(p.last_positions[blockIdx.x] + 1ll - p.length, 0ll) + (__syncthreads_or(is_long) ? p.limit : 0);
  for (int s = threadIdx.x; s < p.length; s += THREADS) ((i64*)p.y)[(i64)blockIdx.x * p.length + s] = first + s;
}
