// The product for sm_90. Persistent blocks compute BM x BN tiles: one thread feeds a ring of STAGES blocks of K through
// the copy engine, and a warpgroup for every 64 rows multiplies them. The CLUSTER blocks of a cluster take tiles of the
// same channels, and each loads a slice of their weights. A residual comes through the ring too, after the codes.
//
// A finished tile waits in registers as 16-bit pairs and leaves during the next tile's products, as outbox.cuh
// describes. Otherwise every SM would stall on its stores at the same moment.
//
// Between two tiles the tensor cores idle, so as little as possible happens there. The next tile is found, and its
// scales are requested, during this one's last product over the codes.
//
// Where the tiles are fewer than the SMs, latency is all that counts. Each then has PARTS blocks to itself, which share
// out K and join their sums through the shared memory of a cluster.
#include "mma.cuh"
#include "outbox.cuh"
#include "product.cuh"

PARAMETER(CLUSTER);
PARAMETER(PARTS);       // or 0 for persistent blocks
PARAMETER(ROOMY);       // whether the ring holds all that a block reads, so that no buffer is used twice
PARAMETER(SHALLOW);     // whether a tile has more boxes than blocks of K
PARAMETER(WIDE);        // whether consumers need more than an even share of the registers
PARAMETER(KEPT_STEPS);  // the steps of 32 bytes that a block of outlier columns has
PARAMETER(FIRST);       // the form of the product that starts the sums
PARAMETER(TILE);        // the form of the one that adds to them
PARAMETER(ROPE);        // whether y is Q, K and V, and the first two get RoPE
PARAMETER(NORMED);      // and before that an RMSNorm on each head
PARAMETER(NEXT_ADD);    // whether the residual is the next layer's addend, which joins a result that is already rounded

struct HeadSteps {
  const T *gamma, *cos, *sin;
  int table_rows;
  float epsilon;
};

#if ROPE
#include "tile_heads.cuh"
#endif

struct Params {
  TensorMap codes, levels, kept, outlier_weight, y, residual;
  Product product;  // Its `k_bytes` are those of one part.
  const u8* stored_outliers;
  HeadSteps steps;
};

constexpr int CONSUMERS = 2 * BM, WARPS = CONSUMERS / 32;
constexpr int BLOCKS_OF_TILE = PARTS ? PARTS : 1, SLICES = CLUSTER > HALVES ? CLUSTER : HALVES;
constexpr int STAGE_BYTES = (BM + BN) * BLOCK_BYTES;
constexpr int CHANNEL_BYTES = BN * (NORMED ? 10 : 8);  // [BN / 2] of 2 scales and 2 biases, and then any gamma
constexpr int INBOX_BYTES = (BLOCKS_OF_TILE - 1) * BM / BLOCKS_OF_TILE * BN * 4;
// The boxes of the residual have all of a tile's rows. A buffer holds so many of them.
constexpr int RESIDUAL_BOXES = RESIDUAL ? BOXES : 0, BOXES_A_STAGE = STAGE_BYTES / (BOX ? WARPS * BOX_BYTES : 1);
// Shared memory, from an address that is a multiple of 1,024:
constexpr int BOXES_AT = STAGES * STAGE_BYTES;                            // [WARPS][BUFFERS] boxes of 16 rows
constexpr int CHANNELS_AT = BOXES_AT + WARPS * BUFFERS * BOX_BYTES;       // [warpgroups][2] of CHANNEL_BYTES
constexpr int BARRIERS_AT = CHANNELS_AT + WARPS / 4 * 2 * CHANNEL_BYTES;  // [STAGES] of full, empty
constexpr int INBOX_AT = BARRIERS_AT + 16 * STAGES;  // with several parts: a barrier, and the others' sums

