// The product for sm_80 and later. A block of 2 x 4 warps computes one BM x BN tile with mma.sync, from STAGES blocks
// of K that cp.async keeps in shared memory. The 16-byte units of a row are swizzled by the row's number.
#include "mma.cuh"
#include "product.cuh"

struct Operand {
  const u8* start;
  i64 pitch;
};

struct Params {
  Operand codes, levels, kept, outlier_weight;
  Product product;
};

constexpr int DOWN = BM / 32, ACROSS = BN / 32, STAGE_BYTES = (BM + BN) * BLOCK_BYTES;  // a warp has DOWN x ACROSS mmas

DEVICE u32 swizzled(int row, int unit) { return row * BLOCK_BYTES + (unit ^ row % 8) * 16; }

// Zeros past the last row and the last byte.
template <int COUNT>
DEVICE void copy_block(u32 to, const Operand& from, int first_row, int rows, int block, int row_bytes) {
  const int unit = threadIdx.x % 8, at = block * BLOCK_BYTES + 16 * unit;
  UNROLL for (int i = 0; i < COUNT / 32; i++) {
    const int row = 32 * i + threadIdx.x / 8, size = first_row + row < rows ? max(min(row_bytes - at, 16), 0) : 0;
    const u8* source = from.start + (size ? (first_row + row) * from.pitch + at : 0);
    copy_async(to + swizzled(row, unit), source, size);
  }
}

template <int FORMAT>
DEVICE void multiply_block(u32 (&sums)[DOWN][ACROSS][4], u32 stage, int warp_row, int warp_column) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int unit = 0; unit < 8; unit += 2) {
    u32 a[DOWN][4], b[ACROSS / 2][4];
    UNROLL for (int i = 0; i < DOWN; i++)
      load_matrices(a[i], stage + swizzled(warp_row + 16 * i + lane % 16, unit + lane / 16));
    UNROLL for (int j = 0; j < ACROSS / 2; j++)
      load_matrices(b[j], stage + swizzled(BM + warp_column + 16 * j + lane / 16 * 8 + lane % 8, unit + lane / 8 % 2));
    UNROLL for (int i = 0; i < DOWN; i++)
      UNROLL for (int j = 0; j < ACROSS; j++)
        mma<FORMAT>(sums[i][j], a[i][0], a[i][1], a[i][2], a[i][3], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
  }
}

extern "C" __global__ void __launch_bounds__(256, 2) portable(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) u8 memory[];
  const Product& p = params.product;
  const int2 tile = tile_at(blockIdx.x, ceil_div(p.m, BM), ceil_div(p.n, BN), p.band);
  const int top = tile.x * BM, left = tile.y * BN, lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 128 * (BM / 2), warp_column = threadIdx.x / 32 % 4 * (BN / 4);
  const int code_blocks = ceil_div(p.k_bytes, BLOCK_BYTES), blocks = code_blocks + ceil_div(p.kept_bytes, BLOCK_BYTES);
  auto stage = [&](int block) { return shared_address(memory) + block % STAGES * STAGE_BYTES; };
  auto request = [&](int block) {
    const u32 a = stage(block), b = a + BM * BLOCK_BYTES;
    if (block < code_blocks) {
      copy_block<BM>(a, params.codes, top, p.m, block, p.k_bytes);
      copy_block<BN>(b, params.levels, left, p.n, block, p.k_bytes);
    } else if (block < blocks) {
      copy_block<BM>(a, params.kept, top, p.m, block - code_blocks, p.kept_bytes);
      copy_block<BN>(b, params.outlier_weight, left, p.n, block - code_blocks, p.kept_bytes);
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
  for (int block = 0; block < STAGES - 1; block++) request(block);
  u32 sums[DOWN][ACROSS][4] = {};
  for (int block = 0; block < code_blocks; block++) multiply_block<ROWS>(sums, arrive(block), warp_row, warp_column);
  UNROLL for (int i = 0; i < 2 * DOWN; i++) {
    const float row_scale = row_scale_of(p, top + warp_row + 8 * i + lane / 4);
    UNROLL for (int j = 0; j < 2 * ACROSS; j++) {
      u32& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      sum = rescaled(sum, row_scale);
    }
  }
  for (int block = code_blocks; block < blocks; block++)
    multiply_block<UNROUNDED>(sums, arrive(block), warp_row, warp_column);

  UNROLL for (int j = 0; j < ACROSS; j++) {
    const int column = left + warp_column + 8 * j + lane % 4 * 2;
    const int a = min(column, p.n - 1), b = min(column + 1, p.n - 1);
    const float2 scale = {p.scale[a], p.scale[b]}, bias = {p.bias[a], p.bias[b]};
    UNROLL for (int i = 0; i < 2 * DOWN; i++) {
      const u32* sum = sums[i / 2][j] + i % 2 * 2;
      store_pair(p, top + warp_row + 8 * i + lane / 4, column, fmaf(__uint_as_float(sum[0]), scale.x, bias.x),
                 fmaf(__uint_as_float(sum[1]), scale.y, bias.y));
    }
  }
}
