// Everything that the product needs, in one launch.
//
// A team of THREADS holds one token in registers, CHUNKS times 8 values a thread. It applies the prologue,
// gathers the outlier columns, and rounds the rest: codes = round(z * (limit / peak)), z = x * gain, peak = max |z|.
// Teams after the M-th copy the weights, a channel each, where the tensor cores can't read them as they are stored.
// Without OPERANDS only the prologue runs. A team is a whole block, or one of its TEAMS warps.
#include "codes.cuh"
#include "prologue.cuh"
#include "weights.cuh"

struct Params {
  const T *x, *second, *gamma, *beta;
  T *sum, *transformed;  // the norm's input and the prologue's result, where they are wanted
  const T *gain, *stored_gain;
  const int *index, *found;  // `found` has the spare slots' columns, or -1
  u8* codes;
  float* row_scale;
  T* kept;
  const u8* weight;
  const u16 *groups, *outlier_weight;
  u8* weight_copy;
  T* outlier_copy;
  int m, n, teams, k, x_pitch, pitch, outliers, kept_pitch, group_shift;  // pitches count values
  float epsilon;
};

#define THREAD (threadIdx.x % THREADS)
#if CHUNKS <= 8
#define EACH_CHUNK UNROLL for (int c = 0, column = 8 * THREAD; c < CHUNKS; c++, column += 8 * THREADS)
#else  // so long a row goes to local memory
#define EACH_CHUNK _Pragma("unroll 1") for (int c = 0, column = 8 * THREAD; c < CHUNKS; c++, column += 8 * THREADS)
#endif
#define EACH_VALUE UNROLL for (int j = 0; j < 8; j++)

constexpr int CODE_BYTES = ROWS == UNROUNDED ? sizeof(T) : 1;

