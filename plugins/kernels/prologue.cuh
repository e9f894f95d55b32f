// The work that is fused in front of a layer: a norm with the Add before it, or an activation function.
// Values are rounded to the layer's type wherever the unfused graph would have stored them.
#pragma once
#include "common.cuh"

#define PLAIN 0
#define RMS_NORM 1
#define LAYER_NORM 2
#define GELU 3
#define GELU_TANH 4
#define SWIGLU 5

constexpr bool NORM = PROLOGUE == RMS_NORM || PROLOGUE == LAYER_NORM;
constexpr bool TWO_INPUTS = ADD || PROLOGUE == SWIGLU;  // x and the addend, or the gate and what it multiplies

DEVICE float rounded(float value) { return widen(narrow(value)); }
DEVICE float times_sigmoid(float value, float of) { return __fdividef(value, 1 + __expf(-of)); }

// The layer's input, or with a norm that norm's input.
DEVICE float combine(float a, float b) {
  if (PROLOGUE == GELU) return rounded(0.5f * a * (1 + erff(a * 0.70710678f)));
  if (PROLOGUE == GELU_TANH) return rounded(times_sigmoid(a, a * fmaf(a * a, 0.071354816f, 1.5957691f)));
  if (PROLOGUE == SWIGLU) return rounded(times_sigmoid(a, a) * b);
  return ADD ? rounded(a + b) : a;
}

struct Moments {
  float mean, inverse_deviation;

  DEVICE float normalize(float value, float gamma, float beta) const {
    return rounded(PROLOGUE == LAYER_NORM ? fmaf((value - mean) * inverse_deviation, gamma, beta)
                                          : value * inverse_deviation * gamma);
  }
};
