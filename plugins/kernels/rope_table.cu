// y = cos(position * frequencies) * gain, or the same with sin, as ops/rope_table.py defines. A thread makes one value,
// since the exact cosine of a large angle is slow.
#include "common.cuh"

PARAMETER(WIDTH);
PARAMETER(IS_COS);
PARAMETER(THREADS);

struct Params {
  const i64* positions;
  const float *frequencies, *gain;
  T* y;  // It or `wide` may be null.
  float* wide;
  i64 tokens;
};

constexpr Needs NEEDS_OF_wave = {THREADS};

extern "C" __global__ void __launch_bounds__(THREADS) wave(const __grid_constant__ Params p) {
  wait_for_inputs();
  let_next_launch_start();
  const i64 at = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (at >= p.tokens * WIDTH) return;
  const float angle = p.positions[at / WIDTH] * p.frequencies[at % WIDTH];
  const float result = (IS_COS ? cosf(angle) : sinf(angle)) * p.gain[at % WIDTH];
  if (p.y) p.y[at] = narrow(result);
  if (p.wide) p.wide[at] = result;
}
