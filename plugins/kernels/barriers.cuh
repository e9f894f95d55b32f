// Barriers in shared memory, through which the threads that fill buffers and those that read them hand them over.
#pragma once
#include "common.cuh"

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Once this thread's cp.async copies have landed. Without .noinc it takes a second arrival, which synccheck rejects.
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define BARRIER_POLL "try_wait"
#else
#define BARRIER_POLL "test_wait"
#endif

// Repeats `poll`, a piece of PTX, until it sets the predicate `done`. A wait that goes on for about ten seconds traps,
// which ends the kernel and gives the host an error.
//
// Time is counted in flips of the clock's top bit, which come a second or more apart. So however long another process
// or a debugger holds the GPU, that counts as one flip at most. The first poll usually succeeds, and so stands alone.
#define POLL_OR_TRAP(poll)                                                                    \
  "{.reg .pred done, patient; .reg .b32 flips, bit;" poll                                     \
  "@done bra end; mov.b32 flips, 0;"                                                          \
  "again:" poll                                                                               \
  "@done bra end;"                                                                            \
  "mov.u32 bit, %%clock; shr.u32 bit, bit, 31; xor.b32 bit, bit, flips; and.b32 bit, bit, 1;" \
  "add.u32 flips, flips, bit; setp.lt.u32 patient, flips, 10; @patient bra again; trap; end:}"

DEVICE void barrier_wait(u32 barrier, u32 phase) {
  asm volatile(POLL_OR_TRAP("mbarrier." BARRIER_POLL ".parity.shared.b64 done, [%0], %1;")::"r"(barrier), "r"(phase)
               : "memory");
}

// Waits until other blocks have raised a counter in global memory to `least`.
DEVICE void counter_wait(const int* counter, int least) {
  asm volatile(POLL_OR_TRAP("ld.acquire.gpu.s32 bit, [%0]; setp.ge.s32 done, bit, %1;")::"l"(counter), "r"(least)
               : "memory");
}

// A signal from one block to another, in global memory that nobody has cleared. No data that lay there will be this
// number, and the block that takes the signal removes it.
constexpr u64 SIGNAL = 0x7fd1a5c37fe96b4d;

DEVICE void give_signal(u64* word) { asm volatile("st.release.gpu.b64 [%0], %1;" ::"l"(word), "l"(SIGNAL) : "memory"); }

DEVICE void take_signal(u64* word) {
  asm volatile(POLL_OR_TRAP("{.reg .b64 seen; ld.acquire.gpu.b64 seen, [%0]; setp.eq.b64 done, seen, %1;}")::"l"(word),
               "l"(SIGNAL)
               : "memory");
  *word = 0;
}

// A place in a ring of COUNT buffers. Each has two barriers: full, then empty.
template <int COUNT, int BYTES>
struct RingOf {
  static_assert(COUNT >= 1, "shared memory holds no buffer");
  u32 buffers, barriers, stage = 0, phase = 0;

  DEVICE u32 data() const { return buffers + stage * BYTES; }
  DEVICE u32 full() const { return barriers + 16 * stage; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void wait_until_full() const { barrier_wait(full(), phase); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), phase ^ 1); }
  DEVICE void advance() {
    if (++stage == COUNT) stage = 0, phase ^= 1;
  }
  DEVICE void init(int fillers, int readers) const {
    for (RingOf r = *this; !r.phase; r.advance()) barrier_init(r.full(), fillers), barrier_init(r.empty(), readers);
  }
};

// A barrier for some of a block's warps.
DEVICE void meet(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// The same for warps that come to it at different instructions, which `bar` forbids.
DEVICE void meet_from_anywhere(int number, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
