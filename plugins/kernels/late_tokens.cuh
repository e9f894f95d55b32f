// Preparing a weight-only layer's later tokens while its product is at work on the first ones.
//
// Such a token needs no peak. So unless the layer has a norm, one warp with few registers can go through it piece by
// piece. Warps take tokens in turn from a counter and never wait. The blocks that are running can therefore finish
// every token, even where another stream keeps the other blocks from starting.
#pragma once
#include "fragments.cuh"
#include "token.cuh"

static_assert(ROWS == UNROUNDED && !NORM && !ADD && !LEAD && ALIGNED,
              "a token's columns must be independent and aligned");

struct LateTokens {
  static constexpr int TOGETHER = 3;  // A thread waits for so many loads at once.

  Tokens tokens;
  u8* codes;
  T* kept;
  int* counters;          // The launch before clears them: the tokens taken, then those ready in each tile of BM.
  int first, kept_pitch;  // The first late token starts a tile.

  // Whole warps call this, and return once all `count` tokens are taken.
  DEVICE void prepare(int count) const {
    const int lane = threadIdx.x % 32;
    while (true) {
      const int row = first + __shfl_sync(~0u, lane == 0 ? atomicAdd(counters, 1) : 0, 0);
      if (row >= count) return;
      const T* x = tokens.x + (i64)row * INPUT_WIDTH;
      if (lane == 0) prefetch(x, INPUT_WIDTH * sizeof(T));
      keep_outliers(x, kept + (i64)row * kept_pitch, lane);
      write_codes(x, codes + (i64)row * CODE_PITCH * CODE_BYTES, lane);
      __syncwarp();
      if (lane == 0) asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(counters + 1 + row / BM) : "memory");
    }
  }

  // After this the copy engine may read the tile of tokens that starts at `top`.
  DEVICE void wait_for_tile(int top, int count) const {
    if (top < first) return;
    counter_wait(counters + 1 + top / BM, min(BM, count - top));
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  DEVICE void keep_outliers(const T* x, T* to, int lane) const {
    _Pragma("unroll 1") for (int slot = lane; slot < tokens.outliers; slot += 32 * TOGETHER) {
      T values[TOGETHER];
      UNROLL for (int i = 0; i < TOGETHER; i++) {
        const T* at = x + safe_column(tokens.index[min(slot + 32 * i, tokens.outliers - 1)], WIDTH);
        values[i] = combine(at[0], GATED ? at[WIDTH] : 0);
      }
      UNROLL for (int i = 0; i < TOGETHER; i++) if (slot + 32 * i < tokens.outliers) to[slot + 32 * i] = values[i];
    }
  }

  DEVICE void write_codes(const T* x, u8* to, int lane) const {
    _Pragma("unroll 1") for (int start = 0; start < WIDTH; start += 256 * TOGETHER) {
      auto column = [&](int c) { return start + 256 * c + 8 * lane; };
      Eight values[TOGETHER], second[TOGETHER] = {}, gains[TOGETHER];
      UNROLL for (int c = 0; c < TOGETHER; c++) {
        values[c] = fetch_eight<true, true>(x, column(c), WIDTH);
        if (GATED) second[c] = fetch_eight<true, true>(x + WIDTH, column(c), WIDTH);
        gains[c] = fetch_eight<true>(tokens.gain, column(c), WIDTH);
      }
      float z[TOGETHER][8];
      UNROLL for (int c = 0; c < TOGETHER; c++) {
        EACH_PAIR values[c].pair[i] = combine(values[c].pair[i], second[c].pair[i]);
        scale_and_rotate(values[c], gains[c], column(c), z[c]);
      }
      UNROLL for (int c = 0; c < TOGETHER; c++) store_in_order(to, column(c), CODE_PITCH, z[c], 1);
    }
  }
};
