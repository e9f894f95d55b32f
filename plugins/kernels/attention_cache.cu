// The launch before attention over a cache. It applies RoPE to the new queries and keys, gives the
// queries a row for each head, and puts the keys and values into the cache. A thread moves 8 values.
//
// A cache that is not updated in place gets its other rows too: the past ones, and zeros after the new ones.
//
// A sequence that would run past the cache or the rotary tables leaves the cache as it was. Its queries become NaN, and
// so do its results. That is all that a kernel can do, since the host doesn't wait for it.
#include "rope.cuh"

PARAMETER(HEADS);
PARAMETER(KV_HEADS);
PARAMETER(THREADS);

struct Params {
  const T *qkv, *past_key, *past_value, *cos, *sin;
  const int* last_positions;
  T *q, *present_key, *present_value;
  int batch, tokens, past, keys, room, copies;  // Positions below `room` have a row in the cache and in the tables.
};

constexpr int UNITS = HEAD / 8, ALL_HEADS = HEADS + 2 * KV_HEADS;

constexpr Needs NEEDS_OF_append = {THREADS};

// For a sequence that has no room, this is the row after the last.
DEVICE int first_new_position(const Params& p, i64 sequence) {
  const int last = p.last_positions[sequence];
  return last < p.room ? cached_keys(last, p.tokens, p.keys) - p.tokens : p.keys;
}

// These tables have one entry for each pair of values.
DEVICE Eight with_rope(const Params& p, const T* head, int column, int position) {
  const Eight own = *(const Eight*)(head + column);
  if (column >= ROTARY_SIZE) return own;
  const i64 at = (i64)position * HALF + (INTERLEAVED ? column / 16 * 8 : min(column, partner_column(column)));
  auto entries = [=](const T* table) {
    return [=, eight = *(const Eight*)(table + at)](int j) {
      return !INTERLEAVED ? value_of(eight, j) : column % 16 ? value_of(eight, 4 + j / 2) : value_of(eight, j / 2);
    };
  };
  const Eight partners = *(const Eight*)(head + partner_column(column));
  return apply_rope(column, values_of(own), values_of(partners), entries(p.cos), entries(p.sin));
}

// `row` counts the heads of all tokens, as they lie in qkv.
DEVICE void place_new(const Params& p, u32 row, int column) {
  const int head = row % ALL_HEADS, token = row / ALL_HEADS % p.tokens;
  const i64 sequence = row / ALL_HEADS / p.tokens;
  const int position = first_new_position(p, sequence) + token;
  const T* from = p.qkv + (i64)row * HEAD;
  const bool is_value = head >= HEADS + KV_HEADS;
  T* to = p.q + ((sequence * HEADS + head) * p.tokens + token) * HEAD;
  if (position >= p.keys) {
    const Pair nan = pack(__uint_as_float(~0u), __uint_as_float(~0u));
    if (head < HEADS) *(Eight*)(to + column) = {nan, nan, nan, nan};
    return;
  }
  if (head >= HEADS)
    to = (is_value ? p.present_value : p.present_key) +
         ((sequence * KV_HEADS + (head - HEADS) % KV_HEADS) * p.keys + position) * HEAD;
  *(Eight*)(to + column) = is_value ? *(const Eight*)(from + column) : with_rope(p, from, column, position);
}

// `row` counts the rows of a present tensor.
DEVICE void copy_past(const Params& p, i64 row, int column) {
  const i64 head = row / p.keys;
  const int position = row % p.keys, first_new = first_new_position(p, head / KV_HEADS);
  if (position >= first_new && position < first_new + p.tokens) return;
  const bool is_past = position < min(first_new, p.past);
  const i64 from = (head * p.past + position) * HEAD + column;
  const Eight key = is_past ? *(const Eight*)(p.past_key + from) : Eight{};
  const Eight value = is_past ? *(const Eight*)(p.past_value + from) : Eight{};
  *(Eight*)(p.present_key + row * HEAD + column) = key;
  *(Eight*)(p.present_value + row * HEAD + column) = value;
}

extern "C" __global__ void __launch_bounds__(THREADS) append(const __grid_constant__ Params p) {
  const i64 first = (i64)blockIdx.x * THREADS + threadIdx.x, step = (i64)gridDim.x * THREADS;
  const i64 new_rows = (i64)p.batch * p.tokens * ALL_HEADS, cache_rows = (i64)p.batch * KV_HEADS * p.keys;
  wait_for_inputs();
  let_next_launch_start();
  for (i64 unit = first; unit < new_rows * UNITS; unit += step) place_new(p, unit / UNITS, unit % UNITS * 8);
  for (i64 unit = first; p.copies && unit < cache_rows * UNITS; unit += step)
    copy_past(p, unit / UNITS, unit % UNITS * 8);
}
