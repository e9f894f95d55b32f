// Attention for sm_90. One thread feeds rings of queries, keys and values through the copy engine, and a warpgroup for
// every 64 rows of a tile works through the keys from the last block to the first.
//
// A block's softmax runs while the tensor cores sum the values of the block before. Several warpgroups also start
// their products in turn, so that one's softmax meets another's products.
//
// With BIAS_STAGES, a bias that differs from query to query comes through a ring too, in tiles like the scores'.
//
// With STREAMS a few queries read a long cache. The heads that share keys then take turns in a tile, and a block has
// a part of the keys, as attention_parts.cuh describes.
//
// The copy engine can neither follow a table of pages nor convert INT8. So a whole warpgroup gathers such a cache.
#include "attention.cuh"
#include "attention_parts.cuh"
#include "copy_engine.cuh"
#include "wgmma.cuh"

PARAMETER(STAGES);  // the buffers of keys, and of values
PARAMETER(QUERY_STAGES);
PARAMETER(RESIDENT);  // the blocks on an SM
PARAMETER(STREAMS);
PARAMETER(PAIRS);         // whether later tiles have more keys, so that they should be paired with earlier ones
PARAMETER(PLAIN_SCORES);  // whether scores have a positive scale, and neither a bias nor a soft cap
PARAMETER(SCORES);        // the form of the product of queries and keys
PARAMETER(OUTPUTS);       // the form of the product of weights and values

struct Params {
  TensorMap q, k, v, bias;
  Problem problem;
};

typedef TileOf<STREAMS ? GROUP : 1> Tile;
typedef SoftmaxOf<!PLAIN_SCORES> Softmax;

constexpr int CONSUMERS = 2 * BM, WARPGROUPS = BM / 64;
// The last sequences come first, since L2 still has what the layer before wrote for them.
constexpr bool BACKWARDS = !CAUSAL && !VARLEN && !STREAMS;
constexpr bool TURNS = WARPGROUPS > 1, GATHERS = PAGED || INT8_CACHE;
// Each buffer is boxes of 128 bytes of every row, side by side. Narrow codes have one box of 64.
constexpr int ROW_BYTES = 2 * WIDTH, KEY_BYTES = ROWS == INT8 ? WIDTH : ROW_BYTES, KEY_BOX = KEY_BYTES < 128 ? 64 : 128;
constexpr int BUFFER_BYTES =
    QUERY_STAGES * BM * ROW_BYTES + STAGES * BN * (KEY_BYTES + ROW_BYTES) + BIAS_STAGES * BM * 2 * BN;

constexpr int KEPT_REGISTERS = GATHERS ? 72 : WARPGROUPS == 2 ? 40 : 32;
typedef RolesOf<CONSUMERS, WARPGROUPS == 1 ? 0 : GATHERS ? 216 : WARPGROUPS == 2 ? 232 : 160, KEPT_REGISTERS> Roles;
constexpr Needs NEEDS_OF_attend = {Roles::ALL, 1023 + BUFFER_BYTES + 16 * (QUERY_STAGES + 2 * STAGES + BIAS_STAGES)};
static_assert(STAGES >= 2, "a block's values are released only once the keys after the next have come");
static_assert(WARPGROUPS == 1 || RESIDENT == 1, "several warpgroups take all of an SM's registers");
static_assert(!(STREAMS && TURNS), "fetching queries and taking turns would share a barrier");
static_assert(!GATHERS || WARPGROUPS == 2, "only such a block has a third warpgroup, and registers for it");

struct Rings {
  RingOf<QUERY_STAGES, BM * ROW_BYTES> q;
  RingOf<STAGES, BN * KEY_BYTES> k;
  RingOf<STAGES, BN * ROW_BYTES> v;
  RingOf<BIAS_STAGES ? BIAS_STAGES : 1, BM * 2 * BN> bias;

  DEVICE Rings(u32 start) {
    q.buffers = start, k.buffers = q.buffers + QUERY_STAGES * BM * ROW_BYTES;
    v.buffers = k.buffers + STAGES * BN * KEY_BYTES, bias.buffers = v.buffers + STAGES * BN * ROW_BYTES;
    q.barriers = start + BUFFER_BYTES, k.barriers = q.barriers + 16 * QUERY_STAGES;
    v.barriers = k.barriers + 16 * STAGES, bias.barriers = v.barriers + 16 * STAGES;
  }
};

// The first keys of the first and the last block that are read for a tile.
struct Keys {
  int first, last;
};

