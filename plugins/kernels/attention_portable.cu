// Attention for sm_80 and later, with mma.sync. The heads that share keys take turns in a tile of BM rows, and a warp
// has 16 of them. Blocks of keys and of values pass through a ring of BUFFERS, so that the others load while one is
// read. The keys may be split, as attention_parts.cuh describes.
#include "attention_parts.cuh"
#include "mma.cuh"

PARAMETER(BUFFERS);

typedef TileOf<GROUP> Tile;

constexpr int THREADS = 2 * BM, ROW_BYTES = WIDTH * sizeof(T), KEY_BYTES = ROWS == INT8 ? WIDTH : ROW_BYTES;
constexpr int PITCH = ROW_BYTES + 16;  // the padding keeps 8 rows in different banks

constexpr Needs NEEDS_OF_attend = {THREADS, (BM + BUFFERS * BN) * PITCH};
static_assert(BUFFERS >= 2, "one buffer loads while another is read");
static_assert(BM % 16 == 0 && BN % 16 == 0 && WIDTH % 32 == 0 && WIDTH >= HEAD, "a tile is made of whole products");

// COUNT rows of BYTES, of which `size` exist. `row(r)` is null where there is none.
template <int COUNT, int BYTES, bool WHOLE, typename Row>
DEVICE void copy_rows(u8* to, const void* any, int size, Row row) {
  UNROLL for (u32 first = 0; first < COUNT * BYTES / 16; first += THREADS) {
    const u32 i = first + threadIdx.x, r = i / (BYTES / 16), at = i % (BYTES / 16) * 16;
    if (r >= COUNT) break;
    const u8* from = (const u8*)row(r);
    const bool exists = from && at < size;
    if (WHOLE) copy_async(shared_address(to + r * PITCH + at), exists ? from + at : any, exists ? 16 : 0);
    else *(uint4*)(to + r * PITCH + at) = fetch<false>(from, at, exists ? size : 0);
  }
}

// Waits for the oldest of the ring's copies.
DEVICE void copies_arrive() {
  asm volatile("cp.async.wait_group %0;" ::"n"(BUFFERS - 2) : "memory");
  __syncthreads();
}

template <int COUNT>
DEVICE u32 (&four_of(u32 (&values)[COUNT], int i))[4] { return *(u32(*)[4])(values + 4 * i); }

template <int COUNT>
DEVICE void for_product(u32 (&values)[COUNT]) {
  if (DTYPE != FLOAT32) return;
  UNROLL for (int i = 0; i < COUNT; i++) values[i] = __float_as_uint(for_tensor_cores(__uint_as_float(values[i])));
}

DEVICE void score(Scores& scores, QueryCodes& codes, const u8* q, const u8* k) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int step = 0; step < KEY_BYTES / 32; step++) {
    u32 a[4], b[4];
    if (ROWS == INT8) {
      UNROLL for (int i = 0; i < 4; i++) a[i] = codes[(4 * step + i) % (WIDTH / 8)];
    } else {
      load_matrices(a, shared_address(q + lane % 16 * PITCH + 32 * step + lane / 16 * 16));
      for_product(a);
    }
    UNROLL for (int j = 0; j < BN / 8; j += 2) {
      load_matrices(b, shared_address(k + (8 * j + lane / 16 * 8 + lane % 8) * PITCH + 32 * step + lane / 8 % 2 * 16));
      if (ROWS != INT8) for_product(b);
      UNROLL for (int i = 0; i < 2; i++)
        mma<ROWS>(four_of(scores, j + i), a[0], a[1], a[2], a[3], b[2 * i], b[2 * i + 1]);
    }
  }
}

