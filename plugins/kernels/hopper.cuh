// Hopper's asynchronous units: barriers in shared memory, the tensor copy engine (TMA) and warpgroup products.
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

DEVICE void cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void barrier_arrive_in(u32 barrier, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 phase) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(barrier), "r"(phase) : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// With several RECEIVERS, the box lands at the same address in each block of `mask`.
template <int RECEIVERS>
DEVICE void load_box(u32 to, const TensorMap& map, int byte, int row, u32 barrier, u16 mask) {
#define LOAD_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if (RECEIVERS == 1)
    asm volatile(LOAD_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier)
                 : "memory");
  else
    asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(byte), "r"(row), "r"(barrier), "h"(mask) : "memory");
}

DEVICE void store_box(const TensorMap& map, int byte, int row, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(byte), "r"(row), "r"(from) : "memory");
}

template <int UNREAD>
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(UNREAD) : "memory"); }

// Rows of 128 bytes with the 128-byte swizzle, in groups of 8 that are 1,024 bytes apart.
DEVICE u64 matrix_at(u32 address) { return 0x4000004000010000ull | (address & 0x3ffff) >> 4; }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int RUNNING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory"); }

// 64 x BN over 32 bytes of K. The launcher spells out the operand lists, which have an entry for every accumulator.
#define WGMMA(types, options)                                                                                   \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " WGMMA_FLAG ", 0; wgmma.mma_async.sync.aligned." WGMMA_SHAPE \
               types " " WGMMA_OPERANDS ", add" options ";}" : WGMMA_SUMS : "l"(a), "l"(b), "r"((int)add))

template <int FORMAT>
DEVICE void wgmma(u32 (&sums)[BN / 2], u64 a, u64 b, bool add) {
  if constexpr (FORMAT == INT8) WGMMA("k32.s32.s8.s8", "");
  else if constexpr (FORMAT == E4M3) WGMMA("k32.f32.e4m3.e4m3", ", 1, 1");
  else if constexpr (DTYPE == FLOAT32) WGMMA("k8.f32.tf32.tf32", ", 1, 1");
  else WGMMA("k16.f32." OPERAND "." OPERAND, ", 1, 1, 0, 0");
}
