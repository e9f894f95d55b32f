// Turning each whole block of 64 columns by the Hadamard matrix H[i][j] = (-1)^popcount(i & j) / 8.
//
// H is one sum and difference for each of the six bits of a column's number, in any order. A thread holds neighbouring
// columns, and the next thread those that follow. Bits that lie across threads take a shuffle each. For 16-bit types
// one tensor-core product can do four bits instead: it mixes 4 values in each of 4 threads. Every thread of the warp
// must take part.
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

// The pair of the thread whose number differs from this one's in the bit `lane`.
DEVICE Pair pair_from(int lane, Pair own) {
#if DTYPE == FLOAT32
  return {__shfl_xor_sync(~0u, own.x, lane), __shfl_xor_sync(~0u, own.y, lane)};
#else
  return __shfl_xor_sync(~0u, own, lane);
#endif
}

// The bit within a pair, and the division by 8, which comes first so that no sum overflows early.
DEVICE Pair first_butterfly(Pair z) {
#if DTYPE == FLOAT32
  return {(z.x + z.y) / 8, (z.x - z.y) / 8};
#else
  return multiply_add(both<1>(z), pack(0.125f, -0.125f), times(both<0>(z), pack(0.125f, 0.125f)));
#endif
}

template <int COUNT>
DEVICE void rotate_by_shuffles(Pair (&z)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) z[i] = first_butterfly(z[i]);
  butterflies<1>(z);
  UNROLL for (int lane = 1; 2 * COUNT * lane < ROTATED_BLOCK; lane *= 2)
    UNROLL for (int i = 0; i < COUNT; i++) z[i] = multiply_add(z[i], threadIdx.x & lane ? MINUS_ONE : ONE, pair_from(lane, z[i]));
}

#if DTYPE == FLOAT32
template <int COUNT>
DEVICE void rotate(Pair (&z)[COUNT]) {
  rotate_by_shuffles(z);
}
#else
// This thread's two entries of the matrix that mixes a pair's two values and LANES neighbouring threads.
template <int LANES>
DEVICE Pair mixing_entries() {
  const int k = threadIdx.x % 4 * 2, n = threadIdx.x % 32 / 4;
  const float size = LANES == 2 && (k ^ n) & 4 ? 0 : 0.125f;
  auto entry = [&](int row) { return __popc(row & n & 2 * LANES - 1) % 2 ? -size : size; };
  return pack(entry(k), entry(k + 1));
}

// Adds z[0..3], mixed by these entries and over pairs 0 and 1 (or 2 and 3), to `sums`.
DEVICE void mix(const Pair* z, Pair h, u32 (&sums)[2][4]) {
  UNROLL for (int t = 0; t < 2; t++) mma<UNROUNDED>(sums[t], z[0], z[2], z[1], z[3], h, t ? h ^ MINUS_ZERO : h);
}

// A thread has 16 or 32 columns. The tensor cores can give their sums in fp16, but not in bf16.
template <int COUNT>
DEVICE void rotate(Pair (&z)[COUNT]) {
  const Pair h = mixing_entries<32 / COUNT>();
  UNROLL for (int first = 0; first < COUNT; first += 4) {
    Pair* four = z + first;
#if DTYPE == FLOAT16
    const uint2 sums = mma_to_halves(four[0], four[2], four[1], four[3], h, h);
    const uint2 differences = mma_to_halves(four[0], four[2], four[1], four[3], h, h ^ MINUS_ZERO);
    four[0] = sums.x, four[1] = differences.x, four[2] = sums.y, four[3] = differences.y;
#else
    u32 sums[2][4] = {};
    mix(four, h, sums);
    UNROLL for (int i = 0; i < 4; i++)
      four[i] = pack(__uint_as_float(sums[i % 2][i / 2 * 2]), __uint_as_float(sums[i % 2][i / 2 * 2 + 1]));
#endif
  }
  butterflies<2>(z);
}
#endif

// A thread has 8 columns. In a launch that has no other use for the tensor cores, shuffles are sooner done. But bf16
// has too few bits to be rounded at every step.
DEVICE void rotate_eight(Eight z, float (&turned)[8]) {
#if DTYPE == BFLOAT16
  u32 sums[2][4] = {};
  Pair theirs[4];  // The other half of the block is four threads away.
  UNROLL for (int i = 0; i < 4; i++) theirs[i] = pair_from(4, z.pair[i]);
  UNROLL for (int i = 0; i < 4; i++) z.pair[i] ^= threadIdx.x & 4 ? MINUS_ZERO : 0;
  mix(z.pair, mixing_entries<4>(), sums), mix(theirs, mixing_entries<4>(), sums);
  UNROLL for (int j = 0; j < 8; j++) turned[j] = __uint_as_float(sums[j / 2 % 2][j / 4 * 2 + j % 2]);
  butterflies<4>(turned);
#else
  rotate_by_shuffles(z.pair);
  UNROLL for (int j = 0; j < 8; j++) turned[j] = value_of(z, j);
#endif
}
