// The product for sm_80 and later, with mma.sync. Blocks stay on their SMs, and go through pieces of BM x BN tiles as
// portable_work.cuh deals them out and portable_feed.cuh brings them into shared memory.
//
// A warp has WARP_ROWS tokens by WARP_COLUMNS channels. ALONG warps have the same ones, and share out the steps of each
// stage, so that a small tile still has many warps with large parts. A step is 32 bytes of K. A warp loads each step's
// operands during the products of the one before, also across the barrier between two stages.
//
// A warp's sums are patches of 16 tokens by 32 channels. In a patch a thread has 8 neighbouring channels of two
// tokens, so it writes them from its registers, and the next tile's stages can be on their way meanwhile.
#include "barriers.cuh"
#include "mma.cuh"
#include "portable_feed.cuh"

PARAMETER(WARP_ROWS);
PARAMETER(WARP_COLUMNS);
PARAMETER(ALONG);
PARAMETER(RESIDENT);    // the blocks on an SM
PARAMETER(WHOLE_RUNS);  // whether N is a multiple of 8
#if IN_REGISTERS
PARAMETER(GROUP_SHIFT);  // log2 of the columns in a group
#endif

constexpr int DOWN = WARP_ROWS / 16, ACROSS = WARP_COLUMNS / 8;  // a warp's products in a step
constexpr int PLACES = BM / WARP_ROWS * (BN / WARP_COLUMNS), PATCHES = DOWN * ACROSS / 4, OWN_STEPS = LINE / 32 / ALONG;

typedef float4 Patch[4][32];

// What a block leaves in global memory for the one that finishes its tile.
struct Part {
  u64 signals[16];  // one for each warp
  Patch patches[PLACES][PATCHES];
};

struct Params {
  Operands operands;
  Product product;
  Part* parts;
  const u16* groups;
  int k, split;
};

constexpr Needs NEEDS_OF_portable = {THREADS, STAGES * STAGE_BYTES + sizeof(Plan)};
static_assert(THREADS == 32 * PLACES * ALONG && THREADS <= 512, "every warp has a place in the tile, and a signal");
static_assert(WARP_ROWS % 16 == 0 && WARP_COLUMNS % 32 == 0, "a warp has whole patches");
static_assert(OWN_STEPS >= 2, "a warp requests a stage in some steps, and waits for one in another");

typedef u32 Sums[DOWN][ACROSS][4];

// A value for each of a warp's COUNT tokens or channels, held by one lane each.
template <int COUNT>
struct Spread {
  float values[(COUNT + 31) / 32];

  template <typename Read>
  DEVICE void read(Read value) {
    UNROLL for (int i = 0; i < COUNT; i += 32) values[i / 32] = value(i + threadIdx.x % 32);
  }

  // `first` is the same in every lane, and the sum lies among the same 32.
  DEVICE float at(int first, int offset) const { return __shfl_sync(~0u, values[first / 32], first % 32 + offset); }
};

#if IN_REGISTERS
typedef Groups<ACROSS, GROUP_SHIFT> WarpGroups;
#else
// Weights that the tensor cores read as they are have no groups.
struct WarpGroups {
  DEVICE WarpGroups(const u16*, int) {}
  template <typename Channel>
  DEVICE void start(int, Channel) {}
  DEVICE int receive(u32) { return 1 << 30; }
  template <typename Weights>
  DEVICE void pass(Weights&, u32) {}
};
#endif

struct Warp {
  const Product& p;
  WarpGroups groups;
  int lane = threadIdx.x % 32, place = threadIdx.x / 32 % PLACES, along = ALONG > 1 ? threadIdx.x / 32 / PLACES : 0;
  int first_row = place / (BN / WARP_COLUMNS) * WARP_ROWS, first_column = place % (BN / WARP_COLUMNS) * WARP_COLUMNS;
  Sums sums;
  Spread<WARP_ROWS> row_scales;
  Spread<WARP_COLUMNS> scales, biases;

  // These load the operands of step `first + step`, where `first` is a multiple of a power of two above `step`.
  DEVICE void load_tokens(u32 (&to)[DOWN][4], u32 buffer, int first, int step) const {
    const u32 at = buffer + swizzled<LINE>(first_row + lane % 16, 2 * first + lane / 16) ^ 32 * step;
    UNROLL for (int i = 0; i < DOWN; i++) load_matrices(to[i], at + 16 * LINE * i);
  }

