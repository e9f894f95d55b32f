// The product for sm_90 with weights that go from shared memory through registers, where they are converted. They are
// the tensor cores' 64-row operand, so a tile is BN channels by BM tokens, and each warpgroup has 64 * TILES channels.
// One thread feeds a ring of STAGES spans of K through the copy engine, and then the outlier columns, 32 at a time.
//
// A cluster does one of two things. Its SHARERS blocks take the same tokens, and each loads a slice of them for all.
// Or, where tiles are too few to fill the GPU, its SPLIT blocks each take a part of K, and then add up a slice of the
// tile.
//
// With LATE_TOKENS the launch before has prepared only the first tokens, and the feeding warpgroup's other three warps
// prepare the rest.
#include "copy_engine.cuh"
#include "fragments.cuh"
#include "product.cuh"
#include "wgmma.cuh"
#if LATE_TOKENS
#include "late_tokens.cuh"
#endif

PARAMETER(TILES);
PARAMETER(WARPGROUPS);
PARAMETER(SHARERS);
PARAMETER(SPLIT);
PARAMETER(LATE_TOKENS);
PARAMETER(WEIGHT_STAGES);  // the buffers of weights, which may be one fewer than STAGES
PARAMETER(REGISTERS);      // those of a consumer, or 0 for an even share
PARAMETER(PRODUCER_REGISTERS);
PARAMETER(GROUP_SHIFT);  // log2 of the columns in a group
PARAMETER(WHOLE_RUNS);   // whether N is a multiple of the run of channels that a thread writes
PARAMETER(TILE);         // the form of the product

struct Params {
  TensorMap codes, levels, kept, outlier_weight;
  Product product;
  const u16* groups;
  int k;
#if LATE_TOKENS
  LateTokens late;
#endif
};

constexpr int CONSUMERS = 128 * WARPGROUPS, BN = 64 * TILES * WARPGROUPS, CLUSTER = SHARERS * SPLIT, OCTETS = BM / 8;
constexpr int KEPT_BYTES = 64;  // of a row of outlier columns in one buffer
constexpr int AHEAD = WEIGHT_STAGES < 4 ? WEIGHT_STAGES : 4;
constexpr int TOKEN_BYTES = CODE_BYTES * BM * BLOCK_BYTES, WEIGHT_BYTES = BN * SPAN_BYTES;  // of a span
// Shared memory starts at a multiple of 1,024, with [STAGES][CODE_BYTES] boxes of tokens.
constexpr int WEIGHTS_AT = STAGES * TOKEN_BYTES;                         // [WEIGHT_STAGES] boxes
constexpr int PARTS_AT = WEIGHTS_AT + WEIGHT_STAGES * WEIGHT_BYTES;      // [SPLIT][OCTETS / SPLIT][TILES][CONSUMERS]
constexpr int ROW_SCALES_AT = PARTS_AT + (SPLIT > 1 ? 4 * BM * BN : 0);  // [WARPGROUPS][2][BM], for rounded rows
constexpr int BARRIERS_AT = ROW_SCALES_AT + (ROWS == UNROUNDED ? 0 : WARPGROUPS * 2 * 4 * BM);

typedef RolesOf<CONSUMERS, REGISTERS, PRODUCER_REGISTERS> Roles;
constexpr Needs NEEDS_OF_mixed = {
    Roles::ALL, 1023 + BARRIERS_AT + 16 * (STAGES + (WEIGHT_STAGES < STAGES ? WEIGHT_STAGES : 0)), CLUSTER};
static_assert(!LATE_TOKENS || (Roles::ALL > CONSUMERS + 32 && SPLIT == 1), "no warp would prepare the late tokens");
static_assert(STAGES >= 2 && WEIGHT_STAGES <= STAGES, "a buffer is released only once the next one is full");
static_assert(SHARERS == 1 || SPLIT == 1, "a cluster either shares tokens or splits K");
static_assert(OCTETS % SPLIT == 0 && OCTETS % SHARERS == 0, "a cluster's blocks take equal slices of 8 tokens or more");

