// The product for sm_90 with weights that go from shared memory through registers, where they are converted. They are
// the tensor cores' 64-row operand, so a tile is BN channels by BM tokens, and each warpgroup has 64 * TILES channels.
// One thread feeds a ring of STAGES buffers through the copy engine, with DEPTH spans of K in each, and then with the
// outlier columns, 32 at a time.
//
// A cluster does one of two things. Its SHARERS blocks take the same tokens, and each loads a slice of them for all.
// Or, where tiles are too few to fill the GPU, its SPLIT blocks each take a part of K, and then add up a slice of the
// tile.
//
// With LATE_TOKENS the launch before has prepared only the first tokens, and the feeding warpgroup's other three warps
// prepare the rest.
//
// An expert with few tokens gets a narrow tile, whose time goes into reading the weights. So 8-bit weights come this
// way too, though they need no converting for rounded tokens. With SUMS_PAIRS a block ends by taking its part of the
// mixture's weighted sum.
#include "copy_engine.cuh"
#include "fragments.cuh"
#include "mma.cuh"
#include "product.cuh"
#include "staged_groups.cuh"
#include "wgmma.cuh"
#if LATE_TOKENS
#include "late_tokens.cuh"
#endif
#if SUMS_PAIRS
#include "pair_sums.cuh"
#endif

PARAMETER(TILES);
PARAMETER(WARPGROUPS);
PARAMETER(SHARERS);
PARAMETER(SPLIT);
PARAMETER(LATE_TOKENS);
PARAMETER(WEIGHT_STAGES);  // the buffers of weights, which may be one fewer than STAGES
PARAMETER(REGISTERS);      // those of a consumer, or 0 for an even share
PARAMETER(PRODUCER_REGISTERS);
PARAMETER(RESIDENT);  // the blocks on an SM
PARAMETER(DEPTH);
PARAMETER(SUMS_PAIRS);
PARAMETER(STAGED_GROUPS);   // those of a row, if they go through shared memory, and else 0
PARAMETER(NARROW_TILES);    // those across N, if they are an expert's narrow ones, and else 0
PARAMETER(FROM_BOTH_ENDS);  // whether the buffers take turns at the start and the end of K
PARAMETER(GROUP_SHIFT);     // log2 of the columns in a group
PARAMETER(WHOLE_RUNS);      // whether N is a multiple of the run of channels that a thread writes
PARAMETER(TILE);            // the form of the product

struct Params {
  TensorMap codes, levels, kept, outlier_weight;
  Product product;
  const u16* groups;
  int k;
#if LATE_TOKENS
  LateTokens late;
#endif
#if SUMS_PAIRS
  PairSums sums;
  const int* sorted_pair;
#endif
};

constexpr int CONSUMERS = 128 * WARPGROUPS, BN = 64 * TILES * WARPGROUPS, CLUSTER = SHARERS * SPLIT, OCTETS = BM / 8;
constexpr int KEPT_BYTES = 64;  // of a row of outlier columns in one buffer
constexpr int AHEAD = WEIGHT_STAGES < 4 ? WEIGHT_STAGES : 4;
constexpr int BOXES = DEPTH * CODE_BYTES, ROW_BYTES = DEPTH * SPAN_BYTES;  // in a buffer: of tokens, and of a channel
constexpr int TOKEN_BYTES = BOXES * BM * BLOCK_BYTES, WEIGHT_BYTES = BN * ROW_BYTES;
typedef StagedGroups<16 * TILES, STAGED_GROUPS ? STAGED_GROUPS : 1, GROUP_SHIFT> Staged;
// Shared memory starts at a multiple of 1,024, with [STAGES][BOXES] boxes of tokens.
constexpr int WEIGHTS_AT = STAGES * TOKEN_BYTES;                         // [WEIGHT_STAGES] boxes
constexpr int PARTS_AT = WEIGHTS_AT + WEIGHT_STAGES * WEIGHT_BYTES;      // [SPLIT][OCTETS / SPLIT][TILES][CONSUMERS]
constexpr int ROW_SCALES_AT = PARTS_AT + (SPLIT > 1 ? 4 * BM * BN : 0);  // [WARPGROUPS][2][BM], for rounded rows
constexpr int GROUPS_AT = ROW_SCALES_AT + (ROWS == UNROUNDED ? 0 : WARPGROUPS * 2 * 4 * BM);  // those of each warp
constexpr int BARRIERS_AT = GROUPS_AT + (STAGED_GROUPS ? CONSUMERS / 32 * Staged::BYTES : 0);

typedef RolesOf<CONSUMERS, REGISTERS, PRODUCER_REGISTERS> Roles;
constexpr Needs NEEDS_OF_mixed = {
    Roles::ALL, 1023 + BARRIERS_AT + 16 * (STAGES + (WEIGHT_STAGES < STAGES ? WEIGHT_STAGES : 0)), CLUSTER};
