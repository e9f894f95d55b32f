// Turning each whole block of 64 columns by the Hadamard matrix H[i][j] = (-1)^popcount(i & j) / 8.
//
// H is one sum and difference for each of the six bits of a column's number, in any order. A thread holds neighbouring
// columns, and the next thread those that follow. For 16-bit types one tensor-core product does four of the bits: it
// mixes 4 values in each of 4 threads. Every thread of the warp must take part.
#pragma once
#include "mma.cuh"

constexpr int ROTATED_BLOCK = 64;

// The bit STRIDE of the index, within one thread.
template <int STRIDE, int COUNT, typename Value>
DEVICE void butterflies(Value (&v)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) {
    if (i & STRIDE) continue;
    const Value low = v[i], high = v[i + STRIDE];
    v[i] = plus(low, high), v[i + STRIDE] = minus(low, high);
  }
  if constexpr (2 * STRIDE < COUNT) butterflies<2 * STRIDE>(v);
}

#if DTYPE == FLOAT32
template <int COUNT>
DEVICE void rotate(Pair (&z)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) z[i] = {(z[i].x + z[i].y) / 8, (z[i].x - z[i].y) / 8};
  butterflies<1>(z);
  UNROLL for (int lane = 1; 2 * COUNT * lane < ROTATED_BLOCK; lane *= 2)
    UNROLL for (int i = 0; i < COUNT; i++) {
      const Pair theirs = {__shfl_xor_sync(~0u, z[i].x, lane), __shfl_xor_sync(~0u, z[i].y, lane)};
      z[i] = threadIdx.x & lane ? minus(theirs, z[i]) : plus(theirs, z[i]);
    }
}

DEVICE void rotate_eight(Eight z, float (&turned)[8]) {
  rotate(z.pair);
  UNROLL for (int j = 0; j < 8; j++) turned[j] = value_of(z, j);
}
#else
// Adds z[0..3] * H to `sums`, over a pair's two values, pairs 0 and 1 (or 2 and 3), and LANES neighbouring threads.
template <int LANES>
DEVICE void mix(const Pair* z, u32 (&sums)[2][4]) {
  const int k = threadIdx.x % 4 * 2, n = threadIdx.x % 32 / 4;
  const float size = LANES == 2 && (k ^ n) & 4 ? 0 : 0.125f;
  auto entry = [&](int row) { return __popc(row & n & 2 * LANES - 1) % 2 ? -size : size; };
  const Pair h = pack(entry(k), entry(k + 1));
  UNROLL for (int t = 0; t < 2; t++) mma<UNROUNDED>(sums[t], z[0], z[2], z[1], z[3], h, t ? h ^ 0x80008000 : h);
}

// A thread has 16 or 32 columns.
template <int COUNT>
DEVICE void rotate(Pair (&z)[COUNT]) {
  UNROLL for (int first = 0; first < COUNT; first += 4) {
    u32 sums[2][4] = {};
    mix<32 / COUNT>(z + first, sums);
    UNROLL for (int i = 0; i < 4; i++)
      z[first + i] = pack(__uint_as_float(sums[i % 2][i / 2 * 2]), __uint_as_float(sums[i % 2][i / 2 * 2 + 1]));
  }
  butterflies<2>(z);
}

// A thread has 8 columns, so the other half of its block is four threads away.
DEVICE void rotate_eight(Eight z, float (&turned)[8]) {
  u32 sums[2][4] = {};
  Pair theirs[4];
  UNROLL for (int i = 0; i < 4; i++) theirs[i] = __shfl_xor_sync(~0u, z.pair[i], 4);
  UNROLL for (int i = 0; i < 4; i++) z.pair[i] ^= threadIdx.x & 4 ? 0x80008000 : 0;
  mix<4>(z.pair, sums), mix<4>(theirs, sums);
  UNROLL for (int j = 0; j < 8; j++) turned[j] = __uint_as_float(sums[j / 2 % 2][j / 4 * 2 + j % 2]);
  butterflies<4>(turned);
}
#endif