// The ring of tokens, whose barriers also stand for the weights that go with them. Those are in registers early in
// their span. So where memory is short they have a buffer less, and are then released by barriers of their own.
struct Ring : RingOf<STAGES, TOKEN_BYTES> {
  static constexpr bool SHORT = WEIGHT_STAGES < STAGES;
  RingOf<WEIGHT_STAGES, WEIGHT_BYTES> of_weights = {buffers + WEIGHTS_AT, barriers + 16 * STAGES};

  DEVICE u32 weights() const { return SHORT ? of_weights.data() : of_weights.buffers + stage * WEIGHT_BYTES; }
  DEVICE void advance() { RingOf::advance(), of_weights.advance(); }
  DEVICE void wait_until_empty() const {
    RingOf::wait_until_empty();
    if (SHORT) of_weights.wait_until_empty();
  }
  DEVICE void init() const {
    RingOf::init(1, CONSUMERS / 32 * SHARERS);
    if (SHORT) of_weights.init(1, CONSUMERS / 32);
  }
};

typedef u32 Sums[TILES][BM / 2];

// This block's tiles, and its part of K. A cluster's blocks all run as many tiles, also past the edge of y.
struct Work {
  int down, across, band, first_span, spans, at = blockIdx.x / CLUSTER, part = blockIdx.x % SPLIT;

  DEVICE Work(const Params& params)
      : down(ceil_div(TOKEN_COUNT(params.product), BM)),
        across(ceil_div(params.product.n, BN * SHARERS)),
        band(params.product.band) {
    const int all = ceil_div(params.k, SPAN);
    first_span = all * part / SPLIT, spans = all * (part + 1) / SPLIT - first_span;
  }
  DEVICE bool remains() const { return at < down * across; }
  DEVICE void advance() { at += gridDim.x / CLUSTER; }
  DEVICE int2 corner() const {
    const int2 tile = tile_at(at, down, across, band);
    return make_int2(tile.x * BM, (tile.y * SHARERS + blockIdx.x % SHARERS) * BN);
  }
};

// The launch before this one has waited for every earlier one, and writes no weights. So they needn't wait for it.
// Asking for more than AHEAD buffers would delay the tokens.
DEVICE void produce(const Params& params, Ring ring) {
  Work work(params);
  const u64 policy = weight_policy(work.down);
  auto load_weights = [&](const Ring& to, int span, int left) {
    barrier_expect(to.full(), TOKEN_BYTES + WEIGHT_BYTES);
    load_box<1>(to.weights(), params.levels, (work.first_span + span) * SPAN_BYTES, left, to.full(), policy);
  };
  int early = 0;
  for (Ring ahead = ring; early < min(AHEAD, work.spans); ahead.advance())
    load_weights(ahead, early++, stored_base(params.product, work.corner().x) + work.corner().y);
  wait_for_inputs();
  let_next_launch_start();

  const int slice = blockIdx.x % SHARERS * (BM / SHARERS);
  for (; work.remains(); work.advance(), early = 0) {
    const int2 corner = work.corner();
    const int left = stored_base(params.product, corner.x) + corner.y;
#if LATE_TOKENS
    params.late.wait_for_tile(corner.x, TOKEN_COUNT(params.product));
#endif
    for (int span = 0; span < work.spans; span++, ring.advance()) {
      if (span >= early) ring.wait_until_empty(), load_weights(ring, span, left);
  UNROLL for (int box = 0; box < CODE_BYTES; box++)
        load_box<SHARERS>(ring.data() + (box * BM + slice) * BLOCK_BYTES, params.codes,
                          ((work.first_span + span) * CODE_BYTES + box) * BLOCK_BYTES, corner.x + slice, ring.full());
    }
    for (int at = work.part * KEPT_BYTES; at < params.product.kept_bytes; at += SPLIT * KEPT_BYTES, ring.advance()) {
      ring.wait_until_empty();
      barrier_expect(ring.full(), (BM + BN) * KEPT_BYTES);
      load_box<1>(ring.weights(), params.outlier_weight, at, left, ring.full());
      load_box<SHARERS>(ring.data() + slice * KEPT_BYTES, params.kept, at, corner.x + slice, ring.full());
    }
  }
}

