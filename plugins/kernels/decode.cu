// A few tokens, in one launch: y = scale * ((x * gain) @ levels.T + x[:, index] @ outlier_weight.T) + bias.
//
// The time goes into reading the weights. A block takes 16 * TILES channels and 8 * OCTETS tokens. Its WARPS warps, and
// the SPLIT blocks of a cluster, take turns along K in runs of 128 bytes, and each warp keeps STAGES runs on their way
// into a ring of its own. Weights are the tensor cores' 16-row operand. A product doesn't depend on the order of K, so
// a thread converts 16 neighbouring bytes and reads x in the same order.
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

constexpr int CHANNELS = 16 * TILES, TOKENS = 8 * OCTETS, PITCH = CHANNELS + 4;
constexpr int RUN = 8 * PER_FETCH, STAGE_BYTES = CHANNELS * 128;
constexpr int WARP_BYTES = STAGES * STAGE_BYTES > 4 * TOKENS * PITCH ? STAGES * STAGE_BYTES : 4 * TOKENS * PITCH;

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

// Rows past the end repeat the last one, and their results are dropped.
struct Rows {
  int channel[2 * TILES];
  const T* x[OCTETS];

  DEVICE Rows(const Params& p, int first_channel, int first_token) {
    int row = threadIdx.x % 32 / 4;
    UNROLL for (int i = 0; i < 2 * TILES; i++) channel[i] = min(first_channel + 8 * i + row, p.n - 1);
    UNROLL for (int o = 0; o < OCTETS; o++) x[o] = p.x + (i64)min(first_token + 8 * o + row, p.m - 1) * p.k;
  }
};

// Odd rows swap the halves of their 128 bytes, so that two rows never meet in a bank.
struct Ring {
  uint4* memory;
  const u8* next;  // this thread's piece of the next run
  int row_bytes, at, rows_left, filling = 0, reading = 0;

  DEVICE Ring(const Params& p, u8* warp_memory, int first_channel, int share)
      : memory((uint4*)warp_memory), row_bytes(weight_row_bytes(p.k)), at(128 * share + threadIdx.x % 8 * 16) {
    const int channel = first_channel + threadIdx.x % 32 / 8;
    rows_left = p.n - channel, next = p.weight + (i64)channel * row_bytes + at;
  }

  // Pieces past the end keep what the ring held before. Their gain is 0, and only FP8 has bits that mean NaN.
  DEVICE void request() {
    const int lane = threadIdx.x % 32;
    uint4* to = memory + filling * 8 * CHANNELS + (lane ^ lane / 8 % 2 * 4);
    UNROLL for (int row = 0; row < CHANNELS; row += 4) {
      const u8* from = next + (i64)row * row_bytes;
      if (at >= row_bytes || row >= rows_left) {
        if (GRID == E4M3) to[8 * row] = {};
      } else if (ALIGNED) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to + 8 * row)), "l"(from));
      } else {
        to[8 * row] = fetch<false>(from, 0, row_bytes - at);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    at += 128 * SPLIT * WARPS, next += 128 * SPLIT * WARPS, filling = filling + 1 == STAGES ? 0 : filling + 1;
  }

  DEVICE void wait() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncwarp();
  }

  DEVICE uint4 read(int octet, int half) const {
    const int row = threadIdx.x % 32 / 4;
    return memory[(reading * CHANNELS + 8 * octet + row) * 8 + (half ^ row % 2) * 4 + threadIdx.x % 4];
  }

  DEVICE void advance() {
    __syncwarp();
    reading = reading + 1 == STAGES ? 0 : reading + 1;
    request();
  }
};

// What a thread needs beside one fetch of each of its channels.
struct Inputs {
  Eight gain[PER_FETCH / 8], x[PER_FETCH / 8][OCTETS];
  u32 group[2 * TILES];

