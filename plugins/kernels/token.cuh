// One token of WIDTH values in the registers of a team of THREADS, CHUNKS times 8 values a thread. The team applies the
// prologue, picks out the outlier columns, and gives z = x * gain, rotated if the layer is.
#pragma once
#include "codes.cuh"
#include "prologue.cuh"
#include "rotation.cuh"

struct Tokens {
  const T *x, *second, *gamma, *beta;
  T *sum, *transformed;  // the norm's input and the prologue's result, where they are wanted
  const T* gain;
  const int* index;
  int outliers;
  float epsilon;
};

#define THREAD (threadIdx.x % THREADS)
#if CHUNKS <= 8
#define EACH_CHUNK UNROLL for (int c = 0, column = 8 * THREAD; c < CHUNKS; c++, column += 8 * THREADS)
#else  // so long a row goes to local memory
#define EACH_CHUNK _Pragma("unroll 1") for (int c = 0, column = 8 * THREAD; c < CHUNKS; c++, column += 8 * THREADS)
#endif
#define EACH_PAIR UNROLL for (int i = 0; i < 4; i++)
#define EACH_VALUE UNROLL for (int j = 0; j < 8; j++)

template <bool WHOLE>
DEVICE void store_eight(T* row, int column, int columns, const Eight& eight) {
  if (!WHOLE) {
    EACH_VALUE if (column + j < columns) row[column + j] = narrow(value_of(eight, j));
  } else if (column < columns) {
    *(Eight*)(row + column) = eight;
  }
}

DEVICE Eight packed(const float (&v)[8]) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

// In a model these come from memory and not from L2, so one thread asks for them before its launch waits.
DEVICE void prefetch_constants(const Tokens& p) {
  prefetch(p.gain, WIDTH * sizeof(T)), prefetch(p.index, 4 * p.outliers);
  if (NORM) prefetch(p.gamma, WIDTH * sizeof(T));
  if (PROLOGUE == LAYER_NORM) prefetch(p.beta, WIDTH * sizeof(T));
}

// Without GAINS, only the prologue runs.
template <bool GAINS>
struct Token {
  // A short row loads everything at once, since its time is that of its loads in turn. A long one saves the registers.
  static constexpr bool AT_ONCE = CHUNKS <= 2;
  static constexpr int PITCH = GATED ? 2 * WIDTH : WIDTH;
  struct Column {
    T x, second, gamma, beta;
  };

  const Tokens& p;
  const T *x, *second;
  Eight values[CHUNKS], gains[CHUNKS];
  Column first_outlier = {};
  Moments moments = {};

  // Only a team that `emits` writes the node's second output. `by_warp` has room for 2 values for each warp.
  DEVICE Token(const Tokens& p, i64 row, bool emits, float* by_warp)
      : p(p), x(p.x + row * PITCH), second(p.second + row * PITCH) {
    const bool picks = GAINS && THREAD < p.outliers;
    const int index = picks ? p.index[THREAD] : 0;
    Eight others[CHUNKS] = {}, gamma[CHUNKS], beta[CHUNKS] = {};
    auto fetch_norm = [&](int c, int column) {
      if (NORM) gamma[c] = fetch_eight<ALIGNED>(p.gamma, column, WIDTH);
      if (PROLOGUE == LAYER_NORM) beta[c] = fetch_eight<ALIGNED>(p.beta, column, WIDTH);
    };
    EACH_CHUNK {
      values[c] = fetch_eight<ALIGNED, true>(x, column, WIDTH);
      if (TWO_INPUTS) others[c] = fetch_eight<ALIGNED>(second, column, WIDTH);
      if (AT_ONCE) fetch_norm(c, column);
      if (GAINS && (AT_ONCE || PROLOGUE == PLAIN)) gains[c] = fetch_eight<ALIGNED>(p.gain, column, WIDTH);
    }
    if (picks) first_outlier = column_at(safe_column(index, WIDTH));
    EACH_CHUNK {
      EACH_PAIR values[c].pair[i] = combine(values[c].pair[i], others[c].pair[i]);
      if (ADD && emits && p.sum) store_eight<ALIGNED>(p.sum + row * WIDTH, column, WIDTH, values[c]);
    }
    if (NORM) {
      if (!AT_ONCE) EACH_CHUNK fetch_norm(c, column);
      find_moments(by_warp);
      EACH_CHUNK EACH_PAIR values[c].pair[i] = moments.normalize(values[c].pair[i], gamma[c].pair[i], beta[c].pair[i]);
    }
    if (GAINS && !AT_ONCE && PROLOGUE != PLAIN) EACH_CHUNK gains[c] = fetch_eight<ALIGNED>(p.gain, column, WIDTH);
    if (PROLOGUE != PLAIN && emits && p.transformed)
      EACH_CHUNK store_eight<ALIGNED>(p.transformed + row * WIDTH, column, WIDTH, values[c]);
  }

  DEVICE void find_moments(float* by_warp) {
    auto add = [](float a, float b) { return a + b; };
    float squares = 0;
    if (PROLOGUE == LAYER_NORM) {
      EACH_CHUNK EACH_VALUE moments.mean += value_of(values[c], j);
      moments.mean = over_team<THREADS>(moments.mean, by_warp, add) * (1.0f / WIDTH);
    }
    EACH_CHUNK EACH_VALUE {
      const float distance = value_of(values[c], j) - moments.mean;
      if (PROLOGUE == RMS_NORM || column + (WIDTH % 8 ? j : 0) < WIDTH) squares = fmaf(distance, distance, squares);
    }
    moments.inverse_deviation =
        rsqrtf(over_team<THREADS>(squares, by_warp + THREADS / 32, add) * (1.0f / WIDTH) + p.epsilon);
  }

  DEVICE Column column_at(int k) const {
    return {x[k], TWO_INPUTS ? second[k] : T(), NORM ? p.gamma[k] : T(), PROLOGUE == LAYER_NORM ? p.beta[k] : T()};
  }

  // One column of the prologue's result, worked out again.
  DEVICE float result_of(const Column& column) const {
    auto twice = [](T value) { return pair_of(value, value); };
    const Pair value = combine(twice(column.x), twice(column.second));
    return unpack(NORM ? moments.normalize(value, twice(column.gamma), twice(column.beta)) : value).x;
  }

  DEVICE void keep_outliers(T* kept) const {
    if (THREAD < p.outliers) kept[THREAD] = narrow(for_tensor_cores(result_of(first_outlier)));
    _Pragma("unroll 1") for (int slot = THREAD + THREADS; slot < p.outliers; slot += THREADS) kept[slot] =
        narrow(for_tensor_cores(result_of(column_at(safe_column(p.index[slot], WIDTH)))));
  }

  DEVICE void z_of(int c, int column, float (&z)[8]) const {
    EACH_VALUE z[j] = value_of(values[c], j) * value_of(gains[c], j);
    if (!ROTATED) return;
    Eight scaled;
    float turned[8];
    EACH_PAIR scaled.pair[i] = times(values[c].pair[i], gains[c].pair[i]);
    rotate_eight(scaled, turned);
    if (WIDTH % ROTATED_BLOCK == 0 || column < WIDTH / ROTATED_BLOCK * ROTATED_BLOCK) EACH_VALUE z[j] = turned[j];
  }
};