typedef RingOf<STAGES, STAGE_BYTES> Ring;
typedef RolesOf<CONSUMERS, WIDE ? 232 : 0, 40> Roles;
constexpr Needs NEEDS_OF_hopper = {Roles::ALL, 1023 + INBOX_AT + (PARTS > 1 ? 16 + INBOX_BYTES : 0),
                                   CLUSTER * BLOCKS_OF_TILE};
static_assert(!EXPERTS || CLUSTER == 1, "the tiles of a cluster could have different experts");
static_assert(STAGES >= 2 || ROOMY, "a buffer is released only once the next one is full");
static_assert(RESIDUAL_BOXES <= (STAGES - 1) * BOXES_A_STAGE,
              "the last codes keep their buffer while the residual comes");
static_assert(BN % (8 * SLICES) == 0, "the weights come in equal slices of 8 channels or more");
static_assert(PARTS ? CLUSTER == 1 && BM == 64 && WARPS % BLOCKS_OF_TILE == 0 : !ROOMY, "parts have one tile");
static_assert(!NEXT_ADD || (RESIDUAL_BOXES && !GATE), "the addend comes through the ring");
static_assert(!GATES || !(RESIDUAL || ROPE || EXPERTS), "an activation follows a layer's plain result");

// This block's tiles. A cluster's blocks all run as many, also past the edge of y.
struct Tiles {
  int down, across, band, at = blockIdx.x / (CLUSTER * BLOCKS_OF_TILE);
  int2 corner = find();  // This takes hundreds of cycles, so the first is found before the wait for inputs.

  DEVICE Tiles(const Product& p)
      : down(ceil_div(TOKEN_COUNT(p), BM * CLUSTER)), across(ceil_div(p.n, BN)), band(p.band) {}
  DEVICE bool remain() const { return at < down * across; }

  // Return whether there is another.
  DEVICE bool advance() {
    at += gridDim.x / CLUSTER;
    if (PARTS || !remain()) return false;
    corner = find();
    return true;
  }

  DEVICE int2 find() const {
    const int2 tile = tile_at(at, down, across, band);
    return make_int2((tile.x * CLUSTER + blockIdx.x % CLUSTER) * BM, tile.y * BN);
  }
};

// Return the channel that is number j in the tile that starts at `left`.
DEVICE int channel_of(const Product& p, int left, int j) {
  return GATES ? left / 2 + j % (BN / 2) + j / (BN / 2) * (p.n / 2) : left + j;
}

DEVICE void produce(const Params& params, Ring ring, Tiles tiles) {
  const Product& p = params.product;
  const int slice = blockIdx.x % CLUSTER * (BN / CLUSTER);
  const u64 policy = weight_policy(tiles.down);
  // TMA is slow to fill rows with zeros, so a box has no more of them than there are tokens. The others hold anything.
  const int rows = min(p.m, BM);
  auto take_buffer = [&](int bytes) {
    if (!ROOMY) ring.wait_until_empty();
    barrier_expect(ring.full(), bytes);
  };
  do {
    const int2 corner = tiles.corner;
    const int left = stored_base(p, corner.x) + channel_of(p, corner.y, slice);
    auto stream = [&](const TensorMap& a, const TensorMap& b, int first, int bytes, bool are_codes) {
      _Pragma("unroll 1") for (int at = first; at < first + bytes; at += BLOCK_BYTES, ring.advance()) {
        take_buffer((rows + BN) * BLOCK_BYTES);
        load_box<CLUSTER>(ring.data() + (BM + slice) * BLOCK_BYTES, b, at, left, ring.full(), policy);
        if (SLICES > CLUSTER)
          load_box<1>(ring.data() + (BM + BN / 2) * BLOCK_BYTES, b, at, left + p.n / 2, ring.full(), policy);
        load_box<1>(ring.data(), a, at, corner.x, ring.full());
        // All blocks come to their residual at the same moment, which is more than memory could serve.
        if (const int box = at / BLOCK_BYTES; !PARTS && are_codes && box < RESIDUAL_BOXES)
          prefetch_box(params.residual, 2 * (corner.y + box * BOX), corner.x);
      }
    };
    stream(params.codes, params.levels, blockIdx.x % BLOCKS_OF_TILE * p.k_bytes, p.k_bytes, true);
  UNROLL for (int first = 0; first < RESIDUAL_BOXES; first += BOXES_A_STAGE, ring.advance()) {
      const int count = min(BOXES_A_STAGE, RESIDUAL_BOXES - first);
      take_buffer(count * rows * 2 * BOX);
      UNROLL for (int i = 0; i < count; i++)
        load_box<1>(ring.data() + i * WARPS * BOX_BYTES, params.residual, 2 * (corner.y + (first + i) * BOX), corner.x,
                    ring.full());
    }
    stream(params.kept, params.outlier_weight, 0, p.kept_bytes, false);
  } while (tiles.advance());
}

