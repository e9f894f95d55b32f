// Stored weights as the tensor cores' operand, converted in registers. The layer is fp16 or bf16.
//
// K goes in spans of 128 columns, of which each of four neighbouring threads holds a share of 32. A product doesn't
// depend on the order of K. So a share is converted in whichever order is cheapest, and the tokens are written in
// that same order. The weights need no shuffling, and the GPU holds them only as they are stored.
//
// Of eight columns, a register of rounded tokens has the even or the odd ones, and one of float tokens two neighbours.
// With 8-bit weights, which need no converting for rounded tokens, the former has four neighbours.
// In a format with OWN_FRAGMENTS the latter has columns j and j + 4. Such a format defines
// own_fragment(stored, step, group), which is given each group as its converted_group(stored) has left it.
#pragma once
#include "codes.cuh"
#include "weights.cuh"

#ifdef HALF_SPANS
PARAMETER(HALF_SPANS);  // If it is set, spans and shares have half as many columns.
static_assert(WEIGHT_BITS == 8 && !GROUPED, "a share is 16 bytes or more, and has one group");
constexpr int SPAN = 64;
#else
constexpr int SPAN = 128;
#endif
constexpr int SPAN_BYTES = SPAN * WEIGHT_BITS / 8, SHARE_COLUMNS = SPAN / 4;
constexpr int STEPS = SPAN / 32 * CODE_BYTES;  // in a span; the tensor cores take 32 bytes of K in each

constexpr float SUM_UNIT = ROWS == UNROUNDED ? LEVEL_UNIT : 1;  // A sum over fragments is the true one over this.

// Eight codes of a token with room for `pitch`. They are two words in each of one or two steps, and the thread that has
// the next share's codes writes the words beside them. The two exchange one word, so that each stores 8 bytes.
DEVICE void store_in_order(u8* codes, int column, int pitch, const float (&v)[8], float factor) {
  const int share = column / SHARE_COLUMNS % 4, first_step = column / 8 % (SHARE_COLUMNS / 8) * CODE_BYTES;
  u8* to = codes + column / SPAN * SPAN * CODE_BYTES + 32 * first_step + share % 2 * 16 + share / 2 * 8;
  UNROLL for (int s = 0; s < CODE_BYTES; s++) {
    u32 words[2];
    UNROLL for (int h = 0; h < 2; h++) {
      const float alternate[4] = {v[h], v[2 + h], v[4 + h], v[6 + h]};
      if (ROWS != UNROUNDED)
        words[h] = four_codes(WEIGHT_BITS == 8 ? v + 4 * h : alternate, factor);
      else
        words[h] = OWN_FRAGMENTS ? pack(v[2 * s + h], v[2 * s + h + 4]) : pack(v[4 * s + 2 * h], v[4 * s + 2 * h + 1]);
    }
    const u32 theirs = __shfl_xor_sync(~0u, share % 2 ? words[0] : words[1], SHARE_COLUMNS / 8);
    if (column < pitch) *(uint2*)(to + 32 * s) = share % 2 ? uint2{theirs, words[1]} : uint2{words[0], theirs};
  }
}

#if !OWN_FRAGMENTS
DEVICE u32 converted_group(u32 stored) { return stored; }
#endif

struct Share {
  uint4 units[SPAN_BYTES / 64];
  u32 group;

  // This thread's two registers of one row, in one step.
  DEVICE uint2 fragment(int step) const {
#if OWN_FRAGMENTS
    return own_fragment(units[0], step, group);
#elif ROWS == UNROUNDED
    constexpr int IN_UNIT = PER_FETCH / 4;
    const uint4& unit = units[step / IN_UNIT];
    return {level_pair(unit, step % IN_UNIT * 2, group), level_pair(unit, step % IN_UNIT * 2 + 1, group)};
#elif WEIGHT_BITS == 8
    return {word(units[step / 2], step % 2 * 2), word(units[step / 2], step % 2 * 2 + 1)};
#else
    const u32 first = four_levels(word(units[0], step), 0, group), second = four_levels(word(units[0], step), 1, group);
    return {permute(first, second, 0x6420), permute(first, second, 0x7531)};
#endif
  }
};

// The groups of this thread's COUNT rows. Four neighbouring threads fetch the next four groups of a row well
// before they are needed, and each passes its own to the other three.
template <int COUNT, int SHIFT>
struct Groups {
  static constexpr int IN_SPAN = GROUPED ? SPAN >> SHIFT : 1, PERIOD = 4 / IN_SPAN;
  const u16* stored;
  int per_row, next, rows[COUNT];
  u32 coming[COUNT], held[COUNT];

  DEVICE Groups(const u16* stored, int k) : stored(stored), per_row(((k - 1) >> SHIFT) + 1) {}

  // `channel(i)` is the number of row i, and must be inside the layer.
  template <typename Channel>
  DEVICE void start(int span, Channel channel) {
    UNROLL for (int i = 0; i < COUNT; i++) rows[i] = channel(i);
    next = span * IN_SPAN + threadIdx.x % 4;
    request();
  }

  DEVICE void request() {
    if (!GROUPED) return;
    UNROLL for (int i = 0; i < COUNT; i++) coming[i] = stored[(i64)rows[i] * per_row + min(next, per_row - 1)];
    next += 4;
  }

  // Call this for each span in turn. `done` counts those since the start.
  DEVICE void give(Share (&shares)[COUNT], u32 done) {
    receive(done), pass(shares, done);
  }

  // Return for how many spans from this one on the groups are then held.
  DEVICE int receive(u32 done) {
    if (GROUPED && done % PERIOD == 0) {
      UNROLL for (int i = 0; i < COUNT; i++) held[i] = converted_group(coming[i]);
      request();
    }
    return GROUPED ? PERIOD - done % PERIOD : 1 << 30;
  }

  DEVICE void pass(Share (&shares)[COUNT], u32 done) const {
    if (!GROUPED) return;
    const int holder = done % PERIOD * IN_SPAN + threadIdx.x % 4 * IN_SPAN / 4;
    UNROLL for (int i = 0; i < COUNT; i++) shares[i].group = __shfl_sync(~0u, held[i], holder, 4);
  }
};