  DEVICE void load_weights(u32 (&to)[ACROSS / 2][4], u32 buffer, int first, int step) const {
    const int row = first_column + lane / 16 * 8 + lane % 8;
    const u32 at = buffer + swizzled<WEIGHT_LINE>(row, 2 * first + lane / 8 % 2) ^ 32 * step;
    UNROLL for (int j = 0; j < ACROSS / 2; j++) load_matrices(to[j], at + WEIGHTS_AT + 16 * WEIGHT_LINE * j);
  }

  DEVICE static uint2 fragment(const u32 (&weights)[ACROSS / 2][4], int j, int) {
    return {weights[j / 2][j % 2 * 2], weights[j / 2][j % 2 * 2 + 1]};
  }

#if IN_REGISTERS
  // A thread reads so many bytes of its share at once. More would not fit in registers beside a wide warp's groups.
  static constexpr int STEP_BYTES = SPAN_BYTES / 4 / STEPS, MOST_READ = GROUPED && DOWN * ACROSS > 16 ? 8 : 16;
  static constexpr int READ = OWN_STEPS * STEP_BYTES < MOST_READ ? OWN_STEPS * STEP_BYTES : MOST_READ;
  static constexpr int READ_STEPS = READ / STEP_BYTES;
  typedef Share Weights[ACROSS];

  DEVICE void load_weights(Weights& to, u32 buffer, int first, int step) const {
    if (step % READ_STEPS) return;
    const u32 byte = lane % 4 * (SPAN_BYTES / 4) + first * STEP_BYTES;
    const u32 at = buffer + swizzled<SPAN_BYTES>(first_column + lane / 4, byte / 16) + byte % 16 ^ step * STEP_BYTES;
    UNROLL for (int j = 0; j < ACROSS; j++) to[j].units[0] = load_shared<READ>(at + WEIGHTS_AT + 8 * SPAN_BYTES * j);
  }

  DEVICE static uint2 fragment(const Weights& weights, int j, int step) { return weights[j].fragment(step % READ_STEPS); }
#else
  typedef u32 Weights[ACROSS / 2][4];
#endif

  template <int FORMAT, typename AnyWeights>
  DEVICE void multiply(const u32 (&tokens)[DOWN][4], const AnyWeights& weights, int step) {
    UNROLL for (int j = 0; j < ACROSS; j++) {
      const uint2 b = fragment(weights, j, step);
      UNROLL for (int i = 0; i < DOWN; i++) mma<FORMAT>(sums[i][j], tokens[i][0], tokens[i][1], tokens[i][2], tokens[i][3], b.x, b.y);
    }
  }

  // Tensor cores stand idle for about a cycle with every other instruction, so the inner loop has as few as it can.
  DEVICE void sum_levels(Feed& feed, int stages) {
    constexpr int PARTS = OWN_STEPS > 2 ? 2 : 1;  // the steps that request the next stage
    struct Step {
      u32 tokens[DOWN][4];
      Weights weights;
    } next = {};
    auto load = [&](int step) {
      load_weights(next.weights, feed.full, along * OWN_STEPS, step);
      load_tokens(next.tokens, feed.full, along * OWN_STEPS, step);
    };
    load(0);
    groups.receive(0), groups.pass(next.weights, 0);
    _Pragma("unroll 1") for (int done = 0; done < stages;) {
      feed.find_run();
      const int end = done + min(min(stages - done, feed.stages_left), groups.receive(done + 1));
      _Pragma("unroll 1") do {
        UNROLL for (int step = 0; step < OWN_STEPS; step++) {
          const Step present = next;
          if (step == OWN_STEPS - 1) groups.pass(next.weights, done + 1), feed.advance();
          load((step + 1) % OWN_STEPS);
          feed.request<PARTS>(step);
          multiply<ROWS>(present.tokens, present.weights, step);
        }
      } while (++done < end);
    }
  }

  DEVICE void rescale() {
    UNROLL for (int i = 0; i < 2 * DOWN; i++) {
      const float row_scale = ROWS == UNROUNDED ? SUM_UNIT : row_scales.at(8 * i, lane / 4);
      UNROLL for (int j = 0; j < 2 * ACROSS; j++) {
        u32& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = rescaled(sum, row_scale);
      }
    }
  }

