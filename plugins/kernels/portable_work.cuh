// How the blocks of portable.cu share out a product. A tile is a row of stages: those of the codes, then the outliers'.
//
// Blocks take whole tiles in turn. With `split` above 1 the last tiles, which would leave SMs idle, are instead laid
// end to end, and each block takes an equal run of their stages (stream-K). At most `split` blocks work for each tile,
// so a grid of that many splits every tile evenly.
//
// The block that has a tile's last stage adds the other blocks' sums to its own, always in the same order. Those
// blocks have lower numbers, and a block goes through its run from the last tile to the first. So it hands its sums
// over before it waits for any, and never waits for a block that can't start until it has ended.
#pragma once
#include "product.cuh"

PARAMETER(BN);            // the channels in a tile
PARAMETER(LINE);          // the bytes of a token's codes in a stage
PARAMETER(SPLITS);        // whether `split` is above 1
PARAMETER(IN_REGISTERS);  // whether the weights come as they are stored, for fragments.cuh to convert

#if IN_REGISTERS
#include "fragments.cuh"
constexpr int WEIGHT_LINE = SPAN_BYTES;
static_assert(LINE == SPAN * CODE_BYTES, "a stage is one span");
#else
constexpr int WEIGHT_LINE = LINE;  // the bytes of a channel in a stage, and of a row of outlier columns
constexpr float SUM_UNIT = 1;
#endif

// Some neighbouring stages of one tile.
struct alignas(8) Piece {
  int first, end, top, left;
  int base;  // of the stored tensors' rows
  int others;  // the blocks that have the tile's earlier stages, or HANDS_OVER if a block has later ones

  DEVICE bool exists() const { return first < end; }
};

constexpr int HANDS_OVER = -1;

DEVICE int code_stages(const Product& p) { return ((u32)p.k_bytes + LINE - 1) / LINE; }

// Return this block's piece of that number. There is none past its last.
DEVICE Piece piece_of(const Product& p, int split, u32 number) {
  const u32 down = ceil_div(TOKEN_COUNT(p), BM), across = ceil_div(p.n, BN), tiles = down * across;
  const int stages = code_stages(p) + ceil_div(p.kept_bytes, WEIGHT_LINE);
  const u32 blocks = min(gridDim.x, min(tiles, gridDim.x) * min(split, stages));
  if (blockIdx.x >= blocks) return {};
  // A block's run is longer than a tile wherever there are enough tiles for that, so that few of them are cut.
  const u32 rounds = tiles / blocks, whole_rounds = rounds * blocks == tiles ? rounds : max(rounds, 1u) - 1;
  u32 tile = blockIdx.x + number * blocks;
  Piece piece = {0, tile < tiles ? stages : 0};
  if (SPLITS && number >= whole_rounds) {
    const u32 all = (tiles - whole_rounds * blocks) * stages;  // The launch keeps its product with `blocks` in 32 bits.
    const int low = all * blockIdx.x / blocks, high = all * (blockIdx.x + 1) / blocks;
    if (low == high) return {};
    const int shared = (high - 1u) / stages - (number - whole_rounds), start = shared * stages;
    tile = whole_rounds * blocks + shared, piece.first = max(low - start, 0), piece.end = min(high - start, stages);
    piece.others = piece.end < stages ? HANDS_OVER : blockIdx.x - ((start + 1) * blocks - 1) / all;
  }
  if (!piece.exists()) return {};
  const int2 place = tile_at(tile, down, across, p.band);
  piece.top = place.x * BM, piece.left = place.y * BN, piece.base = stored_base(p, piece.top);
  return piece;
}

// A block's next pieces, in shared memory. Each takes several divisions, so one warp works them all out at once.
struct Plan {
  static constexpr int MOST = 31;
  Piece pieces[MOST + 1];  // The last never exists.

  DEVICE void make(const Product& p, int split, u32 first) {
    if (threadIdx.x <= MOST)
      pieces[threadIdx.x] = threadIdx.x < MOST ? piece_of(p, split, first + threadIdx.x) : Piece{};
    __syncthreads();
  }
};
