// The two launches that number the tokens of a padded batch, as ops/packing.py defines. A warp has a sequence.
//
// `measure` counts the positions that each sequence keeps. `place` adds those counts up, and then gives out the rows.
#include "common.cuh"

PARAMETER(TRIMS);  // whether a sequence loses only what follows its last real token
PARAMETER(THREADS);

struct Params {
  const int* real;
  int *lengths, *order, *places, *offsets, *count;
  int batch, positions;
};

constexpr Needs NEEDS_OF_measure = {THREADS}, NEEDS_OF_place = {THREADS};
static_assert(THREADS % 32 == 0, "a warp has a sequence");

DEVICE int own_sequence() { return blockIdx.x * (THREADS / 32) + threadIdx.x / 32; }

extern "C" __global__ void __launch_bounds__(THREADS) measure(const __grid_constant__ Params p) {
  const int sequence = own_sequence(), lane = threadIdx.x % 32;
  wait_for_inputs();
  let_next_launch_start();
  if (sequence >= p.batch) return;
  const int* real = p.real + sequence * p.positions;
  int tokens = 0, end = 0;
  for (int at = lane; at < p.positions; at += 32)
    if (real[at]) tokens++, end = at + 1;
  if (TRIMS && p.positions && !real[0]) end = p.positions;
  const int length = TRIMS ? __reduce_max_sync(~0u, end) : __reduce_add_sync(~0u, tokens);
  if (lane == 0) p.lengths[sequence] = length;
}

// It has one warp more than there are sequences, for the last offset.
extern "C" __global__ void __launch_bounds__(THREADS) place(const __grid_constant__ Params p) {
  const int sequence = own_sequence(), lane = threadIdx.x % 32;
  wait_for_inputs();
  let_next_launch_start();
  if (sequence > p.batch) return;
  int before = 0, count = 0;
  for (int other = lane; other < p.batch; other += 32) {
    count += p.lengths[other];
    if (other < sequence) before += p.lengths[other];
  }
  before = __reduce_add_sync(~0u, before), count = __reduce_add_sync(~0u, count);
  if (lane == 0) p.offsets[sequence] = before;
  if (sequence == p.batch) {
    if (lane == 0) *p.count = count;
    return;
  }
  const int length = p.lengths[sequence];
  for (int first = 0; first < p.positions; first += 32) {
    const int at = first + lane, flat = sequence * p.positions + at;
    const bool exists = at < p.positions, kept = exists && (TRIMS ? at < length : p.real[flat] != 0);
    const u32 all_kept = __ballot_sync(~0u, kept);
    const int kept_before = before + __popc(all_kept & (1u << lane) - 1);
    if (exists)
      p.places[flat] = kept ? kept_before : -1, p.order[kept ? kept_before : count + flat - kept_before] = flat;
    before += __popc(all_kept);
  }
}