  // These are the outlier columns' stages from `first` up to `end`.
  DEVICE void sum_outliers(Feed& feed, int first, int end) {
    _Pragma("unroll 1") for (int stage = first; stage < end; stage++) {
      feed.find_run(), feed.request<1>(0);
      const int steps = min(ceil_div(p.kept_bytes - stage * WEIGHT_LINE, 32), WEIGHT_LINE / 32);
      _Pragma("unroll 1") for (int step = along; step < steps; step += ALONG) {
        u32 tokens[DOWN][4], weights[ACROSS / 2][4];
        load_weights(weights, feed.full, step, 0), load_tokens(tokens, feed.full, step, 0);
        multiply<UNROUNDED>(tokens, weights, 0);
      }
      feed.advance();
    }
  }

  // Patches go down first. Of the warps that have the same ones, one finishes each.
  DEVICE bool finishes(int patch) const { return patch % ALONG == along; }
  DEVICE u32 (&four_of(int patch, int j))[4] { return sums[patch % DOWN][patch / DOWN * 4 + j]; }

  DEVICE void put(int patch, Patch& to) {
    UNROLL for (int j = 0; j < 4; j++) {
      const u32* four = four_of(patch, j);
      (uint4&)to[j][lane] = {four[0], four[1], four[2], four[3]};
    }
  }

  DEVICE void add(int patch, int j, float4 theirs) {
    const float values[] = {theirs.x, theirs.y, theirs.z, theirs.w};
    u32* four = four_of(patch, j);
    UNROLL for (int i = 0; i < 4; i++) four[i] = __float_as_uint(__uint_as_float(four[i]) + values[i]);
  }

  // The patches pass through the buffer that no stage is using, as many at once as it holds.
  DEVICE void join_warps(u32 buffer) {
    constexpr int OTHERS = ALONG > 1 ? ALONG - 1 : 1, AT_ONCE = STAGE_BYTES / (PLACES * OTHERS * sizeof(Patch));
    static_assert(ALONG == 1 || AT_ONCE > 0, "a buffer has no room for one patch of each warp");
    auto slot = [&](int patch, int other) -> Patch& {
      return ((Patch*)__cvta_shared_to_generic(buffer))[(patch * PLACES + place) * OTHERS + other];
    };
    UNROLL for (int first = 0; ALONG > 1 && first < PATCHES; first += AT_ONCE) {
      UNROLL for (int i = 0; i < AT_ONCE && first + i < PATCHES; i++)
        if (!finishes(first + i)) put(first + i, slot(i, along - (along > (first + i) % ALONG)));
      __syncthreads();
      UNROLL for (int i = 0; i < AT_ONCE && first + i < PATCHES; i++)
        if (finishes(first + i)) UNROLL for (int j = 0; j < 4 * OTHERS; j++) add(first + i, j % 4, slot(i, j / 4)[j % 4][lane]);
      __syncthreads();
    }
  }

  DEVICE void hand_over(Part& part) {
    UNROLL for (int patch = 0; patch < PATCHES; patch++)
      if (finishes(patch)) put(patch, part.patches[place][patch]);
    __syncwarp();
    if (lane == 0) give_signal(part.signals + threadIdx.x / 32);
  }

  // `own` is this block's part, and the others lie before it. As many load at once as there are registers for.
  DEVICE void take_over(Part* own, int others) {
    constexpr int OWN = (PATCHES + ALONG - 1) / ALONG, AT_ONCE = OWN > 2 || THREADS * RESIDENT > 256 ? 1 : 4 - OWN / 2;
    if (lane < others) take_signal(own[-1 - lane].signals + threadIdx.x / 32);
    __syncwarp();
    _Pragma("unroll 1") for (int first = -others; first < 0; first += AT_ONCE) {
      float4 theirs[OWN][4 * AT_ONCE] = {};
      UNROLL for (int i = 0; i < OWN; i++)
        UNROLL for (int j = 0; j < 4 * AT_ONCE; j++)
          if (first + j / 4 < 0) theirs[i][j] = own[first + j / 4].patches[place][(i * ALONG + along) % PATCHES][j % 4][lane];
      UNROLL for (int patch = 0; patch < PATCHES; patch++)
        if (finishes(patch)) UNROLL for (int j = 0; j < 4 * AT_ONCE; j++) add(patch, j % 4, theirs[patch / ALONG][j]);
    }
  }

  DEVICE int stored_row(const Piece& piece, int column) const {
    return piece.base + min(piece.left + first_column + column, p.n - 1);
  }

  DEVICE void request_groups(const Piece& piece) {
    groups.start(piece.first, [&](int j) { return stored_row(piece, channel_in(8 * j + lane / 4)); });
  }

