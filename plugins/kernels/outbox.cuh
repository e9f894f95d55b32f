// One warp's 16 rows of a finished tile of hopper.cu, which leave through shared memory in boxes of BOX columns.
//
// Where only a gated activation reads y, a box can get that ACTIVATION on its way, and half as much then leaves. The
// first half of a tile's channels are gates, and the others what those multiply.
#pragma once
#include "activations.cuh"
#include "copy_engine.cuh"
#include "wgmma.cuh"

PARAMETER(BN);          // the channels in a tile
PARAMETER(BOX);         // or 0 where the copy engine can't write y, and threads store it themselves
PARAMETER(BUFFERS);     // the boxes that a warp has on their way out
PARAMETER(ACTIVATION);  // or PLAIN

constexpr bool GATES = ACTIVATION != PLAIN;
constexpr int HALVES = GATES ? 2 : 1, BOXES = BOX ? BN / HALVES / (BOX ? BOX : 1) : 0, BOX_BYTES = 16 * 2 * BOX;
static_assert(BOXES * BOX * HALVES == BN || (!BOX && !GATES), "a tile leaves in whole boxes");

// Return the row of 16 bytes that this lane names to ldmatrix and stmatrix, for 16 columns from 8 * `unit` on.
DEVICE u32 place_in_box(u32 box, int unit) {
  const int lane = threadIdx.x % 32, row = lane % 16;
  return box + row * 2 * BOX + (unit ^ lane / 16 ^ (BOX == 64 ? row % 8 : row / 2 % 4)) * 16;
}

struct Outbox {
  u32 pairs[BN / 4];  // for every 8 columns: row lane / 4, and 8 rows on
  u32 memory, buffer = 0;
  int top, left, sent = BOXES;

  // Naming C in the instruction keeps the branches apart. Merged, they would index `pairs`, and so move it to memory.
  template <int C>
  DEVICE void fill(u32 box) {
    if constexpr (C < BOXES) {
      if (C != sent) return fill<C + 1>(box);
    UNROLL for (int unit = 0; unit < BOX / 8; unit += 2) {
        u32* four = pairs + C * BOX / 4 + 2 * unit;
#if ACTIVATION != PLAIN
        UNROLL for (int j = 0; j < 4; j++) four[j] = activated<ACTIVATION, true>(four[j], four[BN / 8 + j]);
#endif
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; /* box %5 */"
                     ::"r"(place_in_box(box, unit)), FOUR(four), "n"(C) : "memory");
      }
    }
  }

  DEVICE void send_next(const TensorMap& y) {
    if (sent == BOXES) return;
    const u32 box = memory + buffer * BOX_BYTES;
    wait_for_stores<BUFFERS - 1>();
    __syncwarp();
    fill<0>(box);
    publish_stores();
    __syncwarp();
    if (is_elected()) store_box(y, 2 * (left + sent * BOX), top, box);
    sent++, buffer = (buffer + 1) % BUFFERS;
  }

  DEVICE void send_all(const TensorMap& y) {
    while (sent < BOXES) send_next(y);
  }
};