template <int FORMAT>
DEVICE void wgmma(u32 (&sums)[BM / 2], const u32 (&weights)[4], u64 tokens) {
  if constexpr (FORMAT == INT8)
    WGMMA(TILE, "k32.s32.s8.s8", "", FOUR(weights), "l"(tokens), "r"(1));
  else
    WGMMA(TILE, FLOATS, ", 1, 1, 0", FOUR(weights), "l"(tokens), "r"(1));
}

struct Consumer {
  const Product& p;
  Ring ring;
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, quarter = lane % 4;
  // This thread's rows are every other channel from here. Transposing then leaves it 4 * TILES neighbours of a token.
  int first_row = 16 * TILES * warp + lane / 8 * 4 * TILES + lane / 4 % 2;

  DEVICE int row(int i) const { return first_row + 2 * i; }

  DEVICE void release(u32 barrier) const { barrier_arrive_in_each<SHARERS>(barrier, lane); }
  DEVICE void release_weights() const {
    if (Ring::SHORT) barrier_arrive_in_each<1>(ring.of_weights.empty(), lane);
  }

  // While the tensor cores work on one batch of steps, the next one is converted into another set of registers.
  DEVICE void sum_levels(Sums& sums, Groups<2 * TILES, GROUP_SHIFT>& groups, int spans) {
    constexpr int BATCH = 2;
    u32 previous = 0, weights[2][BATCH][TILES][4];
    _Pragma("unroll 1") for (int span = 0; span < spans; span++, ring.advance()) {
      Share shares[2 * TILES];
      groups.give(shares, span);
      ring.wait_until_full();
      UNROLL for (int i = 0; i < 2 * TILES; i++)
        UNROLL for (int u = 0; u < SPAN_BYTES / 64; u++)
          shares[i].units[u] = unit_at(ring.weights() + swizzled<SPAN_BYTES>(row(i), SPAN_BYTES / 64 * quarter + u));
      const u64 tokens = matrix_at(ring.data());
      UNROLL for (int first = 0; first < STEPS; first += BATCH) {
        auto& batch = weights[first / BATCH % 2];
        UNROLL for (int s = 0; s < BATCH; s++)
          UNROLL for (int t = 0; t < TILES; t++) {
            const uint2 upper = shares[2 * t].fragment(first + s), lower = shares[2 * t + 1].fragment(first + s);
            batch[s][t][0] = upper.x, batch[s][t][1] = lower.x, batch[s][t][2] = upper.y, batch[s][t][3] = lower.y;
            pin(batch[s][t]);
          }
        wgmma_begin();
        UNROLL for (int s = first; s < first + BATCH; s++)
          UNROLL for (int t = 0; t < TILES; t++)
            wgmma<ROWS>(sums[t], batch[s - first][t], tokens + (s / 4 * BM * BLOCK_BYTES + s % 4 * 32) / 16);
        wgmma_commit();
        if (first == 0) release_weights();
        wgmma_wait<1>();
        if (first == 0 && span > 0) release(previous);
      }
      previous = ring.empty();
    }
    wgmma_wait<0>();
    if (spans > 0) release(previous);
    UNROLL for (int t = 0; t < TILES; t++) pin(sums[t]);
  }