  DEVICE void request_scales(const Piece& piece) {
    scales.read([&](int column) { return p.scale[stored_row(piece, column)]; });
    biases.read([&](int column) { return p.bias[stored_row(piece, column)]; });
  }

  DEVICE void store(Piece piece) {
    UNROLL for (int first = 0; first < WARP_COLUMNS; first += 32) {
      const int column = piece.left + first_column + first + lane % 4 * 8;
      auto row = [&](int i) { return piece.top + first_row + 8 * i + lane / 4; };
      auto patch = [&](int i) { return first / 32 * DOWN + i / 2; };
      auto is_run = [&](int i) { return WHOLE_RUNS && finishes(patch(i)) && row(i) < p.m && column < p.n; };
      Eight added[2 * DOWN] = {};
      UNROLL for (int i = 0; RESIDUAL && i < 2 * DOWN; i++)
        if (is_run(i)) added[i] = *(const Eight*)(p.residual + (i64)row(i) * p.n + column);
      float scale[8], bias[8];
      UNROLL for (int j = 0; j < 8; j++) scale[j] = scales.at(first + j, lane % 4 * 8), bias[j] = biases.at(first + j, lane % 4 * 8);
      UNROLL for (int i = 0; i < 2 * DOWN; i++) {
        if (!finishes(patch(i))) continue;
        Eight run, gate = GATE && is_run(i) ? *(const Eight*)(p.gate.of_token(row(i)) + column) : Eight{};
        UNROLL for (int j = 0; j < 8; j += 2) {
          const u32* two = four_of(patch(i), j / 2) + i % 2 * 2;
          const float a = fmaf(__uint_as_float(two[0]), scale[j], bias[j]);
          const float b = fmaf(__uint_as_float(two[1]), scale[j + 1], bias[j + 1]);
          if (!WHOLE_RUNS) store_pair(p, row(i), column + j, a, b);
          run.pair[j / 2] = RESIDUAL ? with_residual(a, b, gate.pair[j / 2], added[i].pair[j / 2]) : pack(a, b);
        }
        if (is_run(i)) *(Eight*)(p.y + (i64)row(i) * p.n + column) = run;
      }
    }
  }
};

DEVICE void follow(const Plan& plan, const Params& params, u32 buffers) {
  constexpr bool HAS_SPARE_REGISTERS = DOWN * ACROSS <= (IN_REGISTERS ? 16 : 32);
  const Product& p = params.product;
  Feed feed = {params.operands, p, plan, buffers};
  Warp warp = {p, {params.groups, params.k}};
  warp.request_groups(plan.pieces[0]);
  feed.start();
  _Pragma("unroll 1") for (int number = 0; plan.pieces[number].exists(); number++) {
    const Piece& piece = plan.pieces[number];
    warp.row_scales.read([&](int row) { return row_scale_of(p, piece.top + warp.first_row + row); });
    if (HAS_SPARE_REGISTERS) warp.request_scales(piece);
    UNROLL for (int i = 0; i < 4 * DOWN * ACROSS; i++) warp.sums[i / 4 / ACROSS][i / 4 % ACROSS][i % 4] = 0;
    if (number == 0) feed.wait();
    warp.sum_levels(feed, min(piece.end, code_stages(p)) - piece.first);
    if (!HAS_SPARE_REGISTERS) warp.request_scales(piece);
    warp.rescale();
    warp.sum_outliers(feed, max(piece.first - code_stages(p), 0), piece.end - code_stages(p));
    warp.join_warps(feed.free);
    warp.request_groups(plan.pieces[number + 1]);
    if (SPLITS && piece.others == HANDS_OVER) {
      warp.hand_over(params.parts[blockIdx.x]);
    } else {
      if (SPLITS) warp.take_over(params.parts + blockIdx.x, piece.others);
      warp.store(piece);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) portable(const __grid_constant__ Params params) {
  extern __shared__ __align__(256) u8 memory[];
  Plan& plan = *(Plan*)(memory + STAGES * STAGE_BYTES);
  // The compiler would work the address out again in every stage, unless it comes from a shuffle.
  const u32 buffers = __shfl_sync(~0u, shared_address(memory), 0);
  wait_for_inputs();
  let_next_launch_start();
  _Pragma("unroll 1") for (u32 first = 0;; first += Plan::MOST) {
    plan.make(params.product, params.split, first);
    if (plan.pieces[0].exists()) follow(plan, params, buffers);
    if (!plan.pieces[Plan::MOST - 1].exists()) return;
    __syncthreads();
  }
}
