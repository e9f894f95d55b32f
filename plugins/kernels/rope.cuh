// RoPE for the 8 values of a head that start at `column`: own * cos + partner * sin. A value's partner lies half of
// ROTARY_SIZE away, or with INTERLEAVED beside it, and is negated for the first of the two.
#pragma once
#include "common.cuh"

PARAMETER(HEAD);         // the values in a head
PARAMETER(ROTARY_SIZE);  // those of them that RoPE applies to, or 0
PARAMETER(INTERLEAVED);

constexpr int HALF = ROTARY_SIZE / 2;
static_assert(HEAD % 8 == 0 && ROTARY_SIZE % 16 == 0 && ROTARY_SIZE <= HEAD, "a thread's 8 values lie in one half");

// What an RMSNorm multiplies a head by, beside gamma, from the sums of squares of the neighbouring lanes that have it.
template <int LANES_OF_A_HEAD>
DEVICE float inverse_deviation(float squares, float epsilon) {
  UNROLL for (int step = LANES_OF_A_HEAD / 2; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  return rsqrtf(squares * (1.0f / HEAD) + epsilon);
}

// The same from each lane's 8 values.
template <int LANES_OF_A_HEAD>
DEVICE float inverse_deviation(const Eight& own, float epsilon) {
  float squares = 0;
  UNROLL for (int j = 0; j < 8; j++) squares = fmaf(value_of(own, j), value_of(own, j), squares);
  return inverse_deviation<LANES_OF_A_HEAD>(squares, epsilon);
}

// Where the 8 values start that have the partners of these.
DEVICE int partner_column(int column) {
  return INTERLEAVED ? column : column < HALF ? column + HALF : column - HALF;
}

// The other arguments each give value j of eight: those at `column`, those at its partner column, and the tables'.
template <typename Own, typename Partners, typename Cos, typename Sin>
DEVICE Eight apply_rope(int column, Own own, Partners partners, Cos cos, Sin sin) {
  return packed([&](int j) {
    const float other = partners(INTERLEAVED ? j ^ 1 : j) * sin(j);
    return fmaf(own(j), cos(j), (INTERLEAVED ? j % 2 : column >= HALF) ? other : -other);
  });
}

// Eight values, or zeros without reading them.
DEVICE Eight fetch_if(bool wanted, const T* from) { return fetch_eight<true>(from, 0, wanted ? 8 : 0); }

DEVICE auto values_of(const Eight& eight) {
  return [=](int j) { return value_of(eight, j); };
}
