// y[t] = sum over j of shares[t, j] * results[row of pair (t, j)], in fp32 and always in that order.
// A thread has 8 columns of one token.
#include "experts.cuh"

PARAMETER(WIDTH);
PARAMETER(TOP_K);
PARAMETER(THREADS);

struct Params {
  const T *results, *shares;
  const int* sorted_row;
  T* y;
};

constexpr Needs NEEDS_OF_sum = {THREADS};
constexpr bool WHOLE = WIDTH % 8 == 0;

extern "C" __global__ void __launch_bounds__(THREADS) sum(const __grid_constant__ Params p) {
  const int token = blockIdx.x, column = 8 * (blockIdx.y * THREADS + threadIdx.x);
  const Routes routes = {nullptr, p.sorted_row};
  wait_for_inputs();
  let_next_launch_start();
  if (column >= WIDTH) return;
  float total[8] = {};
  _Pragma("unroll 8") for (int j = 0, pair = token * TOP_K; j < TOP_K; j++, pair++) {
    const Eight eight = fetch_eight<WHOLE, true>(p.results + (i64)routes.row(pair) * WIDTH, column, WIDTH);
    const float share = widen(p.shares[pair]);
    UNROLL for (int i = 0; i < 8; i++) total[i] = fmaf(share, value_of(eight, i), total[i]);
  }
  T* y = p.y + (i64)token * WIDTH + column;
  if (WHOLE) *(Eight*)y = packed(total);
  UNROLL for (int i = 0; i < 8; i++) if (!WHOLE && column + i < WIDTH) y[i] = narrow(total[i]);
}
