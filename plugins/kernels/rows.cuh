// Reading and writing eight neighbouring values of a row, for the kernels at a model's two ends.
#pragma once
#include "common.cuh"

PARAMETER(WIDTH);  // the values in a row
static_assert(WIDTH % 8 == 0, "a row is made of eights");

struct Floats {
  float v[8];
};

DEVICE Floats read_floats(const float* from) {
  const float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

DEVICE Floats read_widened(const T* from) {
  const Eight eight = *(const Eight*)from;
  Floats r;
  UNROLL for (int j = 0; j < 8; j++) r.v[j] = value_of(eight, j);
  return r;
}

// Writes to each of the outputs that the op has. The other is null.
DEVICE void write_results(T* y, float* wide, i64 at, const Floats& r) {
  if (y) *(Eight*)(y + at) = packed(r.v);
  if (!wide) return;
  ((float4*)(wide + at))[0] = make_float4(r.v[0], r.v[1], r.v[2], r.v[3]);
  ((float4*)(wide + at))[1] = make_float4(r.v[4], r.v[5], r.v[6], r.v[7]);
}

// The row that an index names among so many, as in a Gather, or -1 if there is none.
DEVICE i64 row_named(i64 index, i64 rows) { return index < -rows || index >= rows ? -1 : index + (index < 0) * rows; }
