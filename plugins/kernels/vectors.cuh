// Vectors that differ from sequence to sequence: adaLN's scale and shift, and the gate on a layer's result.
#pragma once
#include "common.cuh"

struct Vectors {
  const T* first;  // that of the first sequence
  int pitch, sequence_length;

  DEVICE const T* of_token(int row) const { return first + (i64)((u32)row / (u32)sequence_length) * pitch; }
};