static_assert(!LATE_TOKENS || (Roles::ALL > CONSUMERS + 32 && SPLIT == 1), "no warp would prepare the late tokens");
static_assert(STAGES >= 2 && WEIGHT_STAGES <= STAGES, "a buffer is released only once the next one is full");
static_assert(SHARERS == 1 || SPLIT == 1, "a cluster either shares tokens or splits K");
static_assert(OCTETS % SPLIT == 0 && OCTETS % SHARERS == 0, "a cluster's blocks take equal slices of 8 tokens or more");
static_assert(ROW_BYTES <= 128 && (STAGED_GROUPS || !FROM_BOTH_ENDS), "a box is one line wide, and Groups go in order");
static_assert(CLUSTER == 1 || !(STAGED_GROUPS || NARROW_TILES || SUMS_PAIRS), "an expert's tile is one block's");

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
typedef Groups<2 * TILES, GROUP_SHIFT> Fetched;

// This block's tiles, and its part of K, which fills `turns` buffers from the `first` on.
// A cluster's blocks all run as many tiles, also past the edge of y.
struct Work {
  int down, across, band, first, turns, at = blockIdx.x / CLUSTER, part = blockIdx.x % SPLIT;

  DEVICE Work(const Params& params)
      : down(ceil_div(TOKEN_COUNT(params.product), BM)),
        across(ceil_div(params.product.n, BN * SHARERS)),
        band(params.product.band) {
    const int all = ceil_div(params.k, SPAN * DEPTH);
    first = all * part / SPLIT, turns = all * (part + 1) / SPLIT - first;
  }
  DEVICE bool remains() const { return at < down * across; }
  DEVICE void advance() { at += gridDim.x / CLUSTER; }
  DEVICE Work later(int tiles) const {
    Work work = *this;
    work.at += tiles * (gridDim.x / CLUSTER);
    return work;
  }
  // An expert's narrow tiles follow each other, since they share no weights with another's.
  DEVICE int2 corner() const {
    constexpr u32 ACROSS = NARROW_TILES ? NARROW_TILES : 1;
    const int2 tile = NARROW_TILES ? make_int2(at / ACROSS, at % ACROSS) : tile_at(at, down, across, band);
    return make_int2(tile.x * BM, (tile.y * SHARERS + blockIdx.x % SHARERS) * BN);
  }

  // Which DEPTH spans of its part a tile takes at this turn. Where a row ends in the line in which the next one starts,
  // L2 would have dropped that line between a tile's first turn and its last.
  DEVICE int place(int turn) const {
    return !FROM_BOTH_ENDS ? turn : turn % 2 ? turns - 1 - turn / 2 : turn / 2;
  }
};

// The consumers ask for a narrow tile's groups only just before they need them, which is too late for a load from
// memory.
DEVICE void prefetch_groups(const Params& params, const Work& work) {
  if (!NARROW_TILES || !GROUPED || !work.remains()) return;
  const int2 corner = work.corner();
  const int per_row = ((params.k - 1) >> GROUP_SHIFT) + 1, channels = min(BN, params.product.n - corner.y);
  prefetch(params.groups + (i64)(stored_base(params.product, corner.x) + corner.y) * per_row, 2 * channels * per_row);
}

