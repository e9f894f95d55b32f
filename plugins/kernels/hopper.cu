// The product for sm_90. Persistent blocks compute BM x BN tiles: one thread feeds a ring of STAGES blocks of K through
// the copy engine, and a warpgroup for every 64 rows multiplies them. The CLUSTER blocks of a cluster take tiles of the
// same channels, and each loads a slice of their weights.
//
// A finished tile waits in registers as 16-bit pairs and leaves in boxes of BOX columns during the next tile's
// products. Otherwise every SM would stall on its stores at the same moment. BOX is 0 where the copy engine can't
// write y, and threads then store it themselves.
//
// Between two tiles the tensor cores idle, so as little as possible happens there. The next tile is found, and its
// scales are requested, during this one's last product over the codes.
#include "copy_engine.cuh"
#include "product.cuh"
#include "wgmma.cuh"

PARAMETER(BN);  // the channels in a tile
PARAMETER(CLUSTER);
PARAMETER(BOX);
PARAMETER(BUFFERS);     // the boxes that a warp has on their way out
PARAMETER(WIDE);        // whether consumers need more than an even share of the registers
PARAMETER(KEPT_STEPS);  // the steps of 32 bytes that a block of outlier columns has
PARAMETER(FIRST);       // the form of the product that starts the sums
PARAMETER(TILE);        // the form of the one that adds to them
PARAMETER(ROPE);        // whether y is Q, K and V, and the first two get RoPE
PARAMETER(NORMED);      // and before that an RMSNorm on each head

struct HeadSteps {
  const T *gamma, *cos, *sin;
  int table_rows;
  float epsilon;
};

#if ROPE
#include "tile_heads.cuh"
#endif

struct Params {
  TensorMap codes, levels, kept, outlier_weight, y;
  Product product;
  const u8* stored_outliers;
  HeadSteps steps;
};

constexpr int CONSUMERS = 2 * BM, WARPS = CONSUMERS / 32;
constexpr int STAGE_BYTES = (BM + BN) * BLOCK_BYTES, BOX_BYTES = 16 * 2 * BOX;
constexpr int CHANNEL_BYTES = BN * (NORMED ? 10 : 8);  // [BN / 2] of 2 scales and 2 biases, and then any gamma
// Shared memory, from an address that is a multiple of 1,024:
constexpr int BOXES_AT = STAGES * STAGE_BYTES;                          // [WARPS][BUFFERS] boxes of 16 rows
constexpr int CHANNELS_AT = BOXES_AT + WARPS * BUFFERS * BOX_BYTES;     // [warpgroups][2] of CHANNEL_BYTES
constexpr int BARRIERS_AT = CHANNELS_AT + BM / 64 * 2 * CHANNEL_BYTES;  // [STAGES] of full, empty

typedef RingOf<STAGES, STAGE_BYTES> Ring;
typedef RolesOf<CONSUMERS, WIDE ? 232 : 0, 40> Roles;
constexpr Needs NEEDS_OF_hopper = {Roles::ALL, 1023 + BARRIERS_AT + 16 * STAGES, CLUSTER};
static_assert(!EXPERTS || CLUSTER == 1, "the tiles of a cluster could have different experts");
static_assert(STAGES >= 2, "a buffer is released only once the next one is full");
static_assert(BN % (8 * CLUSTER) == 0, "a cluster's blocks load equal slices of 8 channels or more");
static_assert(BN % (BOX ? BOX : 1) == 0, "a tile leaves in whole boxes");

// This block's tiles. A cluster's blocks all run as many, also past the edge of y.
struct Tiles {
  int down, across, band, at = blockIdx.x / CLUSTER;

  DEVICE Tiles(const Product& p)
      : down(ceil_div(TOKEN_COUNT(p), BM * CLUSTER)), across(ceil_div(p.n, BN)), band(p.band) {}
  DEVICE bool remain() const { return at < down * across; }
  DEVICE void advance() { at += gridDim.x / CLUSTER; }
  DEVICE int2 corner() const {
    const int2 tile = tile_at(at, down, across, band);
    return make_int2((tile.x * CLUSTER + blockIdx.x % CLUSTER) * BM, tile.y * BN);
  }
};

