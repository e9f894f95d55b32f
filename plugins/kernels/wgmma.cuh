// Hopper's warpgroup products: 64 rows by N columns over 32 bytes of K, with N / 2 accumulators a thread.
#pragma once
#include "common.cuh"

// Rows of BYTES bytes with the swizzle of that width, in groups of 8. A transposed operand that is wider than one such
// row goes on `next` bytes further.
template <int BYTES = 128>
DEVICE u64 matrix_at(u32 address, u32 next = 16) {
  constexpr u64 SWIZZLE = BYTES == 128 ? 1 : BYTES == 64 ? 2 : 3;
  return SWIZZLE << 62 | (u64)(BYTES / 2) << 32 | (next >> 4 << 16) + ((address & 0x3ffff) >> 4);
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int RUNNING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// A block of CONSUMERS threads that multiply, and then those that feed them, which are one warp. But where a consumer
// needs TAKEN registers, more than an even share, they are a whole warpgroup, whose threads have only KEPT each.
template <int CONSUMERS, int TAKEN, int KEPT>
struct RolesOf {
  static constexpr int ALL = CONSUMERS + (TAKEN ? 128 : 32), EVEN_SHARE = 65536 / ALL / 8 * 8;
  static_assert(CONSUMERS % 128 == 0 && ALL <= 1024, "consumers are whole warpgroups of one block");
  static_assert(!TAKEN || CONSUMERS * TAKEN + 128 * KEPT <= ALL * EVEN_SHARE,
                "consumers would wait for registers that the block doesn't have");

  DEVICE static void become_producer() {
    if constexpr (TAKEN > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT));
  }
  DEVICE static void become_consumer() {
    if constexpr (TAKEN > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TAKEN));
  }
};

// Keeps the compiler from moving uses of these registers across this point.
template <int COUNT>
DEVICE void pin(u32 (&registers)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

// One product into `sums`. Its `form` is a parameter that wgmma.py spells out, with the four parts below. The last
// arguments are the first operand (a descriptor, or FOUR registers), the second one's descriptor, and whether to add.
#define SHAPE_OF(shape, ...) shape
#define OPERANDS_OF(shape, operands, ...) operands
#define FLAG_OF(shape, operands, flag, ...) flag
#define SUMS_OF(shape, operands, flag, ...) __VA_ARGS__
#define WGMMA(form, types, options, ...)                                                                          \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " FLAG_OF form ", 0; wgmma.mma_async.sync.aligned." SHAPE_OF form \
               types " " OPERANDS_OF form ", add" options ";}" : SUMS_OF form : __VA_ARGS__)
#define FOUR(registers) "r"((registers)[0]), "r"((registers)[1]), "r"((registers)[2]), "r"((registers)[3])
#define FLOATS "k16.f32." OPERAND "." OPERAND
