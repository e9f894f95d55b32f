// Attention's two products for one warp's 16 rows and BN keys, with mma.sync. Keys and values lie in shared memory, in
// rows of PITCH bytes.
//
// An INT8 cache is converted in registers. A thread then has 4 neighbouring columns of every 16, in the keys and in the
// results, where it would have two pairs that lie 8 apart.
#pragma once
#include "attention_parts.cuh"
#include "mma.cuh"

constexpr int ROW_BYTES = WIDTH * sizeof(T), KEY_BYTES = ROWS == INT8 || INT8_CACHE ? WIDTH : ROW_BYTES;
static_assert(BN % 16 == 0 && WIDTH % 32 == 0 && WIDTH >= HEAD, "a tile is made of whole products");

template <int COUNT>
DEVICE u32 (&four_of(u32 (&values)[COUNT], int i))[4] {
  return *(u32(*)[4])(values + 4 * i);
}

template <int COUNT>
DEVICE void for_product(u32 (&values)[COUNT]) {
#if DTYPE == FLOAT32
  UNROLL for (int i = 0; i < COUNT; i++) values[i] = __float_as_uint(for_tensor_cores(__uint_as_float(values[i])));
#endif
}

// `query(row)` is where one of the warp's queries lies. Like `k` and `v`, that is an address in shared memory.
template <int PITCH, typename Query>
DEVICE void score(Scores& scores, QueryCodes& codes, Query query, u32 k) {
  const u32 lane = threadIdx.x % 32, keys = k + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 16;
  UNROLL for (int step = 0; step < KEY_BYTES / 32; step++) {
    u32 b[4];
#if INT8_CACHE
    uint2 a[2][2];  // for each 16 columns, in each of the thread's rows
    UNROLL for (int i = 0; i < 4; i++)
      a[i / 2][i % 2] = *(const uint2*)&unit_at(query(lane / 4 + i % 2 * 8) + lane % 4 * 8 + (64 * step + i / 2 * 32));
#else
    u32 a[4];
    if (ROWS == INT8) {
      UNROLL for (int i = 0; i < 4; i++) a[i] = codes[(4 * step + i) % (WIDTH / 8)];
    } else {
      load_matrices(a, query(lane % 16) + lane / 16 * 16 + 32 * step);
      for_product(a);
    }
#endif
    UNROLL for (int j = 0; j < BN / 8; j += 2) {
      load_matrices(b, keys + (8 * j * PITCH + 32 * step));
#if INT8_CACHE
      UNROLL for (int i = 0; i < 4; i++) {
        const auto [upper, lower] = a[i % 2];
        mma<UNROUNDED>(four_of(scores, j + i / 2), upper.x, lower.x, upper.y, lower.y, from_int8(b[i], 0), from_int8(b[i], 1));
      }
#else
      if (ROWS != INT8) for_product(b);
      UNROLL for (int i = 0; i < 2; i++)
        mma<ROWS>(four_of(scores, j + i), a[0], a[1], a[2], a[3], b[2 * i], b[2 * i + 1]);
#endif
    }
  }
}

template <int PITCH>
DEVICE void sum_values(Outputs& outputs, Scores& weights, u32 v) {
  const u32 lane = threadIdx.x % 32;
#if DTYPE == FLOAT32  // a thread's two keys of every eight stand in for the keys lane % 4 and lane % 4 + 4
  for_product(weights);
  UNROLL for (int step = 0; step < BN / 8; step++) {
    const u32* a = weights + 4 * step;
    const u8* rows = (const u8*)&unit_at(v) + (8 * step + lane % 4 * 2) * PITCH + lane / 4 * 4;
    UNROLL for (int j = 0; j < WIDTH / 8; j++) {
      u32 b[2] = {*(const u32*)(rows + 32 * j), *(const u32*)(rows + 32 * j + PITCH)};
      for_product(b);
      mma<UNROUNDED>(four_of(outputs, j), a[0], a[2], a[1], a[3], b[0], b[1]);
    }
  }
#else
  UNROLL for (int step = 0; step < BN / 16; step++) {
    u32 a[4], b[4];
    UNROLL for (int i = 0; i < 4; i++) a[i] = scaled_pair(weights + 8 * step + 2 * i);
    UNROLL for (int unit = 0; unit < WIDTH * CACHED_BYTES / 16; unit += 2) {
      load_matrices<true>(b, v + lane % 16 * PITCH + lane / 16 * 16 + (16 * step * PITCH + 16 * unit));
      UNROLL for (int i = 0; i < 2; i++) {
        if (!INT8_CACHE) mma<UNROUNDED>(four_of(outputs, unit + i), a[0], a[1], a[2], a[3], b[2 * i], b[2 * i + 1]);
        UNROLL for (int odd = 0; INT8_CACHE && odd < 2; odd++)  // A word has two neighbouring columns of two keys.
          mma<UNROUNDED>(four_of(outputs, 2 * (unit + i) + odd), a[0], a[1], a[2], a[3],
                         from_int8(b[2 * i], odd, 2 + odd), from_int8(b[2 * i + 1], odd, 2 + odd));
      }
    }
  }
#endif
}

// After the last block, turns an INT8 cache's even and odd columns into pairs of neighbours.
DEVICE void pair_columns(Outputs& outputs) {
  UNROLL for (int i = 0; INT8_CACHE && i < WIDTH / 2; i += 8)
    UNROLL for (int h = 0; h < 4; h += 2) {
      const u32 third = outputs[i + h + 1];
      outputs[i + h + 1] = outputs[i + h + 4], outputs[i + h + 4] = third;
    }
}