template <bool WHOLE>
DEVICE void store_eight(T* row, int column, int columns, const float (&v)[8]) {
  if (!WHOLE) {
    EACH_VALUE if (column + j < columns) row[column + j] = narrow(v[j]);
  } else if (column < columns) {
    *(Eight*)(row + column) = {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
  }
}

DEVICE Moments moments_of(const Params& p, const float (&v)[CHUNKS][8]) {
  auto add = [](float a, float b) { return a + b; };
  float mean = 0, squares = 0;
  if (PROLOGUE == LAYER_NORM) {
    EACH_CHUNK EACH_VALUE mean += v[c][j];
    mean = over_team<THREADS, 0>(mean, add) / p.k;
  }
  EACH_CHUNK EACH_VALUE if (PROLOGUE == RMS_NORM || column + j < p.k) squares += (v[c][j] - mean) * (v[c][j] - mean);
  return {mean, rsqrtf(over_team<THREADS, 1>(squares, add) / p.k + p.epsilon)};
}

DEVICE void prepare_token(const Params& p, i64 row) {
  const T *x = p.x + row * p.x_pitch, *second = p.second + row * p.x_pitch;
  int next_index = OPERANDS && THREAD < p.outliers ? p.index[THREAD] : 0;
  Eight first[CHUNKS], other[CHUNKS] = {}, gain[CHUNKS];
  EACH_CHUNK {
    first[c] = fetch_eight<ALIGNED, true>(x, column, p.k);
    if (TWO_INPUTS) other[c] = fetch_eight<ALIGNED>(second, column, p.k);
    if (OPERANDS && PROLOGUE == PLAIN) gain[c] = fetch_eight<ALIGNED>(p.gain, column, p.k);
  }
  float v[CHUNKS][8];
  EACH_CHUNK {
    EACH_VALUE v[c][j] = combine(value_of(first[c], j), value_of(other[c], j));
    if (ADD && p.sum) store_eight<ALIGNED>(p.sum + row * p.k, column, p.k, v[c]);
  }
  const Moments moments = NORM ? moments_of(p, v) : Moments();
  EACH_CHUNK {
    if (NORM) {
      Eight gamma = fetch_eight<ALIGNED>(p.gamma, column, p.k), beta = {};
      if (PROLOGUE == LAYER_NORM) beta = fetch_eight<ALIGNED>(p.beta, column, p.k);
      EACH_VALUE v[c][j] = moments.normalize(v[c][j], value_of(gamma, j), value_of(beta, j));
    }
    if (PROLOGUE != PLAIN && p.transformed) store_eight<ALIGNED>(p.transformed + row * p.k, column, p.k, v[c]);
  }
  if (!OPERANDS) return;

  auto value_at = [&](int k) {
    float value = combine(widen(x[k]), TWO_INPUTS ? widen(second[k]) : 0);
    return NORM ? moments.normalize(value, widen(p.gamma[k]), PROLOGUE == LAYER_NORM ? widen(p.beta[k]) : 0) : value;
  };
  T* kept = p.kept + row * p.kept_pitch;
  for (int slot = THREAD; slot < p.outliers; slot += THREADS) {
    kept[slot] = narrow(for_tensor_cores(value_at(safe_column(next_index, p.k))));
    if (slot + THREADS < p.outliers) next_index = p.index[slot + THREADS];
  }
  for (int slot = THREAD; slot < SPARE; slot += THREADS) {
    int k = p.found[slot];
    kept[p.outliers + slot] = narrow(k < 0 ? 0 : for_tensor_cores(value_at(k) * widen(p.stored_gain[k])));
  }

  float peak = SMALLEST_PEAK;
  EACH_CHUNK {
    if (PROLOGUE != PLAIN) gain[c] = fetch_eight<ALIGNED>(p.gain, column, p.k);
    EACH_VALUE peak = max_or_nan(peak, fabsf(v[c][j] *= value_of(gain[c], j)));
  }
  u8* codes = p.codes + row * p.pitch * CODE_BYTES;
  if (ROWS == UNROUNDED) {
    EACH_CHUNK {
      EACH_VALUE v[c][j] = for_tensor_cores(v[c][j]);
      store_eight<true>((T*)codes, column, p.k, v[c]);
    }
    return;
  }
  peak = over_team<THREADS, 2>(peak, [](float a, float b) { return max_or_nan(a, b); });
  if (THREAD == 0) p.row_scale[row] = peak / CODE_LIMIT;
  const float factor = CODE_LIMIT / peak;
  EACH_CHUNK if (column < p.k) * (uint2*)(codes + column) = {four_codes(v[c], factor), four_codes(v[c] + 4, factor)};
}

DEVICE u32 group_of(const Params& p, i64 channel, int k) {
  return GRID == INT4 ? p.groups[channel * (((p.k - 1) >> p.group_shift) + 1) + (k >> p.group_shift)] : 0;
}

DEVICE Pair level(const uint4& stored, int i, u32 group) {
  const float2 pair = unpack(level_pair(stored, i, group));
  return pack(pair.x * LEVEL_UNIT, pair.y * LEVEL_UNIT);
}

DEVICE void copy_channel(const Params& p, i64 channel) {
  const int row_bytes = weight_row_bytes(p.k);
  const u8* weight = p.weight + channel * row_bytes;
  for (int k = PER_FETCH * THREAD; k < p.k; k += PER_FETCH * THREADS) {
    const uint4 stored = fetch<ALIGNED, true>(weight, k / (PER_FETCH / 16), row_bytes);
    const u32 group = group_of(p, channel, k);
    u8* to = p.weight_copy + (channel * p.pitch + k) * CODE_BYTES;
    if (ROWS == UNROUNDED) {
  UNROLL for (int i = 0; i < PER_FETCH / 2; i += 4)
        ((Eight*)to)[i / 4] = {level(stored, i, group), level(stored, i + 1, group), level(stored, i + 2, group),
                               level(stored, i + 3, group)};
    } else if (GRID == INT4) {
      auto four = [&](int i) { return int4_levels(word(stored, i / 2), i % 2, group); };
      UNROLL for (int i = 0; i < 8; i += 4) ((uint4*)to)[i / 4] = {four(i), four(i + 1), four(i + 2), four(i + 3)};
    } else {
      *(uint4*)to = stored;
    }
  }
}

// Eight slots a thread. A spare slot takes the level of the column that was found for it.
DEVICE void copy_outliers(const Params& p, int team) {
  const int units = p.kept_pitch / 8;
  for (i64 unit = (i64)team * THREADS + THREAD; unit < (i64)p.n * units; unit += (i64)(p.teams - p.m) * THREADS) {
    const i64 channel = unit / units;
    const int first = unit % units * 8;
    float v[8] = {};
    EACH_VALUE if (first + j < p.outliers)
      v[j] = unpack(from_stored(p.outlier_weight[channel * p.outliers + first + j])).x;
    EACH_VALUE {
      const u32 spare = first + j - p.outliers;
      if (!SPARE || spare >= SPARE) continue;
      const int k = max(p.found[spare], 0);
      const u32 stored = p.weight[channel * weight_row_bytes(p.k) + (GRID == INT4 ? k / 2 : k)];
      v[j] = unpack(level({GRID == INT4 ? stored >> k % 2 * 4 : stored, 0, 0, 0}, 0, group_of(p, channel, k))).x;
    }
    store_eight<true>(p.outlier_copy + 8 * unit, 0, 8, v);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS * TEAMS) prepare(const __grid_constant__ Params p) {
  wait_for_inputs();
  let_next_launch_start();
  const int team = blockIdx.x * TEAMS + threadIdx.x / THREADS;
  if (team >= p.teams) return;
  if (team < p.m) return prepare_token(p, team);
  if (COPY_WEIGHTS) copy_channel(p, team - p.m);
  if (COPY_OUTLIERS) copy_outliers(p, team - p.m);
}
