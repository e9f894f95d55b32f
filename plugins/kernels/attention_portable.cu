// Attention for sm_80 and later, with mma.sync. The heads that share keys take turns in a tile of BM rows, and a warp
// has 16 of them. Blocks of keys and of values pass through a ring of BUFFERS, so that the others load while one is
// read. The keys may be split, as attention_parts.cuh describes.
#include "attention_warp.cuh"

PARAMETER(BUFFERS);
PARAMETER(RESIDENT);      // the blocks that an SM should have registers for
PARAMETER(PLAIN_SCORES);  // whether scores have a positive scale, and neither a bias nor a soft cap

typedef TileOf<GROUP> Tile;

constexpr int THREADS = 2 * BM;
constexpr int PITCH = ROW_BYTES + 16;  // the padding keeps 8 rows in different banks

constexpr Needs NEEDS_OF_attend = {THREADS, (BM + BUFFERS * BN) * PITCH};
static_assert(BUFFERS >= 2, "one buffer loads while another is read");
static_assert(BM % 16 == 0 && BN <= BM, "a warp has 16 rows, and copies up to 16 keys of a cache");

// COUNT rows of BYTES, of which `rows` of `size` bytes exist. `row(r)` is where one starts.
template <int COUNT, int BYTES, bool WHOLE, typename Row>
DEVICE void copy_rows(u32 to, int rows, int size, Row row) {
  constexpr u32 UNITS = BYTES / 16;
  constexpr bool IS_EVEN = THREADS % UNITS == 0;  // A thread then has the same unit of each of its rows.
  UNROLL for (u32 first = 0; first < COUNT * UNITS; first += THREADS) {
    const int r = IS_EVEN ? first / UNITS + threadIdx.x / UNITS : (first + threadIdx.x) / UNITS;
    const int at = (IS_EVEN ? threadIdx.x : first + threadIdx.x) % UNITS * 16;
    if (first + THREADS > COUNT * UNITS && r >= COUNT) break;
    const u8* from = (const u8*)row(r);
    const bool exists = r < rows && at < size;
    if (WHOLE) copy_async_if(exists, to + r * PITCH + at, from + at);
    else unit_at(to + r * PITCH + at) = fetch<false>(from, at, exists ? size : 0);
  }
}

// Return this block's tile. Under a causal mask, the longest tiles of several heads start before any shorter one.
DEVICE int tile_number(const Problem& p) {
  if (!CAUSAL || VARLEN) return blockIdx.x;
  constexpr int TOGETHER = 8;
  const u32 each = Tile::per_head(p), first = blockIdx.x / each / TOGETHER * TOGETHER;
  const u32 heads = min(gridDim.x / each - first, TOGETHER), within = blockIdx.x - first * each;
  return (first + within % heads) * each + within / heads;
}

// Waits for the oldest of the ring's copies.
DEVICE void copies_arrive() {
  asm volatile("cp.async.wait_group %0;" ::"n"(BUFFERS - 2) : "memory");
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attend(const __grid_constant__ Problem p) {
  extern __shared__ __align__(16) u8 memory[];  // [BM] queries, then [BUFFERS][BN] keys or values
  const int warp = uniform_warp();
  // The compiler knows that what comes from a shuffle is the same in every lane, and doesn't work it out again.
  const u32 start = __shfl_sync(~0u, shared_address(memory), 0), q = start + 16 * warp * PITCH;
  wait_for_inputs();
  let_next_launch_start();
  const Tile tile(p, tile_number(p));
  if (!tile.has(0)) return;
  const int each = ceil_div(tile.blocks() - tile.first_block(), p.splits);
  const int first = tile.first_block() + blockIdx.y * each, end = min(first + each, tile.blocks());
  const i64 kv_start = tile.batch * p.kv_batch + tile.kv_head() * p.kv_head + (i64)tile.first_token * p.pitch;
  // Each block takes two turns: first its keys, then its values.
  auto buffer = [&](u32 turn) { return start + (BM + turn % BUFFERS * BN) * PITCH; };
  auto request = [&](int turn, bool values) {
    const int first_key = (first + turn / 2) * BN;
    const u8* codes = p.codes + (((i64)tile.batch * KV_HEADS + tile.kv_head()) * p.keys + first_key) * CODE_PITCH;
    const T* rows = (values ? p.v : p.k) + kv_start + (i64)first_key * p.pitch;
    if (first + turn / 2 < end && CACHED) {
      if (const int row = 16 * warp; row < BN) {
        const u32 to = buffer(turn) + row * PITCH;
        p.cache.rows_of(values, tile.sequence, tile.kv_head(), first_key + row, tile.keys)
            .request<KEY_BYTES / 16>([=](int r, int unit) { return to + r * PITCH + 16 * unit; });
      }
    } else if (first + turn / 2 < end && ROWS == INT8 && !values)
      copy_rows<BN, WIDTH, true>(buffer(turn), tile.keys - first_key, WIDTH, [&](int r) { return codes + r * CODE_PITCH; });
    else if (first + turn / 2 < end)
      copy_rows<BN, ROW_BYTES, ALIGNED>(buffer(turn), tile.keys - first_key, HEAD * sizeof(T), [&](int r) { return (const u8*)rows + (u64)(u32)r * (u32)(p.pitch * sizeof(T)); });
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  copy_rows<BM, ROW_BYTES, ALIGNED>(start, tile.queries * GROUP - tile.top, HEAD * sizeof(T), [&](int r) {
    const i64 at = tile.batch * p.q_batch + tile.head(r) * p.q_head + (i64)(tile.first_token + tile.query(r)) * p.pitch;
    return p.q + at;
  });
  UNROLL for (int turn = 0; turn < BUFFERS - 1; turn++) request(turn, turn % 2);
  if (ROWS == INT8) copies_arrive();

  SoftmaxOf<!PLAIN_SCORES> softmax(p, tile, warp);
  QueryCodes codes;
  if (ROWS == INT8) softmax.quantize(codes, [&](int r, int column) { return *(Pair*)((T*)&unit_at(q + r * PITCH) + column); });
  Outputs outputs = {};
  const bool working = BM > 64 || tile.has(16 * warp);  // Only few queries are worth the branches.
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

