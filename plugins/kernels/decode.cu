// A few tokens, in one launch: y = scale * ((x * gain) @ levels.T + x[:, index] @ outlier_weight.T) + bias.
//
// The time goes into reading the weights. A block streams them, with x and the gains, through STAGES buffers. Its warps
// are ACROSS groups of 16 * TILES channels, by ALONG shares of each buffer's columns, for 8 * OCTETS tokens.
// Weights are the tensor cores' 16-row operand. A product doesn't depend on the order of K, so a thread converts 16
// neighbouring bytes, DEPTH times a buffer, and reads x in the same order.
#include "mma.cuh"
#include "weights.cuh"

struct Params {
  const T *x, *gain, *residual;
  const u8* weight;
  const u16 *groups, *outlier_weight;
  const int* index;
  const float *scale, *bias;
  T* y;
  int m, n, k, outliers, group_shift, prefetch_bytes;
};

constexpr int THREADS = 32 * ACROSS * ALONG, CHANNELS = 16 * TILES * ACROSS, TOKENS = 8 * OCTETS;
// A buffer, in units of 16 bytes: [CHANNELS][UNITS] of weights, then [1 + TOKENS][X_UNITS] of the gains and x.
// Odd rows swap the halves of every 128 bytes, so that two rows never meet in a bank.
constexpr int UNITS = 4 * DEPTH * ALONG, SPREAD = PER_FETCH * sizeof(T) / 16, X_UNITS = UNITS * SPREAD;
constexpr int COLUMNS = UNITS * PER_FETCH, STAGE_UNITS = CHANNELS * UNITS + (1 + TOKENS) * X_UNITS;
constexpr int PITCH = CHANNELS + 4;  // of the sums, which later take the buffers' place as [ALONG][TOKENS][PITCH]

typedef u32 Sums[TILES][OCTETS][4];

// Four columns a thread: `upper` is channel lane / 4, `lower` 8 channels on, and `x` token lane / 4.
DEVICE void multiply(u32 (&sum)[4], const Pair* upper, const Pair* lower, const Pair* x) {
#if DTYPE == FLOAT32
  auto bits = [](float value) { return __float_as_uint(value); };
  UNROLL for (int i = 0; i < 2; i++)
    mma<UNROUNDED>(sum, bits(upper[i].x), bits(lower[i].x), bits(upper[i].y), bits(lower[i].y),
                   bits(for_tensor_cores(x[i].x)), bits(for_tensor_cores(x[i].y)));
#else
  mma<UNROUNDED>(sum, upper[0], lower[0], upper[1], lower[1], x[0], x[1]);
#endif
}

DEVICE Pair times(Pair a, Pair b) {
#if DTYPE == FLOAT32
  return make_float2(a.x * b.x, a.y * b.y);
#else
  return DTYPE == FLOAT16 ? fma_half(a, b, 0x80008000) : fma_bfloat(a, b, 0x80008000);
#endif
}

// 16 bytes from `at` in a row of `size` bytes, with zeros past its end.
DEVICE void copy_unit(uint4* to, const void* row, int at, int size) {
  if (ALIGNED)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 ::"r"(shared_address(to)), "l"((const u8*)row + at), "r"(at < size ? 16 : 0));
  else
    *to = fetch<false>(row, at, size);
}

// What a block works on. Rows past the end of x or of the weights hold anything, and their results are dropped.
struct Block {
  const Params& p;
  uint4* buffers;
  float* scale_and_bias;  // [2][CHANNELS]
  u16* groups;            // [CHANNELS][group_count]
  int first_channel = blockIdx.x * CHANNELS, channels = min(CHANNELS, p.n - first_channel);
  int first_token = blockIdx.y * TOKENS, tokens = min(TOKENS, p.m - first_token);
  int row_bytes = weight_row_bytes(p.k), group_count = ((p.k - 1) >> p.group_shift) + 1;
  int share = threadIdx.x / 32 % ALONG, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  int channel = threadIdx.x / 32 / ALONG * 16 * TILES + row;  // this thread's first, within the block
  const u8* weight = p.weight + (i64)first_channel * row_bytes;
  const u16* outlier_weight = p.outlier_weight + (i64)first_channel * p.outliers;
  const u16* stored_groups = p.groups + (i64)first_channel * group_count;
  const T* x = p.x + (i64)first_token * p.k;

