// The work that is fused in front of a layer: a norm with the Add before it, or an activation function.
// Values are rounded to the layer's type wherever the unfused graph would have stored them.
#pragma once
#include "activations.cuh"

PARAMETER(PROLOGUE);       // one of the names in activations.cuh
PARAMETER(ADD);            // whether an addend joins x first
PARAMETER(NORMED_ADDEND);  // whether it gets an RMSNorm before that
PARAMETER(LEAD);           // the first columns, which come from another tensor and skip the activation
PARAMETER(GATED);          // whether x holds a gate, and then what the gate's activation multiplies

#if PROLOGUE == CLAMPED_SILU
PARAMETER(CLAMP_ALPHA);
PARAMETER(CLAMP_BETA);
PARAMETER(CLAMP_LIMIT);
#endif

constexpr bool MODULATED = PROLOGUE == ADA_LAYER_NORM, CENTRED = PROLOGUE == LAYER_NORM || MODULATED;
constexpr bool NORM = PROLOGUE == RMS_NORM || CENTRED;
constexpr bool TWO_INPUTS = ADD || GATED;  // x and the addend, or the gate and what it multiplies

// The layer's input, or with a norm that norm's input. An addend with a norm of its own joins later.
DEVICE Pair combine(Pair first, Pair second) {
  if (NORM || PROLOGUE == PLAIN) return ADD && !NORMED_ADDEND ? plus(first, second) : first;
#if PROLOGUE == CLAMPED_SILU
  auto product = [](float gate, float x) {
    x = fabsf(x) > CLAMP_LIMIT ? copysignf(CLAMP_LIMIT, x) : x;
    return activation<SILU>(gate > CLAMP_LIMIT ? CLAMP_LIMIT : gate, CLAMP_ALPHA) * (float)(x + CLAMP_BETA);
  };
  return pack(product(unpack(first).x, unpack(second).x), product(unpack(first).y, unpack(second).y));
#else
  return activated<PROLOGUE, GATED>(first, second);
#endif
}

struct Moments {
  float mean, inverse_deviation;

  DEVICE Pair normalize(Pair values, float2 scale, float2 shift) const {
    const float2 x = unpack(values);
    return pack(fmaf((x.x - mean) * inverse_deviation, scale.x, shift.x),
                fmaf((x.y - mean) * inverse_deviation, scale.y, shift.y));
  }
};