// A part that has no keys reads one block past them, all of which is masked.
DEVICE Keys keys_of(const Problem& p, const Tile& tile) {
  const int blocks = tile.blocks(), skipped = tile.first_block();
  if (!STREAMS) return {skipped * BN, max(blocks - 1, 0) * BN};
  auto start_of = [&](i64 part) { return skipped + (int)((blocks - skipped) * part / p.splits); };
  const int first = start_of(blockIdx.y), end = start_of(blockIdx.y + 1);
  return first < end ? Keys{first * BN, (end - 1) * BN} : Keys{blocks * BN, blocks * BN};
}

// This block's tiles. With PAIRS, a long tile and a short one of the same head make up each share of the work.
template <typename Work>
DEVICE void for_each_tile(const Problem& p, Work work) {
  const int tiles = Tile::per_head(p), pairs = (tiles + 1) / 2;
  const int shares = PAIRS ? p.batch * HEADS * pairs : Tile::count(p);
  bool second = false;
  _Pragma("unroll 1") for (int share = blockIdx.x; share < shares; share += second ? 0 : gridDim.x) {
    const int near = share % pairs, far = tiles - 1 - near;
    const Tile tile(p, PAIRS ? share / pairs * tiles + (second ? far : near) : BACKWARDS ? shares - 1 - share : share);
    second = PAIRS && !second && near != far;
    if (tile.has(0)) work(tile, keys_of(p, tile));
  }
}

template <int COUNT, int BYTES, int BOX, typename Ring>
DEVICE void feed(Ring& ring, const TensorMap& map, int row, int2 head_and_batch, int first_byte = 0) {
  ring.wait_until_empty();
  barrier_expect(ring.full(), COUNT * BYTES);
  UNROLL for (int at = 0; at < BYTES; at += BOX)
    load_box(ring.data() + at * COUNT, map, first_byte + at, row, head_and_batch, ring.full(), STREAMS ? EVICT_FIRST : EVICT_NORMAL);
  ring.advance();
}

// A consumer's load from L2 would wait behind all that the rings have asked for. So the bias is brought into L1 early.
DEVICE void prefetch_key_bias(const Problem& p, const Tile& tile, int first_key) {
  const T* bias = p.bias + tile.sequence * p.bias_batch + tile.first_head * p.bias_head;
  UNROLL for (int i = 0; i < BN + 15; i += 16)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(bias + max(min(first_key + i, p.longest - 1), 0)));
}

DEVICE void produce(const Params& params, Rings rings) {
  for_each_tile(params.problem, [&](const Tile& tile, Keys keys) {
    if (!STREAMS) feed<BM, ROW_BYTES, 128>(rings.q, params.q, tile.first_token + tile.top, {tile.first_head, tile.batch});
    _Pragma("unroll 1") for (int row = tile.first_token + keys.last; row >= tile.first_token + keys.first; row -= BN) {
      feed<BN, KEY_BYTES, KEY_BOX>(rings.k, params.k, row, {tile.kv_head(), tile.batch});
      if (KEY_BIAS) prefetch_key_bias(params.problem, tile, row - tile.first_token);
      const int2 shared_by = {params.problem.bias_head ? tile.first_head : 0, params.problem.bias_batch ? tile.sequence : 0};
      if (BIAS_STAGES) feed<BM, 2 * BN, 128>(rings.bias, params.bias, tile.top, shared_by, 2 * (row - tile.first_token));
      feed<BN, ROW_BYTES, 128>(rings.v, params.v, row, {tile.kv_head(), tile.batch});
    }
  });
}

#if PAGED || INT8_CACHE
// Fills a buffer with keys or values. Each warp takes 16 rows of every 64.
template <typename Ring>
DEVICE void gather(Ring& ring, const Cache& cache, const Tile& tile, int first_key, bool of_values) {
  constexpr int UNITS = WIDTH * CACHED_BYTES / 16;
  const int top = threadIdx.x % 128 / 32 * 16;
  auto rows = [&](int i) { return cache.rows_of(of_values, tile.sequence, tile.kv_head(), first_key + top + 64 * i, tile.keys); };
  auto place = [&](int i, int row, int unit) { return tile_unit<BN>(ring.data(), top + 64 * i + row, unit); };
#if INT8_CACHE
  uint4 codes[BN / 64][UNITS / 2];
  UNROLL for (int i = 0; i < BN / 64; i++)
    rows(i).template for_each_unit<UNITS>([&](int n, int, int, const u8* from, bool exists) { codes[i][n] = fetch<true>(from, 0, exists); });
  ring.wait_until_empty();
  UNROLL for (int i = 0; i < BN / 64; i++)
    CachedRows{}.for_each_unit<UNITS>([&](int n, int row, int unit, const u8*, bool) {
      UNROLL for (int half = 0; half < 2; half++) {
        const u32 low = word(codes[i][n], 2 * half), high = word(codes[i][n], 2 * half + 1);
        unit_at(place(i, row, 2 * unit + half)) = {from_int8(low, 0), from_int8(low, 1), from_int8(high, 0), from_int8(high, 1)};
      }
    });
#else
  ring.wait_until_empty();
  UNROLL for (int i = 0; i < BN / 64; i++) rows(i).template request<UNITS>([&](int row, int unit) { return place(i, row, unit); });
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  publish_stores();
  barrier_arrive(ring.full());
  ring.advance();
}

