// Numbers the tokens that aren't padding, as ops/lookup.py defines. A block takes a sequence, THREADS ids at a time.
#include "common.cuh"

PARAMETER(THREADS);

struct Params {
  const i64* ids;
  i64* y;
  i64 length, padding, first;
};

constexpr Needs NEEDS_OF_number = {THREADS};

extern "C" __global__ void __launch_bounds__(THREADS) number(const __grid_constant__ Params p) {
  __shared__ int by_warp[THREADS / 32];
  wait_for_inputs();
  let_next_launch_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  i64 earlier = 0;
  for (i64 start = 0; start < p.length; start += THREADS) {
    const i64 at = blockIdx.x * p.length + start + threadIdx.x;
    const bool exists = start + threadIdx.x < p.length, is_real = exists && p.ids[at] != p.padding;
    const u32 real = __ballot_sync(~0u, is_real);
    if (lane == 0) by_warp[warp] = __popc(real);
    __syncthreads();
    i64 so_far = earlier + __popc(real << (31 - lane));
  UNROLL for (int w = 0; w < THREADS / 32; w++) so_far += w < warp ? by_warp[w] : 0;
    if (exists) p.y[at] = p.first + (is_real ? so_far : 0);
    earlier += __syncthreads_count(is_real);
  }
}
