// The groups of a warp's ROWS_HELD channels, for the whole of K, in shared memory of the warp's own.
//
// They lie side by side in memory, so they come in a few wide copies. Fetched span by span, as fragments.cuh does,
// small groups take as many requests as the weights, and a narrow tile has too little work to wait for them.
#pragma once
#include "fragments.cuh"

template <int ROWS_HELD, int PER_ROW, int SHIFT>
struct StagedGroups {
  // Gaps after a row, and after eight rows, keep those that a warp reads together in different banks.
  static constexpr int GAP = PER_ROW % 16 ? 0 : 16, BYTES = ROWS_HELD * (2 * PER_ROW + GAP + 4);
  u32 room;

  DEVICE static u32 gaps_before(u32 row) { return row * GAP + row / 8 * 32; }

  // `rows` is a multiple of 8, and `stored` of 16 bytes.
  DEVICE void request(const u16* stored, int rows) const {
    __syncwarp();
    UNROLL for (u32 i = 0, at = 8 * (threadIdx.x % 32); i < (ROWS_HELD * PER_ROW + 255) / 256; i++, at += 256)
      if ((int)at < min(rows, ROWS_HELD) * PER_ROW) copy_async(room + 2 * at + gaps_before(at / PER_ROW), stored + at, 16);
  }

  DEVICE void wait() const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
  }

  // The address of this thread's group in the first span of a row.
  DEVICE u32 start_of(u32 row) const {
    return room + gaps_before(row) + 2 * (row * PER_ROW + (threadIdx.x % 4 * 32 >> SHIFT));
  }

  // Gives each share its group in this span. They are those of every other row from `start` on, within the same eight.
  // Past the end of K they get the last group again, since other bytes might convert to infinity.
  template <int TOGETHER, int COUNT>
  DEVICE static void give(Share (&shares)[COUNT], u32 start, int span) {
    constexpr int IN_SPAN = SPAN >> SHIFT;
    const int last = PER_ROW - 1 - (threadIdx.x % 4 * 32 >> SHIFT);
    const u16* first = (const u16*)&unit_at(start) + (PER_ROW % (TOGETHER * IN_SPAN) ? min(IN_SPAN * span, last) : IN_SPAN * span);
    UNROLL for (int i = 0; i < COUNT; i++) shares[i].group = converted_group(first[i * (2 * PER_ROW + GAP)]);
  }
};
