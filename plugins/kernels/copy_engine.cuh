// Hopper's tensor copy engine (TMA), and barriers across a cluster.
#pragma once
#include "barriers.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

DEVICE void cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// A meeting after which each block sees what the others have stored in its shared memory.
DEVICE void cluster_hand_over() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Four words, to this address in the block of that rank.
DEVICE void store_in(u32 address, int rank, const u32* four) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(four[0]), "r"(four[1]),
               "r"(four[2]), "r"(four[3])
               : "memory");
}

// The same, and their 16 bytes count toward what the barrier at that address there expects. No fence is needed.
DEVICE void send_to(u32 address, int rank, float4 four, u32 barrier) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w), "r"(barrier)
      : "memory");
}

// After a barrier is initialized, and before other blocks of the cluster or the copy engine use it.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// After ordinary stores to shared memory that the copy engine or the tensor cores touch next.
DEVICE void publish_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_arrive_in(u32 barrier, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One arrival for this warp, at this barrier in each of the BLOCKS that fill a buffer together.
template <int BLOCKS>
DEVICE void barrier_arrive_in_each(u32 barrier, int lane) {
  if (BLOCKS == 1 && lane == 0) barrier_arrive(barrier);
  if (BLOCKS > 1 && lane < BLOCKS) barrier_arrive_in(barrier, lane);
}

// Return true in one thread of a whole warp, always the same. The assembler then knows that the thread is alone, and
// keeps TMA's operands in uniform registers. Under `lane == 0` it wraps each copy in a loop over the lanes.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// What L2 does with the lines that a copy reads. A stream that is evicted first leaves the activations and the kernels'
// code in place.
constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;

// Weights are such a stream where only one or two tiles of tokens read them, which they do at the same time.
DEVICE u64 weight_policy(int token_tiles) {
  return token_tiles <= 2 ? EVICT_FIRST : EVICT_NORMAL;
}

#define LOAD(rank) "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

// With several RECEIVERS, the box lands at the same address in each block of the cluster.
template <int RECEIVERS>
DEVICE void load_box(u32 to, const TensorMap& map, int byte, int row, u32 barrier, u64 policy = EVICT_NORMAL) {
  if (RECEIVERS == 1)
    asm volatile(LOAD("2d") ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(byte), "r"(row),
                 "r"(barrier), "l"(policy)
                 : "memory");
  else
    asm volatile(LOAD("2d") ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
                 "l"(&map), "r"(byte), "r"(row), "r"(barrier), "h"((u16)((1 << RECEIVERS) - 1)), "l"(policy)
                 : "memory");
}

// From a map with two more dimensions.
DEVICE void load_box(u32 to, const TensorMap& map, int byte, int row, int2 outer, u32 barrier,
                     u64 policy = EVICT_NORMAL) {
  asm volatile(LOAD("4d") ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to), "l"(&map), "r"(byte),
               "r"(row), "r"(outer.x), "r"(outer.y), "r"(barrier), "l"(policy)
               : "memory");
}

// Into L2.
DEVICE void prefetch_box(const TensorMap& map, int byte, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(byte), "r"(row));
}

DEVICE void store_box(const TensorMap& map, int byte, int row, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;" ::"l"(
          &map),
      "r"(byte), "r"(row), "r"(from)
      : "memory");
}

template <int UNREAD>
DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(UNREAD) : "memory");
}
