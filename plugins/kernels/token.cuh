// One token of WIDTH values in the registers of a team of THREADS, CHUNKS times 8 values a thread. The team applies the
// prologue, picks out the outlier columns, and gives z = x * gain, rotated if the layer is.
#pragma once
#include "codes.cuh"
#include "prologue.cuh"
#include "rotation.cuh"
#include "team.cuh"
#include "vectors.cuh"

PARAMETER(WIDTH);
PARAMETER(THREADS);
PARAMETER(CHUNKS);
PARAMETER(TEAMS);    // the teams in a block
PARAMETER(ROTATED);  // whether z is rotated by a Hadamard matrix
PARAMETER(ALIGNED);  // whether every row of x and of the weights starts at a multiple of 16 bytes

struct Tokens {
  const T *x, *second, *gamma, *beta, *addend_gamma;
  T *sum, *transformed;  // the norm's input and the prologue's result, where they are wanted
  const T* gain;
  const int* index;
  Vectors scale, shift;
  int outliers;
  float epsilon, addend_epsilon;

  // The same with the gains and the outlier columns of one expert of a stack.
  DEVICE Tokens of_expert(int expert) const {
    Tokens own = *this;
    own.gain += (i64)expert * WIDTH, own.index += (i64)expert * outliers;
    return own;
  }
};

typedef TeamOf<THREADS, TEAMS> Team;

// The values in a row of x, and in a row of codes.
constexpr int INPUT_WIDTH = GATED ? 2 * WIDTH : WIDTH - LEAD, CODE_PITCH = (WIDTH + 127) / 128 * 128;
static_assert(8 * CHUNKS * THREADS >= WIDTH, "a team must hold a whole token");
static_assert(LEAD % 8 == 0, "eight values come from one tensor");
static_assert(!NORMED_ADDEND || !CENTRED, "the addend's squares take the room of the mean");

#define THREAD (threadIdx.x % THREADS)
#if CHUNKS <= 8
#define EACH_CHUNK UNROLL for (int c = 0, column = 8 * THREAD; c < CHUNKS; c++, column += 8 * THREADS)
#else  // so long a row goes to local memory
#define EACH_CHUNK _Pragma("unroll 1") for (int c = 0, column = 8 * THREAD; c < CHUNKS; c++, column += 8 * THREADS)
#endif
#define EACH_PAIR UNROLL for (int i = 0; i < 4; i++)
#define EACH_VALUE UNROLL for (int j = 0; j < 8; j++)

// Whether value j of the eight from this column on is part of the token. The others are loaded as zeros.
DEVICE bool is_inside(int column, int j) {
  return column + (WIDTH % 8 ? j : 0) < WIDTH;
}

template <bool WHOLE>
DEVICE void store_eight(T* row, int column, int columns, const Eight& eight) {
  if (!WHOLE) {
    EACH_VALUE if (column + j < columns) row[column + j] = narrow(value_of(eight, j));
  } else if (column < columns) {
    *(Eight*)(row + column) = eight;
  }
}

// The z of eight values from this column on. Every thread of the warp must take part.
DEVICE void scale_and_rotate(const Eight& values, const Eight& gains, int column, float (&z)[8]) {
  EACH_VALUE z[j] = value_of(values, j) * value_of(gains, j);
  if (!ROTATED) return;
  Eight scaled;
  float turned[8];
  EACH_PAIR scaled.pair[i] = times(values.pair[i], gains.pair[i]);
  rotate_eight(scaled, turned);
  if (WIDTH % ROTATED_BLOCK == 0 || column < WIDTH / ROTATED_BLOCK * ROTATED_BLOCK) EACH_VALUE z[j] = turned[j];
}

// A thread's part of the stored tensors, which is the same for every token. Without GAINS, only the prologue runs.
template <bool GAINS>
struct Constants {
  static constexpr int SLOTS = THREADS < 128 ? 2 : 1;
  Eight gamma[CHUNKS], beta[CHUNKS] = {}, addend_gamma[CHUNKS], gains[CHUNKS];
  int index[SLOTS];  // of its first outlier columns

  DEVICE Constants(const Tokens& p) {
    EACH_CHUNK {
      if (NORMED_ADDEND) addend_gamma[c] = fetch_eight<ALIGNED>(p.addend_gamma, column, WIDTH);
      if (NORM && !MODULATED) gamma[c] = fetch_eight<ALIGNED>(p.gamma, column, WIDTH);
      if (PROLOGUE == LAYER_NORM) beta[c] = fetch_eight<ALIGNED>(p.beta, column, WIDTH);
      if (GAINS) gains[c] = fetch_eight<ALIGNED>(p.gain, column, WIDTH);
    }
    UNROLL for (int i = 0, slot = THREAD; i < SLOTS; i++, slot += THREADS)
      index[i] = GAINS && slot < p.outliers ? p.index[slot] : 0;
  }
};

// A thread's part of one token, as it comes.
struct Inputs {
  Eight x[CHUNKS], second[CHUNKS] = {};