  DEVICE void load(const Params& p, const Rows& rows, int column) {
    const int inside = column < p.k ? column : 0, groups = ((p.k - 1) >> p.group_shift) + 1;
    UNROLL for (int e = 0; e < PER_FETCH / 8; e++) {
      gain[e] = fetch_eight<ALIGNED>(p.gain + 8 * e, column, ALIGNED ? p.k : p.k - 8 * e);
      UNROLL for (int o = 0; o < OCTETS; o++)
        x[e][o] = ALIGNED ? ((const Eight*)(rows.x[o] + inside))[e] : fetch_eight<false>(rows.x[o], column + 8 * e, p.k);
    }
    UNROLL for (int i = 0; i < 2 * TILES; i++)
      group[i] = GRID == INT4 ? p.groups[(i64)rows.channel[i] * groups + (inside >> p.group_shift)] : 0;
  }

  DEVICE void multiply_by(const Ring& ring, int half, Sums& sums) {
    UNROLL for (int e = 0; e < PER_FETCH / 8; e++)
      UNROLL for (int o = 0; o < OCTETS; o++)
        UNROLL for (int j = 0; j < 4; j++) x[e][o].pair[j] = times(x[e][o].pair[j], gain[e].pair[j]);
    UNROLL for (int t = 0; t < TILES; t++) {
      const uint4 stored[2] = {ring.read(2 * t, half), ring.read(2 * t + 1, half)};
      UNROLL for (int i = 0; i < PER_FETCH / 2; i += 2) {
        Pair levels[2][2];
        UNROLL for (int j = 0; j < 4; j++) levels[j / 2][j % 2] = level_pair(stored[j / 2], i + j % 2, group[2 * t + j / 2]);
        UNROLL for (int o = 0; o < OCTETS; o++) multiply(sums[t][o], levels[0], levels[1], x[i / 4][o].pair + i % 4);
      }
    }
  }
};

// Each half of a run loads the other half's inputs before it multiplies.
DEVICE void sum_levels(const Params& p, const Rows& rows, Ring& ring, int share, Inputs& first, Sums& sums) {
  Inputs second;
  _Pragma("unroll 1") for (int run = share * RUN; run < p.k; run += SPLIT * WARPS * RUN) {
    const int column = run + threadIdx.x % 4 * PER_FETCH;
    second.load(p, rows, column + RUN / 2);
    ring.wait();
    first.multiply_by(ring, 0, sums);
    first.load(p, rows, column + SPLIT * WARPS * RUN);
    second.multiply_by(ring, 1, sums);
    ring.advance();
  }
}

DEVICE void sum_outliers(const Params& p, const Rows& rows, int share, Sums& sums) {
  for (int run = 32 * share; run < p.outliers; run += 32 * SPLIT * WARPS) {
    int slot = run + 8 * (threadIdx.x % 4);
    uint4 index[2], stored[2 * TILES];
    UNROLL for (int i = 0; i < 2; i++) index[i] = fetch<OUTLIERS_ALIGNED>(p.index, 4 * slot + 16 * i, 4 * p.outliers);
    UNROLL for (int i = 0; i < 2 * TILES; i++)
      stored[i] = fetch<OUTLIERS_ALIGNED, true>(p.outlier_weight + (i64)rows.channel[i] * p.outliers, 2 * slot, 2 * p.outliers);
    UNROLL for (int o = 0; o < OCTETS; o++) {
      T x[8];
      UNROLL for (int j = 0; j < 8; j++) x[j] = slot + j < p.outliers ? rows.x[o][word(index[j / 4], j % 4)] : 0;
      UNROLL for (int j = 0; j < 4; j += 2) {
        Pair kept[2] = {pair_of(x[2 * j], x[2 * j + 1]), pair_of(x[2 * j + 2], x[2 * j + 3])};
        UNROLL for (int t = 0; t < TILES; t++) {
          Pair upper[2] = {from_stored(word(stored[2 * t], j)), from_stored(word(stored[2 * t], j + 1))};
          Pair lower[2] = {from_stored(word(stored[2 * t + 1], j)), from_stored(word(stored[2 * t + 1], j + 1))};
          multiply(sums[t][o], upper, lower, kept);
        }
      }
    }
  }
}