// The launch before this one has waited for every earlier one, and writes no weights. So they needn't wait for it.
// Asking for more than AHEAD buffers would delay the tokens.
//
// L2 fetches 256 bytes for each row of a box. If it evicts a stack's weights first, it loses the rest before its turn.
DEVICE void produce(const Params& params, Ring ring) {
  Work work(params);
  const u64 policy = EXPERTS ? EVICT_NORMAL : weight_policy(work.down);
  auto load_weights = [&](const Ring& to, int turn, int left) {
    barrier_expect(to.full(), TOKEN_BYTES + WEIGHT_BYTES);
    load_box<1>(to.weights(), params.levels, (work.first + work.place(turn)) * ROW_BYTES, left, to.full(), policy);
  };
  prefetch_groups(params, work);
  int early = 0;
  for (Ring ahead = ring; early < min(AHEAD, work.turns); ahead.advance())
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
    for (int turn = 0; turn < work.turns; turn++, ring.advance()) {
      if (turn >= early) ring.wait_until_empty(), load_weights(ring, turn, left);
      const int first_box = (work.first + work.place(turn)) * BOXES;
  UNROLL for (int box = 0; box < BOXES; box++)
        load_box<SHARERS>(ring.data() + (box * BM + slice) * BLOCK_BYTES, params.codes, (first_box + box) * BLOCK_BYTES,
                          corner.x + slice, ring.full());
    }
    prefetch_groups(params, work.later(1));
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
  int warp = uniform_warp(), lane = threadIdx.x % 32, quarter = lane % 4;
  // This thread's rows are every other channel from here. Transposing then leaves it 4 * TILES neighbours of a token.
  int first_row = 16 * TILES * warp + lane / 8 * 4 * TILES + lane / 4 % 2;

  u32 first_unit = held(swizzled<ROW_BYTES>(first_row, SPAN_BYTES / 64 * quarter));
  u32 first_group = STAGED_GROUPS ? held(staged().start_of(first_row % (16 * TILES))) : 0;

  // The compiler would work an offset out again for every span, unless it comes from a shuffle.
  DEVICE u32 held(u32 offset) const { return NARROW_TILES ? __shfl_sync(~0u, offset, lane) : offset; }
  DEVICE int row(int i) const { return first_row + 2 * i; }

  DEVICE void release(u32 barrier) const { barrier_arrive_in_each<SHARERS>(barrier, lane); }
  DEVICE void release_weights() const {
    if (Ring::SHORT) barrier_arrive_in_each<1>(ring.of_weights.empty(), lane);
  }

  DEVICE Staged staged() const { return {ring.buffers + GROUPS_AT + warp * Staged::BYTES}; }

  // This thread's weights in span d of the buffer, for which it first waits.
  DEVICE void take_shares(Share (&shares)[2 * TILES], Fetched& groups, int place, int d) const {
    if (STAGED_GROUPS) Staged::give<DEPTH>(shares, first_group, DEPTH * place + d);
    else groups.give(shares, DEPTH * place + d);
    if (d == 0) ring.wait_until_full();
    UNROLL for (int i = 0; i < 2 * TILES; i++)
      UNROLL for (int u = 0; u < SPAN_BYTES / 64; u++) {
        const u32 other_unit = swizzled<ROW_BYTES>(2 * i, 4 * d + u) % ROW_BYTES;
        shares[i].units[u] = unit_at((ring.weights() + first_unit ^ other_unit) + 2 * i * ROW_BYTES);
      }
  }

  // For one or two octets of tokens, warps are sooner done with products of their own, which have the same layout.
  DEVICE void sum_levels_by_warp(Sums& sums, Fetched& groups, const Work& work) {
    const u32 first_token = held(swizzled<BLOCK_BYTES>(lane % 8, lane / 8));
    _Pragma("unroll 1") for (int turn = 0; turn < work.turns; turn++, ring.advance()) {
      Share shares[2 * TILES];
      UNROLL for (int first = 0; first < DEPTH * STEPS; first += 2) {
        if (first % STEPS == 0) take_shares(shares, groups, work.place(turn), first / STEPS);
        u32 b[OCTETS][4];
        UNROLL for (int o = 0; o < OCTETS; o++)
          load_matrices(b[o], (ring.data() + first_token ^ first % 4 * 32) + (first / 4 * BM + 8 * o) * BLOCK_BYTES);
        UNROLL for (int s = 0, step = first % STEPS; s < 2; s++, step++)
          UNROLL for (int t = 0; t < TILES; t++) {
            const uint2 upper = shares[2 * t].fragment(step), lower = shares[2 * t + 1].fragment(step);
            UNROLL for (int o = 0; o < OCTETS; o++)
              mma<ROWS>((u32(&)[4])sums[t][4 * o], upper.x, lower.x, upper.y, lower.y, b[o][2 * s], b[o][2 * s + 1]);
          }
      }
      publish_stores();  // This fence also keeps the next copy from overtaking these loads.
      __syncwarp();
      release_weights(), release(ring.empty());
    }
  }

  // While the tensor cores work on one batch of steps, the next one is converted into another set of registers.
  // But ptxas loads weights that need no converting straight into registers that a running product still reads.
  DEVICE void sum_levels(Sums& sums, Fetched& groups, const Work& work) {
    if constexpr (OCTETS <= 2) return sum_levels_by_warp(sums, groups, work);
    constexpr bool OVERLAPS = WEIGHT_BITS == 4 || ROWS == UNROUNDED;
    constexpr int BATCH = OVERLAPS ? 2 : STEPS;
    u32 previous = 0, weights[2][BATCH][TILES][4];
    _Pragma("unroll 1") for (int turn = 0; turn < work.turns; turn++, ring.advance()) {
      Share shares[2 * TILES];
      const u64 tokens = matrix_at(ring.data());
      UNROLL for (int first = 0; first < DEPTH * STEPS; first += BATCH) {
        if (first % STEPS == 0) take_shares(shares, groups, work.place(turn), first / STEPS);
        auto& batch = weights[first / BATCH % 2];
        UNROLL for (int s = 0, step = first % STEPS; s < BATCH; s++, step++)
          UNROLL for (int t = 0; t < TILES; t++) {
            const uint2 upper = shares[2 * t].fragment(step), lower = shares[2 * t + 1].fragment(step);
            batch[s][t][0] = upper.x, batch[s][t][1] = lower.x, batch[s][t][2] = upper.y, batch[s][t][3] = lower.y;
            pin(batch[s][t]);
          }
        wgmma_begin();
        UNROLL for (int s = first; s < first + BATCH; s++)
          UNROLL for (int t = 0; t < TILES; t++)
            wgmma<ROWS>(sums[t], batch[s - first][t], tokens + (s / 4 * BM * BLOCK_BYTES + s % 4 * 32) / 16);
        wgmma_commit();
        if (first == (DEPTH - 1) * STEPS) release_weights();
        wgmma_wait<OVERLAPS>();
        if (!OVERLAPS) release(ring.empty());
        else if (first == 0 && turn > 0) release(previous);
      }
      previous = ring.empty();
    }
    wgmma_wait<0>();
    if (OVERLAPS && work.turns > 0) release(previous);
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

  // A stack's rows from `end` on are padding.
  DEVICE void store(const Sums& sums, const float2 (&scale_and_bias)[2 * TILES], int top, int end, int left) const {
    struct alignas(8 * TILES) Run {
      u32 pairs[2 * TILES];
    };
    constexpr int OWN = OCTETS / SPLIT, TOGETHER = OWN % 8 ? (OWN % 4 ? 1 : 4) : 8;
    const int column = left + 16 * TILES * warp + 4 * TILES * quarter;
    UNROLL for (int first = 0; first < OWN; first += TOGETHER) {
      if (EXPERTS && top + 8 * first >= end) break;
      Run added[TOGETHER] = {};
      auto token = [&](int o) { return top + 8 * (first + o) + lane / 4; };
      auto inside = [&](int o) { return WHOLE_RUNS && token(o) < (EXPERTS ? end : p.m) && column < p.n; };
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

#if SUMS_PAIRS
  DEVICE void sum_pairs(const Params& params) const {
    const Work work(params);
    const int tiles = ceil_div(work.down * work.across - work.at, gridDim.x);
    params.sums.sum_finished<CONSUMERS, BN>(ring.buffers, p.n, tiles * BM, [&](int i) {
      const int2 corner = work.later(i / BM).corner();
      return Piece{is_padding(p, corner.x, i % BM) ? -1 : params.sorted_pair[corner.x + i % BM], corner.y};
    });
  }
#endif

  DEVICE void run(const Params& params) {
    Work work(params);
    Fetched groups(params.groups, params.k);
    ExpertTile tile = expert_tile(p, work.corner().x);
    auto channel = [&](int2 corner, int i) { return tile.expert * p.n + min(corner.y + row(i), p.n - 1); };
    auto request_groups = [&] {
      const int first = work.corner().y + 16 * TILES * warp;
      if (STAGED_GROUPS) staged().request(params.groups + (i64)(tile.expert * p.n + first) * STAGED_GROUPS, p.n - first);
      else groups.start(DEPTH * work.first, [&](int i) { return channel(work.corner(), i); });
    };
    request_groups();
    wait_for_inputs();
    for (u32 parity = 0; work.remains(); parity ^= 1) {
      const int2 corner = work.corner();
      const int tokens = tile.pairs;
      if (STAGED_GROUPS) staged().wait();
      const u32 row_scales = ring.buffers + ROW_SCALES_AT + (warp / 4 * 2 + parity) * 4 * BM;
      for (int j = threadIdx.x % 128; ROWS != UNROUNDED && j < BM; j += 128)
        copy_word_async(row_scales + 4 * j, p.row_scale + min(corner.x + j, p.m - 1));
      float2 scale_and_bias[2 * TILES];
      UNROLL for (int i = 0; i < 2 * TILES; i++)
        scale_and_bias[i] = {p.scale[channel(corner, i)], p.bias[channel(corner, i)]};
      if (EXPERTS && work.later(1).remains()) tile = expert_tile(p, work.later(1).corner().x);

      Sums sums = {};
      UNROLL for (int t = 0; t < TILES; t++) pin(sums[t]);
      sum_levels(sums, groups, work);
      work.advance();
      if (!STAGED_GROUPS && work.remains()) request_groups();
      if (ROWS != UNROUNDED) asm volatile("cp.async.wait_all; bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
      if (STAGED_GROUPS && work.remains()) request_groups();  // That wait was for the scales, and not for these.
      rescale(sums, row_scales);
      sum_outliers(sums, work.part);
      if (SPLIT > 1) exchange(sums, work.part);
      store(sums, scale_and_bias, corner.x + work.part * (BM / SPLIT), corner.x + tokens, corner.y);
    }
#if SUMS_PAIRS
    sum_pairs(params);
#endif
  }
};

extern "C" __global__ void __launch_bounds__(Roles::ALL, RESIDENT) mixed(const __grid_constant__ Params params) {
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
