// Keys as INT8: codes = round((k - mean) * (127 / peak)), with one peak for every KEY_BLOCK keys of a head, and the
// mean of that head's first such block. A block of threads rounds RUN of them, and a thread holds 8 columns.
#include "attention.cuh"
#include "team.cuh"

PARAMETER(RUN);

constexpr int THREADS = 256, PER_ROW = CODE_PITCH / 8, AT_ONCE = THREADS / PER_ROW, PASSES = KEY_BLOCK / AT_ONCE;
constexpr Needs NEEDS_OF_quantize_keys = {THREADS};
static_assert(THREADS % PER_ROW == 0 && KEY_BLOCK % AT_ONCE == 0, "the threads must cover a block of keys evenly");

extern "C" __global__ void __launch_bounds__(THREADS) quantize_keys(const __grid_constant__ Problem p) {
  __shared__ float sums[AT_ONCE][CODE_PITCH], means[CODE_PITCH];
  const int blocks = ceil_div(p.keys, KEY_BLOCK), runs = ceil_div(blocks, RUN), head = blockIdx.x / runs;
  const int row = threadIdx.x / PER_ROW, column = threadIdx.x % PER_ROW * 8, first = blockIdx.x % runs * RUN;
  const T* k = p.k + head / KV_HEADS * p.kv_batch + head % KV_HEADS * p.kv_head;
  Eight next[PASSES];
  auto load = [&](int block) {
  UNROLL for (int i = 0; i < PASSES; i++) {
      const int key = block * KEY_BLOCK + i * AT_ONCE + row;
      next[i] = fetch_eight<ALIGNED>(k + (i64)key * p.pitch, column, key < p.keys ? HEAD : 0);
    }
  };
  wait_for_inputs();
  let_next_launch_start();
  load(0);
  UNROLL for (int j = 0; j < 8; j++) {
    float sum = 0;
    UNROLL for (int i = 0; i < PASSES; i++) sum += value_of(next[i], j);
    sums[row][column + j] = sum;
  }
  load(first);
  __syncthreads();
  if (threadIdx.x < CODE_PITCH) {
    float sum = 0;
    UNROLL for (int r = 0; r < AT_ONCE; r++) sum += sums[r][threadIdx.x];
    means[threadIdx.x] = sum / min(p.keys, KEY_BLOCK);
  }
  const int end = min(first + RUN, blocks);
  _Pragma("unroll 1") for (int block = first; block < end; block++) {
    __syncthreads();
    float z[PASSES][8], peak = SMALLEST_PEAK;
    auto key_of = [&](int i) { return block * KEY_BLOCK + i * AT_ONCE + row; };
    UNROLL for (int i = 0; i < PASSES; i++)
      UNROLL for (int j = 0; j < 8; j++) {
        z[i][j] = value_of(next[i], j) - means[column + j];
        if (key_of(i) < p.keys) peak = max_or_nan(peak, fabsf(z[i][j]));
      }
    if (block + 1 < end) load(block + 1);
    __shared__ float by_warp[THREADS / 32];
    peak = TeamOf<THREADS>::peak(peak, by_warp);
    if (threadIdx.x == 0) p.block_scale[(i64)head * blocks + block] = peak / CODE_LIMIT;
    const float factor = CODE_LIMIT / peak;
    UNROLL for (int i = 0; i < PASSES; i++)
      if (key_of(i) < p.keys)
        *(uint2*)(p.codes + ((i64)head * p.keys + key_of(i)) * CODE_PITCH + column) = {four_codes(z[i], factor),
                                                                                       four_codes(z[i] + 4, factor)};
  }
}