  DEVICE void sum_outliers(Sums& sums, int part) {
    _Pragma("unroll 1") for (int at = part * KEPT_BYTES; at < p.kept_bytes; at += SPLIT * KEPT_BYTES, ring.advance()) {
      u32 weights[2][TILES][4];
      ring.wait_until_full();
      UNROLL for (int s = 0; s < 2; s++)
        UNROLL for (int t = 0; t < TILES; t++) {
          UNROLL for (int j = 0; j < 4; j++)
            weights[s][t][j] = (&unit_at(ring.weights() + swizzled<KEPT_BYTES>(row(2 * t + j % 2), 2 * s + j / 2)).x)[quarter];
          pin(weights[s][t]);
        }
      wgmma_begin();
      UNROLL for (int s = 0; s < 2; s++)
        UNROLL for (int t = 0; t < TILES; t++)
          wgmma<UNROUNDED>(sums[t], weights[s][t], matrix_at<KEPT_BYTES>(ring.data()) + 2 * s);
      wgmma_commit();
      release_weights();
      wgmma_wait<0>();
      release(ring.empty());
    }
    UNROLL for (int t = 0; t < TILES; t++) pin(sums[t]);
  }

  DEVICE void rescale(Sums& sums, u32 row_scales) const {
    if (ROWS != UNROUNDED) asm volatile("cp.async.wait_all; bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
    UNROLL for (int o = 0; o < OCTETS; o++) {
      float2 scales = {SUM_UNIT, SUM_UNIT};
      if (ROWS != UNROUNDED) scales = ((const float2*)__cvta_shared_to_generic(row_scales))[4 * o + quarter];
      UNROLL for (int t = 0; t < TILES; t++)
        UNROLL for (int j = 0; j < 4; j++) sums[t][4 * o + j] = rescaled(sums[t][4 * o + j], j % 2 ? scales.y : scales.x);
    }
    UNROLL for (int t = 0; t < TILES; t++) pin(sums[t]);
  }

  // Every block gives each of its cluster a slice of its sums. The first OCTETS / SPLIT then are this block's totals.
  DEVICE void exchange(Sums& sums, int part) const {
    constexpr int OWN = OCTETS / SPLIT;
    auto place = [&](int from, int o, int t) {
      return ring.buffers + PARTS_AT + 16 * (((from * OWN + o) * TILES + t) * CONSUMERS + threadIdx.x);
    };
    UNROLL for (int o = 0; o < OCTETS; o++)
      UNROLL for (int t = 0; t < TILES; t++) store_in(place(part, o % OWN, t), o / OWN, sums[t] + 4 * o);
    cluster_hand_over();
    UNROLL for (int o = 0; o < OWN; o++)
      UNROLL for (int t = 0; t < TILES; t++) {
        float total[4] = {};
        UNROLL for (int from = 0; from < SPLIT; from++) {
          const uint4 theirs = unit_at(place(from, o, t));
          UNROLL for (int j = 0; j < 4; j++) total[j] += __uint_as_float(word(theirs, j));
        }
        UNROLL for (int j = 0; j < 4; j++) sums[t][4 * o + j] = __float_as_uint(total[j]);
      }
  }

  DEVICE void store(const Sums& sums, const float2 (&scale_and_bias)[2 * TILES], int top, int left) const {
    struct alignas(8 * TILES) Run {
      u32 pairs[2 * TILES];
    };
    constexpr int OWN = OCTETS / SPLIT, TOGETHER = OWN % 8 ? (OWN % 4 ? 1 : 4) : 8;
    const int column = left + 16 * TILES * warp + 4 * TILES * quarter;
    UNROLL for (int first = 0; first < OWN; first += TOGETHER) {
      Run added[TOGETHER] = {};
      auto token = [&](int o) { return top + 8 * (first + o) + lane / 4; };
      auto inside = [&](int o) { return WHOLE_RUNS && token(o) < p.m && column < p.n; };
      UNROLL for (int o = 0; o < TOGETHER; o++)
        if (RESIDUAL && inside(o)) added[o] = *(const Run*)(p.residual + (i64)token(o) * p.n + column);
      UNROLL for (int o = 0; o < TOGETHER; o++) {
        Run run, gate = GATE && inside(o) ? *(const Run*)(p.gate.of_token(token(o)) + column) : Run{};
        UNROLL for (int i = 0; i < 2 * TILES; i++) {
          const u32* two = sums[i / 2] + 4 * (first + o) + i % 2 * 2;
          const float2 c = scale_and_bias[i];
          run.pairs[i] = transposed(pack(fmaf(__uint_as_float(two[0]), c.x, c.y), fmaf(__uint_as_float(two[1]), c.x, c.y)));
          const float2 values = unpack(run.pairs[i]);
          if (!WHOLE_RUNS) store_pair(p, token(o), column + 2 * i, values.x, values.y);
          if (RESIDUAL) run.pairs[i] = with_residual(values.x, values.y, gate.pairs[i], added[o].pairs[i]);
        }
        if (inside(o)) *(Run*)(p.y + (i64)token(o) * p.n + column) = run;
      }
    }
  }

  DEVICE void run(const Params& params) {
    Work work(params);
    Groups<2 * TILES, GROUP_SHIFT> groups(params.groups, params.k);
    auto channel = [&](int2 corner, int i) { return stored_base(p, corner.x) + min(corner.y + row(i), p.n - 1); };
    auto request_groups = [&] { groups.start(work.first_span, [&](int i) { return channel(work.corner(), i); }); };
    request_groups();
    wait_for_inputs();
    for (u32 turn = 0; work.remains(); turn ^= 1) {
      const int2 corner = work.corner();
      const u32 row_scales = ring.buffers + ROW_SCALES_AT + (warp / 4 * 2 + turn) * 4 * BM;
      for (int j = threadIdx.x % 128; ROWS != UNROUNDED && j < BM; j += 128)
        copy_word_async(row_scales + 4 * j, p.row_scale + min(corner.x + j, p.m - 1));
      float2 scale_and_bias[2 * TILES];
      UNROLL for (int i = 0; i < 2 * TILES; i++)
        scale_and_bias[i] = {p.scale[channel(corner, i)], p.bias[channel(corner, i)]};

      Sums sums = {};
      UNROLL for (int t = 0; t < TILES; t++) pin(sums[t]);
      sum_levels(sums, groups, work.spans);
      work.advance();
      if (work.remains()) request_groups();
      rescale(sums, row_scales);
      sum_outliers(sums, work.part);
      if (SPLIT > 1) exchange(sums, work.part);
      store(sums, scale_and_bias, corner.x + work.part * (BM / SPLIT), corner.y);
    }
  }
};

extern "C" __global__ void __launch_bounds__(Roles::ALL, 1) mixed(const __grid_constant__ Params params) {
  extern __shared__ u8 memory[];
  const u32 start = (shared_address(memory) + 1023) & ~1023u;
  const Ring ring = {{start, start + BARRIERS_AT}};
  if (COUNTED && !Work(params).remains()) return wait_for_inputs();
  if (threadIdx.x == CONSUMERS) {
    prefetch_map(params.codes), prefetch_map(params.levels);
    if (params.product.kept_bytes) prefetch_map(params.kept), prefetch_map(params.outlier_weight);
    ring.init();
    publish_barriers();
  }
  __syncthreads();
  if (CLUSTER > 1) cluster_meet();
  if (threadIdx.x >= CONSUMERS) {
    Roles::become_producer();
    if (threadIdx.x == CONSUMERS) produce(params, ring);
#if LATE_TOKENS
    if (threadIdx.x >= CONSUMERS + 32) wait_for_inputs(), params.late.prepare(TOKEN_COUNT(params.product));
#endif
    __syncwarp();
    if (SPLIT > 1) cluster_hand_over();
  } else {
    Roles::become_consumer();
    Consumer{params.product, ring}.run(params);
  }
  if (SHARERS > 1) cluster_meet();  // the others still signal this block's barriers
}