typedef u32 Sums[BN / 2];

// One step over the operands `a` and `b`, which are in this format.
#define STEP(OF, FORMAT, add)                                                                                  \
  if constexpr (FORMAT == INT8) WGMMA(OF, "k32.s32.s8.s8", "", "l"(a), "l"(b), "r"(add));                      \
  else if constexpr (FORMAT == E4M3) WGMMA(OF, "k32.f32.e4m3.e4m3", ", 1, 1", "l"(a), "l"(b), "r"(add));       \
  else if constexpr (DTYPE == FLOAT32) WGMMA(OF, "k8.f32.tf32.tf32", ", 1, 1", "l"(a), "l"(b), "r"(add));      \
  else WGMMA(OF, FLOATS, ", 1, 1, 0, 0", "l"(a), "l"(b), "r"(add))

// The first step only writes the sums. So their registers are free between tiles.
DEVICE void set_to_codes(Sums& sums, u64 a, u64 b) { STEP(FIRST, ROWS, 0); }
DEVICE void add_codes(Sums& sums, u64 a, u64 b) { STEP(TILE, ROWS, 1); }
DEVICE void set_to_outliers(Sums& sums, u64 a, u64 b) { STEP(FIRST, UNROUNDED, 0); }
DEVICE void add_outliers(Sums& sums, u64 a, u64 b) { STEP(TILE, UNROUNDED, 1); }

// Where a thread's part of a tile lies, and what it is scaled by.
struct Place {
  int2 corner;
  u32 channels;  // in shared memory
  float row_scale[2];
};

struct Consumer {
  const Params& params;
  Ring ring;
  const Product& p = params.product;
  const int warp = uniform_warp(), warpgroup = warp / 4, lane = threadIdx.x % 32;
  u32 in_use = 0;  // the barrier of the last buffer whose products have started
  Sums sums;
  Outbox outbox;
#if ROPE
  TileHeads heads;
#endif

  DEVICE u64 tokens() const { return matrix_at(ring.data() + warpgroup * 64 * BLOCK_BYTES); }
  DEVICE u64 weights() const { return matrix_at(ring.data() + BM * BLOCK_BYTES); }
  DEVICE int row(int2 corner) const { return corner.x + 16 * warp + lane / 4; }
  DEVICE int column(int2 corner) const { return corner.y + lane % 4 * 2; }
  DEVICE const T* gate_of(int2 corner, int half) const { return p.gate.of_token(min(row(corner) + 8 * half, p.m - 1)); }
  DEVICE void advance() { in_use = ring.empty(), ring.advance(); }

  DEVICE void release(u32 barrier) const {
    if (!ROOMY) barrier_arrive_in_each<CLUSTER>(barrier, lane);
  }

