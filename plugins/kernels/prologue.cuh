// The work that is fused in front of a layer: a norm with the Add before it, or an activation function.
// Values are rounded to the layer's type wherever the unfused graph would have stored them.
#pragma once
#include "common.cuh"

PARAMETER(PROLOGUE);       // one of the names below
PARAMETER(ADD);            // whether an addend joins x first
PARAMETER(NORMED_ADDEND);  // whether it gets an RMSNorm before that
PARAMETER(LEAD);           // the first columns, which come from another tensor and skip the activation
PARAMETER(GATED);          // whether x holds a gate, and then what the gate's activation multiplies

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

#if PROLOGUE == CLAMPED_SILU
PARAMETER(CLAMP_ALPHA);
PARAMETER(CLAMP_BETA);
PARAMETER(CLAMP_LIMIT);
#endif

constexpr bool MODULATED = PROLOGUE == ADA_LAYER_NORM, CENTRED = PROLOGUE == LAYER_NORM || MODULATED;
constexpr bool NORM = PROLOGUE == RMS_NORM || CENTRED;
constexpr bool TWO_INPUTS = ADD || GATED;  // x and the addend, or the gate and what it multiplies

// Each smooth activation is x * (1 + tanh(u)) / 2 for some u. For GELU, u is a fit that keeps within 3e-5 of it.
DEVICE float activation(float x) {
  if (PROLOGUE == RELU) return x < 0 ? 0 : x;  // NaN stays NaN
  if (PROLOGUE == RELU_SQUARED) return x < 0 ? 0 : x * x;
#if PROLOGUE == CLAMPED_SILU
  x = x > CLAMP_LIMIT ? CLAMP_LIMIT : x;
#endif
  const float half = 0.5f * x, square = fminf(x * x, 49);
  float u = half;  // SILU
#if PROLOGUE == CLAMPED_SILU
  u *= CLAMP_ALPHA;
#endif
  if (PROLOGUE == GELU) u = x * fmaf(fmaf(square, -3.63443444e-4f, 3.70713070e-2f), square, 0.797442723f);
  if (PROLOGUE == GELU_TANH) u = x * fmaf(x * x, 0.035677408f, 0.797884561f);
  asm("tanh.approx.f32 %0, %0;" : "+f"(u));
  return fmaf(half, u, half);
}

// What a gate's activation multiplies.
DEVICE float gated(float x) {
#if PROLOGUE == CLAMPED_SILU
  x = (fabsf(x) > CLAMP_LIMIT ? copysignf(CLAMP_LIMIT, x) : x) + CLAMP_BETA;
#endif
  return x;
}

// The layer's input, or with a norm that norm's input. An addend with a norm of its own joins later.
DEVICE Pair combine(Pair first, Pair second) {
  if (NORM || PROLOGUE == PLAIN) return ADD && !NORMED_ADDEND ? plus(first, second) : first;
  const float2 x = unpack(first), factor = GATED ? unpack(second) : float2{1, 1};
  return pack(activation(x.x) * gated(factor.x), activation(x.y) * gated(factor.y));
}

struct Moments {
  float mean, inverse_deviation;

  DEVICE Pair normalize(Pair values, float2 scale, float2 shift) const {
    const float2 x = unpack(values);
    return pack(fmaf((x.x - mean) * inverse_deviation, scale.x, shift.x),
                fmaf((x.y - mean) * inverse_deviation, scale.y, shift.y));
  }
};
