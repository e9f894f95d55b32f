// Finds outlier columns at run time: the `slots` largest peaks[k] = max over tokens of |x * gain| above a threshold.
#include "common.cuh"

PARAMETER(ALIGNED);  // whether every row of x starts at a multiple of 16 bytes

struct Params {
  const T *x, *stored_gain;
  u32* peaks;  // the bits of floats; zeros at first
  T* gain;     // stored_gain, with zeros in the columns found
  int* found;  // -1 in unused slots
  int m, k, slots;
  float threshold;
};

constexpr Needs NEEDS_OF_measure = {256}, NEEDS_OF_choose = {1024};

// A warp reads 256 columns of every (8 * gridDim.y)th token. Few columns pass the threshold, so atomics are rare.
extern "C" __global__ void __launch_bounds__(256) measure(const __grid_constant__ Params p) {
  const int column = 8 * (32 * blockIdx.x + threadIdx.x % 32);
  wait_for_inputs();
  let_next_launch_start();
  float2 peak[4] = {};
  _Pragma("unroll 4") for (i64 row = 8 * blockIdx.y + threadIdx.x / 32; row < p.m; row += 8 * gridDim.y) {
    Eight x = fetch_eight<ALIGNED>(p.x + row * p.k, column, p.k);
    UNROLL for (int j = 0; j < 4; j++) {
      float2 pair = unpack(x.pair[j]);
      peak[j] = make_float2(fmaxf(peak[j].x, fabsf(pair.x)), fmaxf(peak[j].y, fabsf(pair.y)));
    }
  }
  Eight gain = fetch_eight<ALIGNED>(p.stored_gain, column, p.k);
  UNROLL for (int j = 0; j < 8; j++) {
    float2 pair = unpack(gain.pair[j / 2]);
    float z = j % 2 ? peak[j / 2].y * pair.y : peak[j / 2].x * pair.x;
    if (z > p.threshold && column + j < p.k) atomicMax(p.peaks + column + j, __float_as_uint(z));
  }
}

// One block. Each round takes the largest peak left, the first of equal ones. A thread owns every 1024th column.
extern "C" __global__ void __launch_bounds__(1024) choose(const __grid_constant__ Params p) {
  __shared__ uint2 by_warp[2][32];
  wait_for_inputs();
  let_next_launch_start();
  auto own_best = [&] {
    uint2 best = {0, ~0u};
    for (int k = threadIdx.x; k < p.k; k += 1024)
      if (u32 peak = p.peaks[k]; peak > best.x) best = {peak, (u32)k};
    return best;
  };
  auto warp_best = [](uint2 mine) {
    u32 peak = __reduce_max_sync(~0u, mine.x);
    return uint2{peak, __reduce_min_sync(~0u, mine.x == peak ? mine.y : ~0u)};
  };
  for (int k = threadIdx.x; k < p.k; k += 1024) p.gain[k] = p.stored_gain[k];
  uint2 mine = own_best();
  int slot = 0;
  for (; slot < p.slots; slot++) {
    uint2 best = warp_best(mine);
    if (threadIdx.x % 32 == 0) by_warp[slot % 2][threadIdx.x / 32] = best;
    __syncthreads();
    best = warp_best(by_warp[slot % 2][threadIdx.x % 32]);
    if (!best.x) break;
    if (best.y == mine.y) {
      p.found[slot] = best.y, p.gain[best.y] = 0, p.peaks[best.y] = 0;
      mine = own_best();
    }
  }
  for (slot += threadIdx.x; slot < p.slots; slot += 1024) p.found[slot] = -1;
}