  // Tiles take turns at two buffers for their channels' scales and biases.
  DEVICE Place request_place(int2 corner, u32 turn) const {
    const u32 to = ring.buffers + CHANNELS_AT + (2 * warpgroup + turn) * CHANNEL_BYTES;
    const int base = stored_base(p, corner.x);
    for (int j = threadIdx.x % 128; j < BN; j += 128) {
      const int channel = base + min(channel_of(p, corner.y, j), p.n - 1);
      copy_word_async(to + j / 2 * 16 + j % 2 * 4, p.scale + channel);
      copy_word_async(to + j / 2 * 16 + j % 2 * 4 + 8, p.bias + channel);
#if NORMED
      if (j % 2 == 0 && channel < CHANGED_COLUMNS) copy_word_async(to + BN * 8 + 2 * j, params.steps.gamma + channel);
#endif
    }
    return {corner, to, {row_scale_of(p, row(corner)), row_scale_of(p, row(corner) + 8)}};
  }

  // A load waits behind all that the ring has asked for, so RoPE's tables are requested as early as can be.
  DEVICE void request_tables(int2 corner) {
#if ROPE
    heads.request(params.steps, row(corner));
#endif
  }

  DEVICE void start_codes(bool first) {
    const u64 a = tokens(), b = weights();
    ring.wait_until_full();
    wgmma_begin();
    if (first) set_to_codes(sums, a, b);
    UNROLL for (int i = first; i < 4; i++) add_codes(sums, a + 2 * i, b + 2 * i);
    wgmma_commit();
  }

  // Returns with the last block's products still running, and the tile before sent.
  DEVICE void sum_codes(int2 corner) {
    auto go_on = [&](int at) {
      advance();
      if (PARTS) return;
      outbox.send_next(params.y);
      if (!SHALLOW && at == max(BOXES - 1, 0) * BLOCK_BYTES) request_tables(corner);  // A box's fence would wait for them.
    };
    if (PARTS) request_tables(corner);
    start_codes(true), go_on(0);
    _Pragma("unroll 1") for (int at = BLOCK_BYTES; at < p.k_bytes; at += BLOCK_BYTES) {
      start_codes(false);
      if (!ROOMY) wgmma_wait<1>(), release(in_use);
      go_on(at);
    }
    if (SHALLOW && !PARTS) outbox.send_all(params.y), request_tables(corner);
  }

