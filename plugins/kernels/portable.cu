// The product for sm_80 and later. A block of 2 x 4 warps computes one BM x BN tile with mma.sync, from STAGES blocks
// of K that cp.async keeps in shared memory. The 16-byte units of a row are swizzled by the row's number.
// With IN_REGISTERS the weights come as they are stored, a span with every CODE_BYTES blocks, and each warp converts
// its own.
#if IN_REGISTERS
#include "fragments.cuh"
#endif
#include "mma.cuh"
#include "product.cuh"

PARAMETER(BN);  // the channels in a tile
PARAMETER(IN_REGISTERS);
#if IN_REGISTERS
PARAMETER(GROUP_SHIFT);  // log2 of the columns in a group
#endif

struct Operand {
  const u8* start;
  i64 pitch;
};

struct Params {
  Operand codes, levels, kept, outlier_weight;
  Product product;
  const u16* groups;
  int k;
};

constexpr int DOWN = BM / 32, ACROSS = BN / 32, STAGE_BYTES = (BM + BN) * BLOCK_BYTES;  // a warp has DOWN x ACROSS mmas

constexpr Needs NEEDS_OF_portable = {256, STAGES * STAGE_BYTES};
static_assert(STAGES >= 2, "one buffer loads while another is read");
static_assert(BM % 32 == 0 && BN % 64 == 0, "a warp's part of the tile is made of whole pairs of products");

DEVICE u32 swizzled(int row, int unit) { return row * BLOCK_BYTES + (unit ^ row % 8) * 16; }

// Zeros past the last row and the last byte.
template <int COUNT, int BYTES = BLOCK_BYTES>
DEVICE void copy_block(u32 to, const Operand& from, int first_row, int rows, int block, int row_bytes) {
  const int unit = threadIdx.x % 8, at = block * BYTES + 16 * unit;
  if (16 * unit >= BYTES) return;
  UNROLL for (int i = 0; i < COUNT / 32; i++) {
    const int row = 32 * i + threadIdx.x / 8, size = first_row + row < rows ? max(min(row_bytes - at, 16), 0) : 0;
    const u8* source = from.start + (size ? (first_row + row) * from.pitch + at : 0);
    copy_async(to + swizzled(row, unit), source, size);
  }
}

// `weights(b, step, j)` gives the registers of two neighbouring mmas' weights.
template <int FORMAT, typename Weights>
DEVICE void multiply_block(u32 (&sums)[DOWN][ACROSS][4], u32 stage, int warp_row, Weights weights) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int unit = 0; unit < 8; unit += 2) {
    u32 a[DOWN][4], b[ACROSS / 2][4];
    UNROLL for (int i = 0; i < DOWN; i++)
      load_matrices(a[i], stage + swizzled(warp_row + 16 * i + lane % 16, unit + lane / 16));
    UNROLL for (int j = 0; j < ACROSS / 2; j++) weights(b[j], unit / 2, j);
    UNROLL for (int i = 0; i < DOWN; i++)
      UNROLL for (int j = 0; j < ACROSS; j++)
        mma<FORMAT>(sums[i][j], a[i][0], a[i][1], a[i][2], a[i][3], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
  }
}