DEVICE void produce(const Params& params, Ring ring, Tiles tiles) {
  const Product& p = params.product;
  const int slice = blockIdx.x % CLUSTER * (BN / CLUSTER);
  const u64 policy = weight_policy(tiles.down);
  // TMA is slow to fill rows with zeros, so a box has no more of them than there are tokens. The others hold anything.
  const int stage_bytes = (min(p.m, BM) + BN) * BLOCK_BYTES;
  for (; tiles.remain(); tiles.advance()) {
    const int2 corner = tiles.corner();
    const int left = stored_base(p, corner.x) + corner.y + slice;
    auto stream = [&](const TensorMap& a, const TensorMap& b, int bytes) {
      for (int at = 0; at < bytes; at += BLOCK_BYTES, ring.advance()) {
        ring.wait_until_empty();
        barrier_expect(ring.full(), stage_bytes);
        load_box<CLUSTER>(ring.data() + (BM + slice) * BLOCK_BYTES, b, at, left, ring.full(), policy);
        load_box<1>(ring.data(), a, at, corner.x, ring.full());
      }
    };
    stream(params.codes, params.levels, p.k_bytes);
    stream(params.kept, params.outlier_weight, p.kept_bytes);
  }
}

// One warp's 16 rows of a finished tile.
struct Outbox {
  static constexpr int COUNT = BOX ? BN / (BOX ? BOX : 1) : 0;
  u32 pairs[BN / 4];  // for every 8 columns: row lane / 4, and 8 rows on
  u32 memory, buffer = 0;
  int top, left, sent = COUNT;