DEVICE void produce_by_gathering(const Params& params, Rings rings) {
  for_each_tile(params.problem, [&](const Tile& tile, Keys keys) {
    if (threadIdx.x == CONSUMERS) feed<BM, ROW_BYTES, 128>(rings.q, params.q, tile.first_token + tile.top, {tile.first_head, tile.batch});
    __syncwarp();
    _Pragma("unroll 1") for (int key = keys.last; key >= keys.first; key -= BN)
      gather(rings.k, params.problem.cache, tile, key, false), gather(rings.v, params.problem.cache, tile, key, true);
  });
}
#endif

template <typename Ring>
DEVICE void release(Ring& ring) {
  if (threadIdx.x % 32 == 0) barrier_arrive(ring.empty());
  ring.advance();
}

struct Consumer {
  const Problem& p;
  Rings rings;
  int warp = uniform_warp(), warpgroup = warp / 4;

  DEVICE void await_turn() const {
    if (TURNS) meet(1 + warpgroup, 256);
  }

  DEVICE void pass_turn() const {
    if (TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup + 1 == WARPGROUPS ? 1 : 2 + warpgroup) : "memory");
  }

  DEVICE void start_scores(Scores& sums, const QueryCodes& codes) const {
    const u64 q = matrix_at(rings.q.data() + warpgroup * 64 * 128), k = matrix_at<KEY_BOX>(rings.k.data());
    wgmma_begin();
    UNROLL for (int step = 0; step < KEY_BYTES / 32; step++) {
      const u64 b = k + step / 4 * BN * 8 + step % 4 * 2;
#if ROWS == INT8
      WGMMA(SCORES, "k32.s32.s8.s8", "", FOUR(codes + 4 * step), "l"(b), "r"(step));
#else
      WGMMA(SCORES, FLOATS, ", 1, 1, 0, 0", "l"(q + step / 4 * BM * 8 + step % 4 * 2), "l"(b), "r"(step));
#endif
    }
    wgmma_commit();
  }

  DEVICE void start_values(Outputs& sums, const u32 (&weights)[BN / 4]) const {
    const u64 v = matrix_at(rings.v.data(), BN * 128);
    rings.v.wait_until_full();
    wgmma_begin();
    UNROLL for (int step = 0; step < BN / 16; step++)
      WGMMA(OUTPUTS, FLOATS, ", 1, 1, 1", FOUR(weights + 4 * step), "l"(v + 128 * step), "r"(1));
    wgmma_commit();
  }

  // Through this warp's rows of the queries' buffer, to leave in whole lines.
  DEVICE void store(const Tile& tile, const Softmax& softmax, const Outputs& outputs) const {
    const int lane = threadIdx.x % 32;
    const float inverse[2] = {inverse_or_zero(softmax.row_total(0)), inverse_or_zero(softmax.row_total(1))};
    UNROLL for (int unit = 0; unit < WIDTH / 8; unit += 2) {
      u32 four[4];
      UNROLL for (int i = 0; i < 4; i++) four[i] = scaled_pair(outputs + 4 * unit + 2 * i, inverse[i % 2]);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(tile_unit(rings.q.data(), 16 * warp + lane % 16, unit + lane / 16)), FOUR(four) : "memory");
    }
    __syncwarp();
    const int first = 16 * warp + lane / 8;
    T* y = p.y + tile.place(p, first) * HEAD;
    UNROLL for (int r = 0; r < 16; r += 4)
      UNROLL for (int box = 0; box < WIDTH / 8; box += 8) {
        const int unit = box + lane % 8;
        const uint4 eight = unit_at(tile_unit(rings.q.data(), first + r, unit));
        if (tile.has(first + r) && 8 * unit < HEAD) *(uint4*)(y + r * HEADS * HEAD + 8 * unit) = eight;
      }
    publish_stores();
    __syncwarp();
  }

  // Rows past the last sequence, or past a cache's keys, may hold NaN. Even a weight of 0 would pass that on.
  DEVICE void clear_spare_values(const Tile& tile, int first_key) const {
    const int real = (CACHED ? tile.keys : p.sizes[p.batch] - tile.first_token) - first_key;
    if (real >= BN) return;
    rings.v.wait_until_full();
    for (int i = threadIdx.x; i < BN * ROW_BYTES / 16; i += CONSUMERS)
      if (i / 8 % BN >= real) unit_at(rings.v.data() + 16 * i) = {};
    publish_stores();
    meet(1 + WARPGROUPS, CONSUMERS);
  }

  // No box of the copy engine has queries in the order in which heads take turns.
  DEVICE void fetch_queries(const Tile& tile) const {
    meet(1, CONSUMERS);  // Every warp has finished with the tile before.
    UNROLL for (int i = threadIdx.x; i < BM * ROW_BYTES / 16; i += CONSUMERS) {
      const int row = i / (ROW_BYTES / 16), unit = i % (ROW_BYTES / 16);
      const T* from = p.q + tile.batch * p.q_batch + tile.head(row) * p.q_head + (i64)tile.query(row) * p.pitch;
      const bool exists = tile.has(row) && 8 * unit < HEAD;
      copy_async(tile_unit(rings.q.data(), row, unit), exists ? from + 8 * unit : p.q, exists ? 16 : 0);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    publish_stores();
    meet(1, CONSUMERS);
  }

  DEVICE void weigh(Softmax& softmax, Scores& scores, int first_key) {
    if (BIAS_STAGES) rings.bias.wait_until_full(), softmax.bias_tile = rings.bias.data();
    softmax.weigh(scores, first_key);
    if (BIAS_STAGES) __syncwarp(), release(rings.bias);
  }

  DEVICE void attend(const Tile& tile, Keys keys) {
    Softmax softmax(p, tile, warp);
    QueryCodes codes;
    Scores scores;
    Outputs outputs = {};
    u32 weights[BN / 4];
    auto narrow_weights = [&] {
      UNROLL for (int i = 0; i < BN / 4; i++) weights[i] = scaled_pair(scores + 2 * i);
      pin(weights), pin(outputs);
    };
    int key = keys.last;
    if (STREAMS) fetch_queries(tile);
    if ((VARLEN || CACHED) && !GATHERS) clear_spare_values(tile, key);
    softmax.expect(key);
    if (!STREAMS) rings.q.wait_until_full();
    if (ROWS == INT8) {
      softmax.quantize(codes, [&](int row, int column) {
        return ((const Pair*)&unit_at(tile_unit(rings.q.data(), 16 * warp + row, column / 8)))[column % 8 / 2];
      });
      pin(codes);
    }
    rings.k.wait_until_full();
    start_scores(scores, codes);
    wgmma_wait<0>(), pin(scores);
    release(rings.k);
    weigh(softmax, scores, key);
    narrow_weights();
    if (key != keys.first) rings.k.wait_until_full();
    _Pragma("unroll 1") while ((key -= BN) >= keys.first) {
      softmax.expect(key);
      await_turn();
      start_scores(scores, codes);
      start_values(outputs, weights);
      pass_turn();
      wgmma_wait<1>(), pin(scores);
      release(rings.k);
      weigh(softmax, scores, key);
      pin(scores);
      // This branch keeps the assembler from waiting for the values any earlier.
      if (key != keys.first) rings.k.wait_until_full();
      wgmma_wait<0>(), pin(outputs), pin(scores);
      release(rings.v);
      softmax.rescale(outputs);
      narrow_weights();
    }
    start_values(outputs, weights);
    wgmma_wait<0>(), pin(outputs);
    release(rings.v);
    scale_outputs<false>(p, tile.kv_head(), outputs);
    if (STREAMS) return store_rows(p, tile, softmax, outputs);
    store(tile, softmax, outputs);
    release(rings.q);
  }

  DEVICE void consume() {
    if (warpgroup == WARPGROUPS - 1) pass_turn();
    for_each_tile(p, [&](const Tile& tile, Keys keys) { attend(tile, keys); });
    if (warpgroup == 0) await_turn();
  }
};

extern "C" __global__ void __launch_bounds__(Roles::ALL, RESIDENT) attend(const __grid_constant__ Params params) {
  extern __shared__ u8 memory[];
  const Rings rings((shared_address(memory) + 1023) & ~1023u);
  if (threadIdx.x == CONSUMERS) {
    prefetch_map(params.q);
    if (!GATHERS) prefetch_map(params.k), prefetch_map(params.v);
    rings.q.init(1, BM / 16), rings.k.init(GATHERS ? 128 : 1, BM / 16), rings.v.init(GATHERS ? 128 : 1, BM / 16);
    if (BIAS_STAGES) prefetch_map(params.bias), rings.bias.init(1, BM / 16);
    publish_stores();
  }
  __syncthreads();
  wait_for_inputs();
  let_next_launch_start();
  if (const int warp = uniform_warp(); warp >= CONSUMERS / 32) {
    Roles::become_producer();
#if PAGED || INT8_CACHE
    produce_by_gathering(params, rings);
#else
    if (warp == CONSUMERS / 32 && is_elected()) produce(params, rings);
#endif
  } else {
    Roles::become_consumer();
    Consumer{params.problem, rings}.consume();
  }
}
