// The names of all prologues, and the activation functions among them.
#pragma once
#include "common.cuh"

#define PLAIN 0
#define RMS_NORM 1
#define LAYER_NORM 2
#define GELU 3
#define GELU_TANH 4
#define RELU 5
#define SILU 6
#define ADA_LAYER_NORM 7  // Each sequence has its own scale and shift.
#define RELU_SQUARED 8
#define CLAMPED_SILU 9  // g * sigmoid(alpha * g) * (u + beta), where g is at most the limit, and u within it of 0

// Each smooth activation is x * (1 + tanh(u)) / 2 for some u. For GELU, u is a fit that keeps within 3e-5 of it.
template <int KIND>
DEVICE float activation(float x, float alpha = 1) {
  if (KIND == RELU) return x < 0 ? 0 : x;  // NaN stays NaN
  if (KIND == RELU_SQUARED) return x < 0 ? 0 : x * x;
  const float half = 0.5f * x, square = fminf(x * x, 49);
  float u = half * alpha;  // SILU
  if (KIND == GELU) u = x * fmaf(fmaf(square, -3.63443444e-4f, 3.70713070e-2f), square, 0.797442723f);
  if (KIND == GELU_TANH) u = x * fmaf(x * x, 0.035677408f, 0.797884561f);
  asm("tanh.approx.f32 %0, %0;" : "+f"(u));
  return fmaf(half, u, half);
}

// Return the activations of two values, times their `factors` if they are gates.
template <int KIND, bool ARE_GATES>
DEVICE Pair activated(Pair values, Pair factors) {
  const float2 x = unpack(values), factor = ARE_GATES ? unpack(factors) : float2{1, 1};
  return pack(activation<KIND>(x.x) * factor.x, activation<KIND>(x.y) * factor.y);
}