  // Keeps memory busy while the launch before this one drains.
  DEVICE void prefetch_weights() const {
    for (int c = threadIdx.x; c < channels; c += THREADS)
      prefetch(weight + (i64)c * row_bytes, min(row_bytes, p.prefetch_bytes));
    if (threadIdx.x != THREADS - 1) return;
    if (GRID == INT4) prefetch(stored_groups, 2 * channels * group_count);
    prefetch(outlier_weight, 2 * channels * p.outliers);
    if (first_channel == 0) prefetch(p.gain, p.k * sizeof(T)), prefetch(p.index, 4 * p.outliers);
  }

  DEVICE void request_channels() const {
    for (int c = threadIdx.x; c < channels; c += THREADS)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.ca.shared.global [%0 + %3], [%2], 4;"
                   ::"r"(shared_address(scale_and_bias + c)), "l"(p.scale + first_channel + c),
                   "l"(p.bias + first_channel + c), "n"(4 * CHANNELS));
    const int count = STAGE_GROUPS ? channels * group_count : 0;
    for (int i = 8 * threadIdx.x; i < count; i += 8 * THREADS)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   ::"r"(shared_address(groups + i)), "l"(stored_groups + i), "r"(2 * min(count - i, 8)));
  }

  DEVICE void request(int step, uint4* buffer) const {
    if (step * COLUMNS < p.k) {
      constexpr int AT_ONCE = THREADS / UNITS;
      const int unit = threadIdx.x % UNITS, first = threadIdx.x / UNITS, at = 16 * (step * UNITS + unit);
      uint4* to = buffer + (threadIdx.x ^ first % 2 * 4);
      const u8* from = weight + (i64)first * row_bytes;
      UNROLL for (int c = 0; c < CHANNELS; c += AT_ONCE, from += (i64)AT_ONCE * row_bytes)
        copy_unit(to + c * UNITS, from, at, first + c < channels ? row_bytes : 0);
      // The SPREAD units that go with one thread's weights lie 4 apart, so that four threads read neighbours.
      constexpr int WIDTH = THREADS % X_UNITS ? UNITS : X_UNITS;
      UNROLL for (u32 left = 0; left < X_UNITS; left += WIDTH) {
        const u32 u = left + threadIdx.x % WIDTH, placed = u - u % (4 * SPREAD) + u % SPREAD * 4 + u / SPREAD % 4;
        UNROLL for (u32 top = 0; top <= TOKENS; top += THREADS / WIDTH) {
          const int r = top + threadIdx.x / WIDTH;
          if (r > tokens) break;
          copy_unit(buffer + CHANNELS * UNITS + r * X_UNITS + (placed ^ r % 2 * 4), r ? x + (i64)(r - 1) * p.k : p.gain,
                    16 * (step * X_UNITS + u), p.k * sizeof(T));
        }
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  DEVICE Eight eight_of(const uint4* buffer, int r, int fetch_number, int e) const {
    union { Eight values; uint4 bits[sizeof(Eight) / 16]; } eight;
    UNROLL for (int i = 0; i < sizeof(Eight) / 16; i++) {
      const int placed = 4 * (fetch_number * SPREAD + e * sizeof(Eight) / 16 + i) + quarter;
      eight.bits[i] = buffer[CHANNELS * UNITS + r * X_UNITS + (placed ^ r % 2 * 4)];
    }
    return eight.values;
  }

  DEVICE u32 group_of(int c, int column) const {
    if (GRID != INT4) return 0;
    const int group = min(column >> p.group_shift, group_count - 1);
    return STAGE_GROUPS ? groups[c * group_count + group] : stored_groups[(i64)min(c, channels - 1) * group_count + group];
  }

  DEVICE void sum_levels(int step, const uint4* buffer, Sums& sums) const {
    UNROLL for (int d = 0; d < DEPTH; d++) {
      const int fetch_number = share * DEPTH + d, unit = 4 * fetch_number + quarter;
      Eight z[PER_FETCH / 8][OCTETS];
      UNROLL for (int e = 0; e < PER_FETCH / 8; e++) {
        const Eight gain = eight_of(buffer, 0, fetch_number, e);
        UNROLL for (int o = 0; o < OCTETS; o++) {
          z[e][o] = eight_of(buffer, 1 + 8 * o + row, fetch_number, e);
          UNROLL for (int j = 0; j < 4; j++) z[e][o].pair[j] = times(z[e][o].pair[j], gain.pair[j]);
        }
      }
      UNROLL for (int t = 0; t < TILES; t++) {
        uint4 stored[2];
        u32 group[2];
        UNROLL for (int h = 0; h < 2; h++) {
          stored[h] = buffer[(channel + 16 * t + 8 * h) * UNITS + (unit ^ row % 2 * 4)];
          group[h] = group_of(channel + 16 * t + 8 * h, step * COLUMNS + unit * PER_FETCH);
        }
        UNROLL for (int i = 0; i < PER_FETCH / 2; i += 2) {
          Pair levels[2][2];
          UNROLL for (int j = 0; j < 4; j++) levels[j / 2][j % 2] = level_pair(stored[j / 2], i + j % 2, group[j / 2]);
          UNROLL for (int o = 0; o < OCTETS; o++) multiply(sums[t][o], levels[0], levels[1], z[i / 4][o].pair + i % 4);
        }
      }
    }
  }

  // Straight from memory, while the first buffers fill.
  DEVICE void sum_outliers(Sums& sums) const {
    for (int run = 32 * share; run < p.outliers; run += 32 * ALONG) {
      const int slot = run + 8 * quarter;
      uint4 index[2], stored[2 * TILES];
      UNROLL for (int i = 0; i < 2; i++) index[i] = fetch<OUTLIERS_ALIGNED>(p.index, 4 * slot + 16 * i, 4 * p.outliers);
      UNROLL for (int i = 0; i < 2 * TILES; i++) {
        const u16* from = outlier_weight + (i64)min(channel + 8 * i, channels - 1) * p.outliers;
        stored[i] = fetch<OUTLIERS_ALIGNED, true>(from, 2 * slot, 2 * p.outliers);
      }
      UNROLL for (int o = 0; o < OCTETS; o++) {
        const T* token = x + (i64)min(8 * o + row, tokens - 1) * p.k;
        T v[8];
        UNROLL for (int j = 0; j < 8; j++) v[j] = slot + j < p.outliers ? token[word(index[j / 4], j % 4)] : 0;
        UNROLL for (int j = 0; j < 4; j += 2) {
          const Pair kept[2] = {pair_of(v[2 * j], v[2 * j + 1]), pair_of(v[2 * j + 2], v[2 * j + 3])};
          UNROLL for (int t = 0; t < TILES; t++) {
            const Pair upper[2] = {from_stored(word(stored[2 * t], j)), from_stored(word(stored[2 * t], j + 1))};
            const Pair lower[2] = {from_stored(word(stored[2 * t + 1], j)), from_stored(word(stored[2 * t + 1], j + 1))};
            multiply(sums[t][o], upper, lower, kept);
          }
        }
      }
    }
    UNROLL for (int i = 0; i < TILES * OCTETS * 4; i++) {
      u32& sum = sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
      sum = __float_as_uint(__uint_as_float(sum) * (1 / LEVEL_UNIT));
    }
  }

  DEVICE void finish(const Sums& sums) const {
    float* partial = (float*)buffers;
    __syncthreads();
    UNROLL for (int t = 0; t < TILES; t++)
      UNROLL for (int o = 0; o < OCTETS; o++)
        UNROLL for (int j = 0; j < 4; j++)
          partial[(share * TOKENS + 8 * o + 2 * quarter + j % 2) * PITCH + channel + 16 * t + j / 2 * 8] =
              __uint_as_float(sums[t][o][j]);
    __syncthreads();
    _Pragma("unroll 1") for (u32 i = threadIdx.x; i < tokens * CHANNELS; i += THREADS) {
      const int token = i / CHANNELS, c = i % CHANNELS;
      if (c >= channels) continue;
      const i64 at = (i64)(first_token + token) * p.n + first_channel + c;
      float total = 0;
      UNROLL for (int s = 0; s < ALONG; s++) total += partial[(s * TOKENS + token) * PITCH + c];
      total = fmaf(total * LEVEL_UNIT, scale_and_bias[c], scale_and_bias[CHANNELS + c]);
      p.y[at] = narrow(total + (RESIDUAL ? widen(p.residual[at]) : 0));
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) decode(const __grid_constant__ Params p) {
  extern __shared__ uint4 memory[];
  float* after_buffers = (float*)(memory + STAGES * STAGE_UNITS);
  const Block block = {p, memory, after_buffers, (u16*)(after_buffers + 2 * CHANNELS)};
  block.prefetch_weights();
  wait_for_inputs();
  let_next_launch_start();
  block.request_channels();
  _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; step++) block.request(step, memory + step * STAGE_UNITS);
  Sums sums = {};
  block.sum_outliers(sums);
  int reading = 0, filling = STAGES - 1;
  _Pragma("unroll 1") for (int step = 0; step * COLUMNS < p.k; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    block.request(step + STAGES - 1, memory + filling * STAGE_UNITS);
    block.sum_levels(step, memory + reading * STAGE_UNITS, sums);
    filling = reading, reading = reading + 1 == STAGES ? 0 : reading + 1;
  }
  block.finish(sums);
}