  DEVICE Inputs(const Tokens& p, i64 row) {
    const i64 start = row * INPUT_WIDTH;
    EACH_CHUNK {
      const T* from = LEAD && column < LEAD ? p.second + row * LEAD : p.x + (start - LEAD);
      x[c] = fetch_eight<ALIGNED, true>(from, column, WIDTH);
      if (TWO_INPUTS) second[c] = fetch_eight<ALIGNED, true>(p.second + start, column, WIDTH);
    }
  }
};

template <bool GAINS>
struct Token {
  const Tokens& p;
  const Constants<GAINS>& constants;
  Eight values[CHUNKS];
  Eight addend[CHUNKS];                // until its norm is known
  Eight scale[CHUNKS], shift[CHUNKS];  // those of the token's sequence

  // A sequence's vectors are asked for here, so that they don't wait behind the next token's loads.
  DEVICE Token(const Tokens& p, const Constants<GAINS>& constants, const Inputs& inputs, int row)
      : p(p), constants(constants) {
    EACH_CHUNK if (MODULATED) {
      scale[c] = fetch_eight<ALIGNED>(p.scale.of_token(row), column, WIDTH);
      shift[c] = fetch_eight<ALIGNED>(p.shift.of_token(row), column, WIDTH);
    }
    EACH_CHUNK EACH_PAIR {
      const Pair x = inputs.x[c].pair[i], second = inputs.second[c].pair[i];
      values[c].pair[i] = LEAD && column < LEAD ? x : combine(x, second);
      if (NORMED_ADDEND) addend[c].pair[i] = second;
    }
  }

  // Only a team that `emits` writes the node's second output. `by_warp` has room for 2 values for each warp.
  DEVICE void finish_prologue(i64 row, bool emits, float* by_warp) {
    if (NORMED_ADDEND) {
      const Moments moments = find_moments(addend, 0, p.addend_epsilon, by_warp);
      EACH_CHUNK EACH_PAIR values[c].pair[i] =
          moments.normalize(addend[c].pair[i], unpack(constants.addend_gamma[c].pair[i]), unpack(values[c].pair[i]));
    }
    if (ADD && emits && p.sum) store(p.sum + row * WIDTH);
    if (NORM) apply_norm(by_warp);
    if ((PROLOGUE != PLAIN || ADD) && emits && p.transformed) store(p.transformed + row * WIDTH);
  }

  DEVICE void store(T* row) const { EACH_CHUNK store_eight<ALIGNED>(row, column, WIDTH, values[c]); }

  DEVICE void apply_norm(float* by_warp) {
    float mean = 0;
    if (CENTRED) {
      EACH_CHUNK EACH_VALUE mean += value_of(values[c], j);
      mean = Team::sum(mean, by_warp) * (1.0f / WIDTH);
    }
    const Moments moments = find_moments(values, mean, p.epsilon, by_warp + THREADS / 32);
    EACH_CHUNK EACH_PAIR {
      float2 gamma = unpack((MODULATED ? scale : constants.gamma)[c].pair[i]);
      if (MODULATED) gamma.x += is_inside(column, 2 * i), gamma.y += is_inside(column, 2 * i + 1);  // 1 + scale
      const float2 beta = CENTRED ? unpack((MODULATED ? shift : constants.beta)[c].pair[i]) : float2{};
      values[c].pair[i] = moments.normalize(values[c].pair[i], gamma, beta);
    }
  }

  DEVICE static Moments find_moments(const Eight (&of)[CHUNKS], float mean, float epsilon, float* by_warp) {
    float squares = 0;
    EACH_CHUNK EACH_VALUE {
      const float distance = value_of(of[c], j) - mean;
      if (!CENTRED || is_inside(column, j)) squares = fmaf(distance, distance, squares);
    }
    return {mean, rsqrtf(Team::sum(squares, by_warp) * (1.0f / WIDTH) + epsilon)};
  }

  // The token passes through `room`, which is shared memory for LIMIT columns, so that any thread can read any column.
  template <int LIMIT>
  DEVICE void keep_outliers(Eight* room, T* kept) const {
    _Pragma("unroll 1") for (int first = 0; first < WIDTH && p.outliers; first += LIMIT) {
      if (first) Team::synchronize();
      EACH_CHUNK if ((u32)(column - first) < LIMIT) room[(column - first) / 8] = values[c];
      Team::synchronize();
      auto keep = [&](int slot, int column) {
        const u32 at = safe_column(column, WIDTH) - first;
        if (at < LIMIT) kept[slot] = narrow(for_tensor_cores(widen(((const T*)room)[at])));
      };
      int slot = THREAD;
      UNROLL for (int i = 0; i < constants.SLOTS; i++, slot += THREADS) if (slot < p.outliers) keep(slot, constants.index[i]);
      _Pragma("unroll 1") for (; slot < p.outliers; slot += THREADS) keep(slot, p.index[slot]);
    }
  }

  DEVICE void z_of(int c, int column, float (&z)[8]) const {
    scale_and_rotate(values[c], constants.gains[c], column, z);
  }
};