// Keeps memory busy while the launch before this one drains.
DEVICE void prefetch_block(const Params& p, int first_channel, int rank) {
  const int channels = min(CHANNELS, p.n - first_channel), row_bytes = weight_row_bytes(p.k);
  const i64 first = first_channel, groups = ((p.k - 1) >> p.group_shift) + 1;
  const int channel = threadIdx.x * SPLIT + rank;
  if (channel < channels) prefetch(p.weight + (first + channel) * row_bytes, min(row_bytes, p.prefetch_bytes));
  if (threadIdx.x == 32 * WARPS - 1 && rank == 0) {
    if (GRID == INT4) prefetch(p.groups + first * groups, 2 * channels * groups);
    prefetch(p.outlier_weight + first * p.outliers, 2 * channels * p.outliers);
    prefetch(p.scale + first, 4 * channels);
    prefetch(p.bias + first, 4 * channels);
    if (first == 0) prefetch(p.gain, p.k * sizeof(T)), prefetch(p.index, 4 * p.outliers);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) decode(const __grid_constant__ Params p) {
  // For each warp its ring, and later its sums as [TOKENS][PITCH]. Then, in a cluster, [SPLIT][TOKENS][CHANNELS].
  extern __shared__ __align__(128) u8 memory[];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = blockIdx.x % SPLIT, share = rank * WARPS + warp;
  const int first_channel = blockIdx.x / SPLIT * CHANNELS, first_token = blockIdx.y * TOKENS;
#if SPLIT > 1
  cluster_arrive_unordered();
#endif
  prefetch_block(p, first_channel, rank);
  const Rows rows(p, first_channel, first_token);
  Ring ring(p, memory + warp * WARP_BYTES, first_channel, share);
  wait_for_inputs();
  if (EARLY) let_next_launch_start();

  UNROLL for (int stage = 0; stage < STAGES; stage++) ring.request();
  Inputs inputs;
  inputs.load(p, rows, share * RUN + lane % 4 * PER_FETCH);
  const int column = threadIdx.x % CHANNELS, channel = first_channel + column;
  const float scale = p.scale[min(channel, p.n - 1)] * LEVEL_UNIT, bias = p.bias[min(channel, p.n - 1)];
  Sums sums = {};
  sum_outliers(p, rows, SPLIT * WARPS - 1 - share, sums);  // the last warps have the fewest runs
  UNROLL for (int i = 0; i < TILES * OCTETS * 4; i++) {
    u32& sum = sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
    sum = __float_as_uint(__uint_as_float(sum) * (1 / LEVEL_UNIT));
  }
  sum_levels(p, rows, ring, share, inputs, sums);
  if (!EARLY) let_next_launch_start();

  auto partial = [&](int of_warp, int token) { return (float*)(memory + of_warp * WARP_BYTES) + token * PITCH; };
  __syncwarp();
  UNROLL for (int t = 0; t < TILES; t++)
    UNROLL for (int o = 0; o < OCTETS; o++)
      UNROLL for (int j = 0; j < 4; j++)
        partial(warp, 8 * o + lane % 4 * 2 + j % 2)[16 * t + j / 2 * 8 + lane / 4] = __uint_as_float(sums[t][o][j]);
  __syncthreads();

  auto block_total = [&](int token) {
    float total = 0;
    UNROLL for (int w = 0; w < WARPS; w++) total += partial(w, token)[column];
    return total;
  };
  const int tokens = channel < p.n ? min(TOKENS, p.m - first_token) : 0;
#define EACH_TOKEN \
  _Pragma("unroll 1") for (int token = threadIdx.x / CHANNELS; token < tokens; token += 32 * WARPS / CHANNELS)
#if SPLIT > 1
  float* gathered = partial(WARPS, 0) + column;
  cluster_wait();  // the first block has started, so its memory can be written
  EACH_TOKEN {
    u32 address = in_block(shared_address(gathered + (rank * TOKENS + token) * CHANNELS), 0);
    asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(address), "f"(block_total(token)) : "memory");
  }
  cluster_arrive();
  cluster_wait();
  if (rank) return;
#endif
  EACH_TOKEN {
#if SPLIT > 1
    float total = 0;
    UNROLL for (int r = 0; r < SPLIT; r++) total += gathered[(r * TOKENS + token) * CHANNELS];
#else
    float total = block_total(token);
#endif
    i64 at = (i64)(first_token + token) * p.n + channel;
    p.y[at] = narrow(fmaf(total, scale, bias) + (RESIDUAL ? widen(p.residual[at]) : 0));
  }
}
