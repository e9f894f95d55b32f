// One warp's 16 x 8 product over 32 bytes of K. Every operand type has the same layout in bytes.
#pragma once
#include "common.cuh"

#define MMA(shape_and_types)                                                                                 \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])                                               \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

// The sums are int32 for INT8, and otherwise the bits of floats.
template <int FORMAT>
DEVICE void mma(u32 (&sum)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (FORMAT == INT8)
    MMA("m16n8k32.row.col.s32.s8.s8.s32");
  else if constexpr (FORMAT == E4M3)
    MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
  else if constexpr (DTYPE == FLOAT32)
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  else
    MMA("m16n8k16.row.col.f32." OPERAND "." OPERAND ".f32");
}

// The product alone, of fp16 operands, rounded to fp16: two neighbours in row lane / 4, and two in the row 8 further.
DEVICE uint2 mma_to_halves(u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  uint2 r;
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%8, %8};"
      : "=r"(r.x), "=r"(r.y)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(0));
  return r;
}

#define LOAD_MATRICES(order)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                            \
               : "r"(address)                                                              \
               : "memory")

// Four matrices of 8 rows of 16 bytes. Each lane names one row.
template <bool TRANSPOSED = false>
DEVICE void load_matrices(u32 (&r)[4], u32 address) {
  if constexpr (TRANSPOSED)
    LOAD_MATRICES(".trans");
  else
    LOAD_MATRICES("");
}
