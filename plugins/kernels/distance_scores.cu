// y[i, j] = q[i] . by_query[i - j] + k[j] . by_key[j - i], or `fill`, as ops/distance_scores.py defines.
//
// A block makes a tile of 64 queries by 64 keys for one head, in SEQUENCES sequences one after the other. Four of its
// warps take 16 queries each, and the other four 16 keys. Those 16 tokens meet the other side's 64 at only 79
// distances, whose rows of the table stay in registers. The warp multiplies by all of them, and stores each product at
// the place in the tile that has its distance. The two sides are then added on their way out.
//
// Both operands are read straight from memory, 16 bytes to a thread. That reorders the columns of both in the same way.
#include "mma.cuh"

PARAMETER(HEADS);
PARAMETER(HEAD);
PARAMETER(REACH);  // the greatest distance that has a row of its own
PARAMETER(SEQUENCES);

struct Params {
  const T *qkv, *by_query, *by_key;
  const u8* hidden;
  T* y;
  int batch, length;
  float fill;
};

constexpr int TILE = 64, THREADS = 256, PITCH = TILE + 8, DISTANCES = TILE + 16, UNITS = HEAD / 32;
constexpr int WIDTH = 3 * HEADS * HEAD;
constexpr Needs NEEDS_OF_score = {THREADS};
static_assert(DTYPE != FLOAT32 && HEAD % 32 == 0, "a thread reads 8 values of 16 bits from every 32");

typedef T Sides[2][TILE][PITCH];  // both by query, and then by key
typedef uint4 Row[UNITS];  // this thread's quarter of a head

DEVICE void read_row(Row& row, const T* head) {
  UNROLL for (int unit = 0; unit < UNITS; unit++) row[unit] = *(const uint4*)(head + 32 * unit + threadIdx.x % 4 * 8);
}

// The steps say how far apart in the tile the products lie for neighbours of this warp's side, and of the other.
template <int OWN_STEP, int OTHER_STEP>
DEVICE void multiply(T* tile, const Row (&tokens)[2], const Row (&table)[DISTANCES / 8]) {
  const int group = threadIdx.x % 32 / 4, first_other = threadIdx.x % 4 * 2 + group - 15;
  tile += group * OWN_STEP + first_other * OTHER_STEP;
  UNROLL for (int n = 0; n < DISTANCES / 8; n++) {
    u32 sums[4] = {};
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
      const uint4 upper = tokens[0][unit], lower = tokens[1][unit], rows = table[n][unit];
      mma<UNROUNDED>(sums, upper.x, lower.x, upper.y, lower.y, rows.x, rows.y);
      mma<UNROUNDED>(sums, upper.z, lower.z, upper.w, lower.w, rows.z, rows.w);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const int own = i / 2 * 8, other = 8 * n + i % 2 + own;
      const bool is_inside = (other >= 15 && other < TILE + 2) || (u32)(first_other + other) < TILE;
      if (is_inside) tile[own * OWN_STEP + other * OTHER_STEP] = narrow(__uint_as_float(sums[i]));
    }
  }
}

// A thread writes RUN neighbours at once, which needs every row of y to start at a multiple of RUN.
template <int RUN>
DEVICE void write_tile(const Params& p, const Sides& sides, int sequence, int head, int2 corner) {
  struct alignas(2 * RUN) Values { T at[RUN]; };
  struct alignas(RUN) Flags { u8 at[RUN]; };
  const i64 square = (i64)p.length * p.length;
  _Pragma("unroll 1") for (int first = threadIdx.x * RUN; first < TILE * TILE; first += THREADS * RUN) {
    const int row = first / TILE, column = first % TILE;
    if (corner.x + row >= p.length || corner.y + column >= p.length) continue;
    const u32 place = (u32)(corner.x + row) * p.length + corner.y + column;
    const Flags hidden = *(const Flags*)(p.hidden + sequence * square + place);
    Values sum = *(const Values*)&sides[0][row][column];
    const Values other = *(const Values*)&sides[1][row][column];
    UNROLL for (int i = 0; i < RUN; i++)
      sum.at[i] = narrow(hidden.at[i] ? p.fill : widen(sum.at[i]) + widen(other.at[i]));
    *(Values*)(p.y + ((i64)sequence * HEADS + head) * square + place) = sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, HEAD <= 64 ? 2 : 1) score(const __grid_constant__ Params p) {
  __shared__ alignas(16) Sides buffers[2];
  const int tiles = ceil_div(p.length, TILE), head = blockIdx.x / (tiles * tiles), tile = blockIdx.x % (tiles * tiles);
  const int2 corner = {tile / tiles * TILE, tile % tiles * TILE};
  const int side = threadIdx.x / 128, top = threadIdx.x / 32 % 4 * 16, group = threadIdx.x % 32 / 4;
  const int first_own = (side ? corner.y : corner.x) + top, first_other = side ? corner.x : corner.y;
  wait_for_inputs();
  let_next_launch_start();

  // Column n of a warp's product has the distance from its last token to the other side's token n.
  Row table[DISTANCES / 8];
  UNROLL for (int n = 0; n < DISTANCES / 8; n++) {
    const int row = clamp(first_own + 15 - (first_other + 8 * n + group), -REACH, REACH) + REACH;
    read_row(table[n], (side ? p.by_key : p.by_query) + (head * (2 * REACH + 1) + row) * HEAD);
  }
  Row tokens[2];
  auto read_tokens = [&](int sequence) {
    UNROLL for (int h = 0; h < 2; h++) {
      const u32 token = min(first_own + group + 8 * h, p.length - 1);
      read_row(tokens[h], p.qkv + (i64)sequence * p.length * WIDTH + (token * WIDTH + (side * HEADS + head) * HEAD));
    }
  };
  const int first = blockIdx.y * SEQUENCES, end = min(first + SEQUENCES, p.batch);
  read_tokens(first);
  _Pragma("unroll 1") for (int sequence = first; sequence < end; sequence++) {
    // No registers are left for the tile's flags, so they wait in L1.
    if (const int row = corner.x + threadIdx.x / 2; threadIdx.x < 2 * TILE && row < p.length) {
      const int column = min(corner.y + threadIdx.x % 2 * (TILE - 1), p.length - 1);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(p.hidden + ((i64)sequence * p.length + row) * p.length + column));
    }
    if (side)
      multiply<1, PITCH>(&buffers[sequence % 2][1][0][top], tokens, table);
    else
      multiply<PITCH, 1>(&buffers[sequence % 2][0][top][0], tokens, table);
    if (sequence + 1 < end) read_tokens(sequence + 1);
    __syncthreads();  // With two buffers, this also keeps any warp from writing to one that another still reads.
    if (p.length % 8)
      write_tile<1>(p, buffers[sequence % 2], sequence, head, corner);
    else
      write_tile<8>(p, buffers[sequence % 2], sequence, head, corner);
  }
}