  DEVICE void take_residual(int2 corner) {
    UNROLL for (int first = 0; first < RESIDUAL_BOXES; first += BOXES_A_STAGE, ring.advance()) {
      ring.wait_until_full();
      UNROLL for (int box = first; box < min(first + BOXES_A_STAGE, RESIDUAL_BOXES); box++)
        UNROLL for (int unit = 0; unit < BOX / 8; unit += 2)
          load_matrices((u32(&)[4])outbox.pairs[box * BOX / 4 + 2 * unit],
                        place_in_box(ring.data() + ((box - first) * WARPS + warp) * BOX_BYTES, unit));
      __syncwarp();
      release(ring.empty());
    }
    // No registers are left for the gates, so they wait in L1. A lane asks for every fourth of the sectors.
    UNROLL for (int i = 0; BOX && GATE && i < ceil_div(BN, 64); i++)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(gate_of(corner, 0) + min(corner.y + 64 * i + lane % 4 * 16, p.n - 2)));
  }

  // KEPT_STEPS of 32 bytes are taken from a block, which is less than all of it where the outlier columns are few.
  DEVICE void start_outliers(Sums& into, bool first) {
    ring.wait_until_full();
    wgmma_begin();
    if (first) set_to_outliers(into, tokens(), weights());
    UNROLL for (int i = first; i < KEPT_STEPS; i++) add_outliers(into, tokens() + 2 * i, weights() + 2 * i);
    wgmma_commit();
  }

  // With `sets`, they don't add to what was there.
  DEVICE void sum_outliers(Sums& into, bool sets) {
    if (sets) start_outliers(into, true), advance();
    else pin(into);
    _Pragma("unroll 1") for (int at = sets * BLOCK_BYTES; at < p.kept_bytes; at += BLOCK_BYTES, advance()) {
      start_outliers(into, false);
      if (at && !ROOMY) wgmma_wait<1>(), release(in_use);
    }
    wgmma_wait<0>(), release(in_use), pin(into);
  }

  DEVICE bool owns_rows() const { return (warp ^ blockIdx.x) % BLOCKS_OF_TILE == 0; }

  // Each warp's rows are finished by one of the parts, to which the others send their sums.
  DEVICE void join_parts() {
    const u32 barrier = ring.buffers + INBOX_AT;
    auto place = [&](int distance, int i) {
      return barrier + 16 + (((warp / BLOCKS_OF_TILE * (PARTS - 1) + distance - 1) * BN / 8 + i / 4) * 32 + lane) * 16;
    };
    auto as_float = [&](int i) { return __uint_as_float(sums[i]); };
    if (!owns_rows()) {
      UNROLL for (int i = 0; i < BN / 2; i += 4)
        send_to(place((warp ^ blockIdx.x) % BLOCKS_OF_TILE, i), warp % BLOCKS_OF_TILE,
                {as_float(i), as_float(i + 1), as_float(i + 2), as_float(i + 3)}, barrier);
      return;
    }
    barrier_wait(barrier, 0);
    UNROLL for (int distance = 1; distance < PARTS; distance++)
      UNROLL for (int i = 0; i < BN / 2; i++) {
        const u32 other = word(unit_at(place(distance, i)), i % 4);
        sums[i] = ROWS == INT8 ? sums[i] + other : __float_as_uint(as_float(i) + __uint_as_float(other));
      }
  }

  // The outlier columns are added to the scaled sums of the codes. A block that has only one tile doesn't wait for
  // those, and takes registers for a second set.
  DEVICE void complete_sums(const Place& place) {
    constexpr bool APART = ROOMY && KEPT_STEPS && BN <= 128;
    Sums outliers;
    if (APART) sum_outliers(outliers, true);
    wgmma_wait<0>(), release(in_use), pin(sums);
    if (PARTS > 1) join_parts();
    UNROLL for (int i = 0; i < BN / 2; i++) {
      sums[i] = rescaled(sums[i], place.row_scale[i / 2 % 2]);
      if (APART) sums[i] = __float_as_uint(__uint_as_float(sums[i]) + __uint_as_float(outliers[i]));
    }
    if (KEPT_STEPS && !APART) sum_outliers(sums, false);
    if (RESIDUAL) pin(sums);
  }

  DEVICE void finish(const Place& place) {
    const float4* scale_and_bias = (const float4*)__cvta_shared_to_generic(place.channels) + lane % 4;
    const int columns = p.n - column(place.corner);
    const T* gates[] = {gate_of(place.corner, 0) + column(place.corner), gate_of(place.corner, 1) + column(place.corner)};
    auto results = [&](int i) {
      const float4 c = scale_and_bias[i / 2 * 4];
      return float2{fmaf(__uint_as_float(sums[2 * i]), c.x, c.z), fmaf(__uint_as_float(sums[2 * i + 1]), c.y, c.w)};
    };
#if ROPE
    float values[BN / 2];
    UNROLL for (int i = 0; i < BN / 4; i++) values[2 * i] = results(i).x, values[2 * i + 1] = results(i).y;
    const Pair* gamma = (const Pair*)__cvta_shared_to_generic(place.channels + BN * 8);
    heads.apply(params.steps, row(place.corner), place.corner.y, gamma, values);
#endif
    UNROLL for (int i = 0; i < BN / 4; i++) {
#if ROPE
      const float a = values[2 * i], b = values[2 * i + 1];
#else
      const auto [a, b] = results(i);
#endif
#if NEXT_ADD
      outbox.pairs[i] = plus(pack(a, b), outbox.pairs[i]);
#elif BOX && RESIDUAL
      Pair gate = 0;
      if (GATE && i / 2 * 8 < columns) asm volatile("ld.global.b32 %0, [%1];" : "=r"(gate) : "l"(gates[i % 2] + i / 2 * 8));
      outbox.pairs[i] = with_residual(a, b, gate, outbox.pairs[i]);
#elif BOX
      outbox.pairs[i] = pack(a, b);
#else
      store_pair(p, row(place.corner) + i % 2 * 8, column(place.corner) + i / 2 * 8, a, b);
#endif
    }
    outbox.top = place.corner.x + 16 * warp, outbox.left = place.corner.y / HALVES, outbox.sent = 0;
  }

  DEVICE void run(Tiles tiles) {
    outbox.memory = ring.buffers + BOXES_AT + warp * BUFFERS * BOX_BYTES;
    Place next = request_place(tiles.corner, 0);
    bool remain = true;
    for (u32 turn = 1; remain; turn ^= 1) {
      sum_codes(next.corner);
      const Place place = next;
      take_residual(place.corner);
      asm volatile("cp.async.wait_all; bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
      if ((remain = tiles.advance())) next = request_place(tiles.corner, turn);
      complete_sums(place);
      // Without a branch here, the assembler mixes both steps, for which a residual leaves too few registers.
      const bool is_needed = !RESIDUAL || place.corner.x + 16 * warp < p.m;
      if (is_needed && owns_rows() && !is_padding(p, place.corner.x, 16 * warp)) finish(place);
    }
    outbox.send_all(params.y);
    wait_for_stores<0>();
  }
};

