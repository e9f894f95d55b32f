// Attention for sm_80 and later, with mma.sync. The heads that share keys take turns in a tile of BM rows, and a warp
// has 16 of them. Blocks of keys and of values pass through a ring of BUFFERS, so that the others load while one is
// read. The keys may be split, as attention_parts.cuh describes.
#include "attention_warp.cuh"

PARAMETER(BUFFERS);

typedef TileOf<GROUP> Tile;

constexpr int THREADS = 2 * BM;
constexpr int PITCH = ROW_BYTES + 16;  // the padding keeps 8 rows in different banks

constexpr Needs NEEDS_OF_attend = {THREADS, (BM + BUFFERS * BN) * PITCH};
static_assert(BUFFERS >= 2, "one buffer loads while another is read");
static_assert(BM % 16 == 0, "a warp has 16 rows");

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
    if (first + turn / 2 < end && CACHED)
      for (int row = 16 * warp; row < BN; row += BM) {
        const u32 to = shared_address(buffer(turn) + row * PITCH);
        p.cache.rows_of(values, tile.sequence, tile.kv_head(), first_key + row, tile.keys)
            .request<KEY_BYTES / 16>([=](int r, int unit) { return to + r * PITCH + 16 * unit; });
      }
    else if (first + turn / 2 < end && ROWS == INT8 && !values)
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
    if (working) softmax.expect(block * BN), score<PITCH>(scores, codes, [=](int row) { return q + row * PITCH; }, buffer(turn));
    copies_arrive();
    request(turn + BUFFERS, BUFFERS % 2);
    if (working) softmax.weigh(scores, block * BN), softmax.rescale(outputs), sum_values<PITCH>(outputs, scores, buffer(turn + 1));
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  pair_columns(outputs), scale_outputs<INT8_CACHE>(p, tile.kv_head(), outputs);
  store_rows(p, tile, softmax, outputs);
}