extern "C" __global__ void __launch_bounds__(256, IN_REGISTERS ? 1 : 2) portable(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 memory[];
  const Product& p = params.product;
  const int2 tile = tile_at(blockIdx.x, ceil_div(p.m, BM), ceil_div(p.n, BN), p.band);
  const int top = tile.x * BM, left = tile.y * BN, lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 128 * (BM / 2), warp_column = threadIdx.x / 32 % 4 * (BN / 4);
  const int code_blocks = ceil_div(p.k_bytes, BLOCK_BYTES), blocks = code_blocks + ceil_div(p.kept_bytes, BLOCK_BYTES);
  int base = 0;  // of the stored tensors' rows
  auto stage = [&](int block) { return shared_address(memory) + block % STAGES * STAGE_BYTES; };
  auto request = [&](int block) {
    const u32 a = stage(block), b = a + BM * BLOCK_BYTES;
    if (block < code_blocks) {
      copy_block<BM>(a, params.codes, top, p.m, block, p.k_bytes);
#if IN_REGISTERS
      if (block % CODE_BYTES == 0)
        copy_block<BN, SPAN_BYTES>(b, params.levels, base + left, base + p.n, block / CODE_BYTES, weight_row_bytes(params.k));
#else
      copy_block<BN>(b, params.levels, base + left, base + p.n, block, p.k_bytes);
#endif
    } else if (block < blocks) {
      copy_block<BM>(a, params.kept, top, p.m, block - code_blocks, p.kept_bytes);
      copy_block<BN>(b, params.outlier_weight, base + left, base + p.n, block - code_blocks, p.kept_bytes);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  auto arrive = [&](int block) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    request(block + STAGES - 1);
    return stage(block);
  };

  wait_for_inputs();
  let_next_launch_start();
  if (COUNTED && top >= TOKEN_COUNT(p)) return;
  base = stored_base(p, top);
  for (int block = 0; block < STAGES - 1; block++) request(block);
  u32 sums[DOWN][ACROSS][4] = {};
  auto in_place = [&](u32 stage) {
    return [=](u32(&b)[4], int step, int j) {
      load_matrices(b, stage + swizzled(BM + warp_column + 16 * j + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
    };
  };
#if IN_REGISTERS
  Groups<ACROSS, GROUP_SHIFT> groups(params.groups, params.k);
  groups.start(0, [&](int j) { return base + min(left + warp_column + 8 * j + lane / 4, p.n - 1); });
  for (int span = 0; span * CODE_BYTES < code_blocks; span++) {
    Share shares[ACROSS];
    groups.give(shares, span);
    UNROLL for (int half = 0; half < CODE_BYTES; half++) {
      const u32 stage = arrive(span * CODE_BYTES + half);
      UNROLL for (int j = 0; half == 0 && j < ACROSS; j++)
        UNROLL for (int u = 0; u < SPAN_BYTES / 64; u++)
          shares[j].units[u] = unit_at(stage + swizzled(BM + warp_column + 8 * j + lane / 4, SPAN_BYTES / 64 * (lane % 4) + u));
      multiply_block<ROWS>(sums, stage, warp_row, [&](u32(&b)[4], int step, int j) {
        const uint2 first = shares[2 * j].fragment(4 * half + step), second = shares[2 * j + 1].fragment(4 * half + step);
        b[0] = first.x, b[1] = first.y, b[2] = second.x, b[3] = second.y;
      });
    }
  }
#else
  constexpr float SUM_UNIT = 1;
  for (int block = 0; block < code_blocks; block++) {
    const u32 stage = arrive(block);
    multiply_block<ROWS>(sums, stage, warp_row, in_place(stage));
  }
#endif
  UNROLL for (int i = 0; i < 2 * DOWN; i++) {
    const float row_scale = SUM_UNIT * row_scale_of(p, top + warp_row + 8 * i + lane / 4);
    UNROLL for (int j = 0; j < 2 * ACROSS; j++) {
      u32& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      sum = rescaled(sum, row_scale);
    }
  }
  for (int block = code_blocks; block < blocks; block++) {
    const u32 stage = arrive(block);
    multiply_block<UNROUNDED>(sums, stage, warp_row, in_place(stage));
  }

  UNROLL for (int j = 0; j < ACROSS; j++) {
    const int column = left + warp_column + 8 * j + lane % 4 * 2;
    const int a = base + min(column, p.n - 1), b = base + min(column + 1, p.n - 1);
    const float2 scale = {p.scale[a], p.scale[b]}, bias = {p.bias[a], p.bias[b]};
    UNROLL for (int i = 0; i < 2 * DOWN; i++) {
      const u32* sum = sums[i / 2][j] + i % 2 * 2;
      store_pair(p, top + warp_row + 8 * i + lane / 4, column, fmaf(__uint_as_float(sum[0]), scale.x, bias.x),
                 fmaf(__uint_as_float(sum[1]), scale.y, bias.y));
    }
  }
}