// The first tile's small tensors can be on their way while the tokens are still being quantized. Asking for its weights
// too would only hold up the loads of the tokens.
DEVICE void prefetch_channels(const Params& params, int2 corner) {
  const Product& p = params.product;
  const int channels = min(BN, p.n - corner.y);
  if (EXPERTS || corner.x || channels <= 0) return;
  if (threadIdx.x == 32) prefetch(p.scale + corner.y, 4 * channels), prefetch(p.bias + corner.y, 4 * channels);
  if (params.stored_outliers && threadIdx.x == 0)
    prefetch(params.stored_outliers + (i64)corner.y * p.kept_bytes, channels * p.kept_bytes);
}

extern "C" __global__ void __launch_bounds__(Roles::ALL, 1) hopper(const __grid_constant__ Params params) {
  extern __shared__ u8 memory[];
  // Without the shuffle, the assembler works this out again for every buffer.
  const u32 start = __shfl_sync(~0u, (shared_address(memory) + 1023) & ~1023u, 0);
  const Ring ring = {start, start + BARRIERS_AT};
  const int warp = uniform_warp();
  if (COUNTED && !Tiles(params.product).remain()) return wait_for_inputs();
  if (threadIdx.x == CONSUMERS) {
    prefetch_map(params.codes), prefetch_map(params.levels);
    if (params.product.kept_bytes) prefetch_map(params.kept), prefetch_map(params.outlier_weight);
    if (BOX) prefetch_map(params.y);
    if (RESIDUAL_BOXES) prefetch_map(params.residual);
    ring.init(1, WARPS * CLUSTER);
    if (PARTS > 1) barrier_init(start + INBOX_AT, 1), barrier_expect(start + INBOX_AT, INBOX_BYTES);
    publish_barriers();
  }
  __syncthreads();
  if (CLUSTER > 1 || PARTS > 1) cluster_meet();
  // Each role finds its own tiles. What both roles held would have to lie in the few registers below the sums.
  if (warp >= WARPS) {
    Roles::become_producer();
    const Tiles tiles(params.product);
    wait_for_inputs(), let_next_launch_start();
    if (warp == WARPS && is_elected()) produce(params, ring, tiles);
    __syncwarp();
  } else {
    Roles::become_consumer();
    const Tiles tiles(params.product);
    prefetch_channels(params, tiles.corner);
    wait_for_inputs(), let_next_launch_start();
    Consumer{params, ring}.run(tiles);
  }
  if (CLUSTER > 1) cluster_meet();  // the others still signal this block's barriers
}