  // Naming C in the instruction keeps the branches apart. Merged, they would index `pairs`, and so move it to memory.
  template <int C>
  DEVICE void fill(u32 row_address, u32 swizzle) {
    if constexpr (C < COUNT) {
      if (C != sent) return fill<C + 1>(row_address, swizzle);
    UNROLL for (int unit = 0; unit < BOX / 8; unit += 2) {
        const u32* four = pairs + C * BOX / 4 + 2 * unit;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; /* box %5 */"
                     ::"r"(row_address + (unit ^ swizzle) * 16), FOUR(four), "n"(C) : "memory");
      }
    }
  }

  DEVICE void send_next(const TensorMap& y) {
    if (sent == COUNT) return;
    const int lane = threadIdx.x % 32, row = lane % 16;
    const u32 box = memory + buffer * BOX_BYTES, swizzle = BOX == 64 ? row % 8 : row / 2 % 4;
    if (lane == 0) wait_for_stores<BUFFERS - 1>();
    __syncwarp();
    fill<0>(box + row * 2 * BOX, lane / 16 ^ swizzle);
    publish_stores();
    __syncwarp();
    if (lane == 0) store_box(y, 2 * (left + sent * BOX), top, box);
    sent++, buffer = (buffer + 1) % BUFFERS;
  }

  DEVICE void send_all(const TensorMap& y) {
    while (sent < COUNT) send_next(y);
  }
};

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
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4, lane = threadIdx.x % 32;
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
  DEVICE void release() const { barrier_arrive_in_each<CLUSTER>(in_use, lane); }

  // Tiles take turns at two buffers for their channels' scales and biases.
  DEVICE Place request_place(int2 corner, u32 turn) const {
    const u32 to = ring.buffers + CHANNELS_AT + (2 * warpgroup + turn) * CHANNEL_BYTES;
    const int base = stored_base(p, corner.x);
    for (int j = threadIdx.x % 128; j < BN; j += 128) {
      const int channel = base + min(corner.y + j, p.n - 1);
      copy_word_async(to + j / 2 * 16 + j % 2 * 4, p.scale + channel);
      copy_word_async(to + j / 2 * 16 + j % 2 * 4 + 8, p.bias + channel);
#if NORMED
      if (j % 2 == 0 && channel < CHANGED_COLUMNS) copy_word_async(to + BN * 8 + 2 * j, params.steps.gamma + channel);
#endif
    }
    return {corner, to, {row_scale_of(p, row(corner)), row_scale_of(p, row(corner) + 8)}};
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
  DEVICE void sum_codes() {
    start_codes(true), advance();
    outbox.send_next(params.y);
    _Pragma("unroll 1") for (int at = BLOCK_BYTES; at < p.k_bytes; at += BLOCK_BYTES) {
      start_codes(false);
      wgmma_wait<1>(), release(), advance();
      outbox.send_next(params.y);
    }
    outbox.send_all(params.y);
  }

  DEVICE void request_epilogue(int2 corner) {
#if ROPE
    heads.request(params.steps, row(corner));
#elif BOX && RESIDUAL
    UNROLL for (int i = 0; i < BN / 4; i++) {
      const int at = column(corner) + i / 2 * 8;
      const T* from = p.residual + (i64)min(row(corner) + i % 2 * 8, p.m - 1) * p.n + at;
      if (at < p.n) asm volatile("ld.global.b32 %0, [%1];" : "=r"(outbox.pairs[i]) : "l"(from));
    }
    // No registers are left for the gates, so they wait in L1. A lane asks for every fourth of the sectors.
    UNROLL for (int i = 0; GATE && i < ceil_div(BN, 64); i++)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(gate_of(corner, 0) + min(corner.y + 64 * i + lane % 4 * 16, p.n - 2)));
#endif
  }

  // KEPT_STEPS of 32 bytes are taken from a block, which is less than all of it where the outlier columns are few.
  DEVICE void sum_outliers() {
    pin(sums);
    _Pragma("unroll 1") for (int at = 0; at < p.kept_bytes; at += BLOCK_BYTES, advance()) {
      ring.wait_until_full();
      wgmma_begin();
      UNROLL for (int i = 0; i < KEPT_STEPS; i++) add_outliers(sums, tokens() + 2 * i, weights() + 2 * i);
      wgmma_commit();
      if (at) wgmma_wait<1>(), release();
    }
    wgmma_wait<0>(), release(), pin(sums);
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
#if BOX && RESIDUAL
      Pair gate = 0;
      if (GATE && i / 2 * 8 < columns) asm volatile("ld.global.b32 %0, [%1];" : "=r"(gate) : "l"(gates[i % 2] + i / 2 * 8));
      outbox.pairs[i] = with_residual(a, b, gate, outbox.pairs[i]);
#elif BOX
      outbox.pairs[i] = pack(a, b);
#else
      store_pair(p, row(place.corner) + i % 2 * 8, column(place.corner) + i / 2 * 8, a, b);
#endif
    }
    outbox.top = place.corner.x + 16 * warp, outbox.left = place.corner.y, outbox.sent = 0;
  }

  DEVICE void run(Tiles tiles) {
    outbox.memory = ring.buffers + BOXES_AT + warp * BUFFERS * BOX_BYTES;
    Place next = request_place(tiles.corner(), 0);
    for (u32 turn = 1; tiles.remain(); turn ^= 1) {
      sum_codes();
      const Place place = next;
      request_epilogue(place.corner);
      asm volatile("cp.async.wait_all; bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
      tiles.advance();
      if (tiles.remain()) next = request_place(tiles.corner(), turn);
      wgmma_wait<0>(), release(), pin(sums);
      UNROLL for (int i = 0; i < BN / 2; i++) sums[i] = rescaled(sums[i], place.row_scale[i / 2 % 2]);
      if (KEPT_STEPS) sum_outliers();
      if (!is_padding(p, place.corner.x, 16 * warp)) finish(place);
    }
    outbox.send_all(params.y);
    if (lane == 0) wait_for_stores<0>();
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
  const u32 start = (shared_address(memory) + 1023) & ~1023u;
  const Ring ring = {start, start + BARRIERS_AT};
  const Tiles tiles(params.product);
  if (COUNTED && !tiles.remain()) return wait_for_inputs();
  if (threadIdx.x < CONSUMERS) {
    prefetch_channels(params, tiles.corner());
  } else if (threadIdx.x == CONSUMERS) {
    prefetch_map(params.codes), prefetch_map(params.levels);
    if (params.product.kept_bytes) prefetch_map(params.kept), prefetch_map(params.outlier_weight);
    if (BOX) prefetch_map(params.y);
    ring.init(1, WARPS * CLUSTER);
    publish_barriers();
  }
  __syncthreads();
  if (CLUSTER > 1) cluster_meet();
  wait_for_inputs();
  let_next_launch_start();
  if (threadIdx.x >= CONSUMERS) {
    Roles::become_producer();
    if (threadIdx.x == CONSUMERS) produce(params, ring, tiles);
    __syncwarp();
  } else {
    Roles::become_consumer();
    Consumer{params, ring}.run(tiles);
  }
  if (CLUSTER > 1) cluster_meet();  // the others still signal this block's barriers
}
