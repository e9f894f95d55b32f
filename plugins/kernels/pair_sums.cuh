// The weighted sum of a mixture: y[t] = sum over j of shares[t, j] * results[row of pair (t, j)].
//
// It is taken in fp32 and always in that order. So the bits are the same whichever block takes it: one of sum_pairs.cu,
// or, within the second layer's product, the last one to finish some channels of a token's pairs.
#pragma once
#include "barriers.cuh"
#include "experts.cuh"

PARAMETER(TOP_K);

// A piece is one block's channels of a row of the results.
struct Piece {
  int pair, first_channel;  // A row of padding has the pair -1.
};

struct PairSums {
  const T *results, *shares;
  const int* sorted_row;  // of each pair, or null where the pairs aren't sorted
  T* y;
  int* finished;  // [tokens][pieces across] counts the pairs that are ready. An earlier launch clears it.

  // Eight columns of one token. WHOLE says that `width` is a multiple of 8, and WAITS that the launch before may still
  // be writing the results.
  template <bool WHOLE, bool WAITS>
  DEVICE void sum_eight(int token, int column, int width) const {
    constexpr int AT_ONCE = 8;
    float total[8] = {};
    _Pragma("unroll 1") for (int done = 0, pair = token * TOP_K; done < TOP_K; done += AT_ONCE, pair += AT_ONCE) {
      int rows[AT_ONCE];
      T factors[AT_ONCE];
      Eight terms[AT_ONCE];
#define EACH_TERM UNROLL for (int j = 0; j < AT_ONCE; j++) if (done + j < TOP_K)
      EACH_TERM rows[j] = sorted_row ? sorted_row[pair + j] : pair + j, factors[j] = shares[pair + j];
      if (WAITS) wait_for_inputs(), let_next_launch_start();
      EACH_TERM terms[j] = fetch_eight<WHOLE, true>(results + (i64)rows[j] * width, column, width);
      EACH_TERM
      UNROLL for (int i = 0; i < 8; i++) total[i] = fmaf(widen(factors[j]), value_of(terms[j], i), total[i]);
    }
    T* to = y + (i64)token * width + column;
    if (WHOLE) *(Eight*)to = packed(total);
    UNROLL for (int i = 0; i < 8; i++) if (!WHOLE && column + i < width) to[i] = narrow(total[i]);
  }

  // The first TEAM threads of a block call this once they have stored `count` pieces of BREADTH channels, which
  // `piece(i)` names. They sum those that were their token's last, so no block waits for another. `room` is shared
  // memory that they are done with, for TEAM + 1 pieces.
  template <int TEAM, int BREADTH, typename Name>
  DEVICE void sum_finished(u32 room, int width, int count, Name piece) const {
    constexpr int BARRIER = 15;
    Piece* lasts = (Piece*)&unit_at(room);
    int& found = lasts[TEAM].pair;
    _Pragma("unroll 1") for (int first = 0; first < count; first += TEAM) {
      const Piece own = first + threadIdx.x < count ? piece(first + threadIdx.x) : Piece{-1, 0};
      meet(BARRIER, TEAM);
      if (threadIdx.x == 0) found = 0;
      const bool is_last = own.pair >= 0 && count_in(own, ceil_div(width, BREADTH), BREADTH) == TOP_K - 1;
      meet(BARRIER, TEAM);
      if (is_last) lasts[atomicAdd(&found, 1)] = own;
      meet(BARRIER, TEAM);
      _Pragma("unroll 1") for (u32 i = 8 * threadIdx.x; i < found * BREADTH; i += 8 * TEAM) {
        const Piece last = lasts[i / BREADTH];
        const int column = last.first_channel + i % BREADTH;
        if (column < width) sum_eight<true, false>(last.pair / TOP_K, column, width);
      }
    }
  }

  // Returns how many of the token's pairs were ready before. The barriers around this extend its order to the team.
  DEVICE int count_in(Piece piece, int across, int breadth) const {
    int before;
    asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;"
                 : "=r"(before)
                 : "l"(finished + (i64)(piece.pair / TOP_K) * across + piece.first_channel / breadth)
                 : "memory");
    return before;
  }
};
