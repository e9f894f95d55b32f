// y = table[ids] * scale[ids] * gain + shift + the other tables' rows, as ops/lookup.py defines. A thread makes eight
// values of one token.
#include "rows.cuh"

PARAMETER(IS_INT8);  // whether the first table is, and so has a scale
PARAMETER(TABLES);
PARAMETER(THREADS);

struct Table {
  const void* values;
  const i64* ids;
  i64 rows, id_count;  // Fewer ids than tokens are one sequence's, which all sequences share.
};

struct Params {
  Table tables[TABLES];
  const float *scale, *gain, *shift;
  T* y;
  i64 tokens;
};

constexpr Needs NEEDS_OF_look_up = {THREADS};

DEVICE Floats read_levels(const signed char* from) {
  const uint2 bits = *(const uint2*)from;
  Floats r;
  UNROLL for (int j = 0; j < 8; j++) r.v[j] = (signed char)((j < 4 ? bits.x : bits.y) >> j % 4 * 8);
  return r;
}

extern "C" __global__ void __launch_bounds__(THREADS) look_up(const __grid_constant__ Params p) {
  wait_for_inputs();
  let_next_launch_start();
  const i64 at = 8 * ((i64)blockIdx.x * THREADS + threadIdx.x), token = at / WIDTH;
  const int column = at % WIDTH;
  if (token >= p.tokens) return;
  i64 rows[TABLES];
  UNROLL for (int t = 0; t < TABLES; t++)
    rows[t] = row_named(p.tables[t].ids[(u32)token % (u32)p.tables[t].id_count], p.tables[t].rows);
  const Floats gain = read_floats(p.gain + column);
  Floats y = read_floats(p.shift + column);
  UNROLL for (int t = 0; t < TABLES; t++) {
    if (rows[t] < 0) continue;
    const bool is_int8 = IS_INT8 && t == 0;
    const i64 from = rows[t] * WIDTH + column;
    const void* table = p.tables[t].values;
    const Floats x = is_int8 ? read_levels((const signed char*)table + from) : read_widened((const T*)table + from);
    const float scale = is_int8 ? p.scale[rows[t]] : 1;
    UNROLL for (int j = 0; j < 8; j++) y.v[j] += t ? x.v[j] : x.v[j] * scale * gain.v[j];
  }
  write_results(p.y, nullptr, at, y);
}
