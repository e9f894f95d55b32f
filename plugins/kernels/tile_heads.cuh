// The norm and RoPE of ops/heads.py, for a product's tile that holds whole heads, while it is still in registers.
//
// A thread has two rows, and in each two neighbours of every 8 columns. So it has the partners of its own values, and a
// head's row lies in 4 neighbouring lanes.
#pragma once
#include "rope.cuh"

PARAMETER(CHANGED_COLUMNS);  // those of Q and K

static_assert(BN % HEAD == 0 && ROTARY_SIZE % 32 == 0 && sizeof(T) == 2, "4 lanes load 32 values of a table at once");

// Four neighbouring lanes each have a row of a 4 x 4 matrix, and get a column of it.
DEVICE void transpose_in_quad(u32* four) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2)
    UNROLL for (int low = 0; low < 4; low++) {
      if (low & bit) continue;
      const bool is_high = threadIdx.x & bit;
      const u32 other = __shfl_xor_sync(~0u, is_high ? four[low] : four[low + bit], bit);
      four[low] = is_high ? other : four[low], four[low + bit] = is_high ? four[low + bit] : other;
    }
}

struct TileHeads {
  static constexpr int WORDS = ROTARY_SIZE / 8;
  static constexpr bool HOLDS_BOTH_ROWS = BN / 2 + 4 * WORDS <= 160;  // Otherwise the second waits in L1.
  u32 tables[2][2][WORDS];                                            // for each row, cos and sin of every 8 columns

  DEVICE static const T* start_of(const HeadSteps& steps, int token, bool is_sin) {
    return (is_sin ? steps.sin : steps.cos) + (i64)((u32)token % steps.table_rows) * ROTARY_SIZE;
  }

  // Loads of 16 bytes cost L1 a quarter of what those of the thread's own pairs would.
  DEVICE void load(const HeadSteps& steps, int token, int row) {
    UNROLL for (int i = 0; i < 2 * WORDS; i += 4) {
      u32* to = tables[row][i / WORDS] + i % WORDS;
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(start_of(steps, token + 8 * row, i / WORDS) + 8 * (i % WORDS + threadIdx.x % 4)));
    }
  }

  // `token` is that of the thread's first row. Rows past the last token read the tables from their start again.
  DEVICE void request(const HeadSteps& steps, int token) {
    load(steps, token, 0);
    if (HOLDS_BOTH_ROWS) return load(steps, token, 1);
    const T* part = start_of(steps, token + 8, threadIdx.x & 2) + threadIdx.x % 2 * HALF;
    asm volatile("prefetch.global.L1 [%0];" ::"l"(part));
  }

  // `values` has 4 for every 8 of the tile's columns, which start at `left`. `gamma` has those columns' scales.
  DEVICE void apply(const HeadSteps& steps, int token, int left, const Pair* gamma, float (&values)[BN / 2]) {
    UNROLL for (int row = 0; row < 2; row++) {
      if (row && !HOLDS_BOTH_ROWS) load(steps, token, row);
      UNROLL for (int i = 0; i < 2 * WORDS; i += 4) transpose_in_quad(tables[row][i / WORDS] + i % WORDS);
      UNROLL for (int first = 0; first < BN; first += HEAD) {
        if (left + first >= CHANGED_COLUMNS) break;
        float* head = values + first / 2 + 2 * row;
        if (NORMED) normalize(head, gamma + first / 2 + threadIdx.x % 4, steps.epsilon);
        rotate(head, tables[row][0], tables[row][1]);
      }
    }
  }

  // Here and below, the thread's two values in the columns from 8 * g on are head[4 * g] and the next.
  DEVICE static void normalize(float* head, const Pair* gamma, float epsilon) {
    float squares[2] = {};
    UNROLL for (int i = 0; i < HEAD / 2; i += 4)
      UNROLL for (int j = 0; j < 2; j++) squares[j] = fmaf(head[i + j], head[i + j], squares[j]);
    const float inverse = inverse_deviation<4>(squares[0] + squares[1], epsilon);
    UNROLL for (int i = 0; i < HEAD / 2; i += 4) {
      const float2 scale = unpack(gamma[i]);
      head[i] *= inverse * scale.x, head[i + 1] *= inverse * scale.y;
    }
  }

  DEVICE static void rotate(float* head, const u32* cos, const u32* sin) {
    auto entry = [](const u32* table, int i) { return i % 2 ? unpack(table[i / 2]).y : unpack(table[i / 2]).x; };
    UNROLL for (int pair = 0; pair < ROTARY_SIZE / 8; pair++) {
      const int i = INTERLEAVED ? 2 * pair : pair, j = i + (INTERLEAVED ? 1 : HALF / 4);
      float &first = head[i / 2 * 4 + i % 2], &second = head[j / 2 * 4 + j % 2];
      const float turned = fmaf(first, entry(cos, i), -second * entry(sin, i));
      second = fmaf(second, entry(cos, j), first * entry(sin, j)), first = turned;
    }
  }
};