DEVICE void sum_values(Outputs& outputs, Scores& weights, const u8* v) {
  const int lane = threadIdx.x % 32;
#if DTYPE == FLOAT32  // a thread's two keys of every eight stand in for the keys lane % 4 and lane % 4 + 4
  for_product(weights);
  UNROLL for (int step = 0; step < BN / 8; step++) {
    const u32* a = weights + 4 * step;
    const u8* rows = v + (8 * step + lane % 4 * 2) * PITCH + lane / 4 * 4;
    UNROLL for (int j = 0; j < WIDTH / 8; j++) {
      u32 b[2] = {*(const u32*)(rows + 32 * j), *(const u32*)(rows + 32 * j + PITCH)};
      for_product(b);
      mma<UNROUNDED>(four_of(outputs, j), a[0], a[2], a[1], a[3], b[0], b[1]);
    }
  }
#else
  UNROLL for (int step = 0; step < BN / 16; step++) {
    u32 a[4], b[4];
    UNROLL for (int i = 0; i < 4; i++) a[i] = scaled_pair(weights + 8 * step + 2 * i);
    UNROLL for (int j = 0; j < WIDTH / 8; j += 2) {
      load_matrices<true>(b, shared_address(v + (16 * step + lane % 16) * PITCH + 16 * j + lane / 16 * 16));
      UNROLL for (int i = 0; i < 2; i++)
        mma<UNROUNDED>(four_of(outputs, j + i), a[0], a[1], a[2], a[3], b[2 * i], b[2 * i + 1]);
    }
  }
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) attend(const __grid_constant__ Problem p) {
  extern __shared__ __align__(16) u8 memory[];  // [BM] queries, then [BUFFERS][BN] keys or values
  const int warp = threadIdx.x / 32;
  const u8* q = memory + 16 * warp * PITCH;
  wait_for_inputs();
  let_next_launch_start();
  const Tile tile(p, blockIdx.x);
  if (!tile.has(0)) return;
  const int each = ceil_div(tile.blocks() - tile.first_block(), p.splits);
  const int first = tile.first_block() + blockIdx.y * each, end = min(first + each, tile.blocks());
  const i64 kv_start = tile.batch * p.kv_batch + tile.kv_head() * p.kv_head + (i64)tile.first_token * p.pitch;
  // Each block takes two turns: first its keys, then its values.
  auto buffer = [&](int turn) { return memory + (BM + turn % BUFFERS * BN) * PITCH; };
  auto request = [&](int turn, bool values) {
    const int first_key = (first + turn / 2) * BN;
    const u8* codes = p.codes + (((i64)tile.batch * KV_HEADS + tile.kv_head()) * p.keys + first_key) * CODE_PITCH;
    const T* rows = (values ? p.v : p.k) + kv_start + (i64)first_key * p.pitch;
    if (first + turn / 2 < end && ROWS == INT8 && !values)
      copy_rows<BN, WIDTH, true>(buffer(turn), p.q, WIDTH, [&](int r) {
        return first_key + r < tile.keys ? codes + r * CODE_PITCH : nullptr;
      });
    else if (first + turn / 2 < end)
      copy_rows<BN, ROW_BYTES, ALIGNED>(buffer(turn), p.q, HEAD * sizeof(T), [&](int r) {
        return first_key + r < tile.keys ? rows + (i64)r * p.pitch : nullptr;
      });
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  copy_rows<BM, ROW_BYTES, ALIGNED>(memory, p.q, HEAD * sizeof(T), [&](int r) {
    const i64 at = tile.batch * p.q_batch + tile.head(r) * p.q_head + (i64)(tile.first_token + tile.query(r)) * p.pitch;
    return tile.has(r) ? p.q + at : nullptr;
  });
  UNROLL for (int turn = 0; turn < BUFFERS - 1; turn++) request(turn, turn % 2);
  if (ROWS == INT8) copies_arrive();

  SoftmaxOf<true> softmax(p, tile, warp);
  QueryCodes codes;
  if (ROWS == INT8) softmax.quantize(codes, [&](int r, int column) { return *(Pair*)((T*)(q + r * PITCH) + column); });
  Outputs outputs = {};
  const bool working = tile.has(16 * warp);
  _Pragma("unroll 1") for (int block = first, turn = 0; block < end; block++, turn += 2) {
    Scores scores = {};
    copies_arrive();
    request(turn + BUFFERS - 1, BUFFERS % 2 == 0);
    if (working) softmax.expect(block * BN), score(scores, codes, q, buffer(turn));
    copies_arrive();
    request(turn + BUFFERS, BUFFERS % 2);
    if (working) softmax.weigh(scores, block * BN), softmax.rescale(outputs), sum_values(outputs, scores, buffer(turn + 1));
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  store_rows(p, tile, softmax, outputs);
}

