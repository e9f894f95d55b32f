// Packs or unpacks tokens: row i of y is row indices[i] of x, as ops/packing.py defines. A thread moves 16 bytes at a
// time, or one value where the rows are not made of such units.
#include "common.cuh"

PARAMETER(UNPACKS);
PARAMETER(THREADS);

struct Params {
  const T* x;
  const int* indices;
  T* y;
  int rows_in, rows_out, width;
};

constexpr Needs NEEDS_OF_move = {THREADS};

template <typename Unit>
DEVICE void move_in(const Params& p) {
  const u32 units = p.width * sizeof(T) / sizeof(Unit), all = p.rows_out * units;
  for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < all; i += gridDim.x * THREADS) {
    u32 row = p.indices[i / units];
    if (!UNPACKS && p.rows_in) row %= p.rows_in;
    ((Unit*)p.y)[i] = row < p.rows_in ? ((const Unit*)p.x)[row * units + i % units] : Unit{};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) move(const __grid_constant__ Params p) {
  wait_for_inputs();
  let_next_launch_start();
  if (((u64)p.x | (u64)p.y | p.width * sizeof(T)) % 16 == 0)
    move_in<uint4>(p);
  else
    move_in<T>(p);
}
