// Hopper's warpgroup products: 64 rows by N columns over 32 bytes of K, with N / 2 accumulators a thread.
#pragma once
#include "common.cuh"

// Rows of WIDTH bytes with the swizzle of that width, in groups of 8. A transposed operand that is wider than one such
// row goes on `next` bytes further.
template <int WIDTH = 128>
DEVICE u64 matrix_at(u32 address, u32 next = 16) {
  constexpr u64 SWIZZLE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3;
  return SWIZZLE << 62 | (u64)(WIDTH / 2) << 32 | (next >> 4 << 16) + ((address & 0x3ffff) >> 4);
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int RUNNING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory"); }

// Keeps the compiler from moving uses of these registers across this point.
template <int COUNT>
DEVICE void pin(u32 (&registers)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

// The launcher spells out the operand lists, which have an entry for every accumulator.
#define WGMMA(types, options)                                                                                   \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " WGMMA_FLAG ", 0; wgmma.mma_async.sync.aligned." WGMMA_SHAPE \
               types " " WGMMA_OPERANDS ", add" options ";}" : WGMMA_SUMS : "l"(a), "l"(b), "r"((int)add))

// a @ b.T, both in shared memory.
template <int FORMAT>
DEVICE void wgmma(u32 (&sums)[BN / 2], u64 a, u64 b, bool add) {
  if constexpr (FORMAT == INT8) WGMMA("k32.s32.s8.s8", "");
  else if constexpr (FORMAT == E4M3) WGMMA("k32.f32.e4m3.e4m3", ", 1, 1");
  else if constexpr (DTYPE == FLOAT32) WGMMA("k8.f32.tf32.tf32", ", 1, 1");
  else WGMMA("k16.f32." OPERAND "." OPERAND, ", 1, 1, 0, 0");
}
