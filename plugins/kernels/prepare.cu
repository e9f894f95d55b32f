// Everything that the product needs, in one launch.
//
// A team holds one token, as token.cuh describes, and rounds its z: codes = round(z * (limit / peak)), peak = max |z|.
// Teams then copy the weights, a channel each, where the tensor cores can't read them as they are stored.
// With IN_REGISTERS the product converts them itself, and the codes are written in the order of fragments.cuh.
// Without OPERANDS only the prologue runs.
//
// A block has TEAMS teams. Blocks that start while the launch before is running crowd onto the SMs that it leaves
// first. So with PERSISTENT each SM gets just one block, whose teams go through an even share of the tokens.
#include "token.cuh"
#include "weights.cuh"
#if IN_REGISTERS
#include "fragments.cuh"
#endif

PARAMETER(OPERANDS);
PARAMETER(IN_REGISTERS);
PARAMETER(PERSISTENT);
PARAMETER(COPY_WEIGHTS);
PARAMETER(COPY_OUTLIERS);
PARAMETER(SPARE);            // the slots for outlier columns that are found at run time
PARAMETER(ROOM);             // the columns that pass through a team's shared memory at once
PARAMETER(CLEARS_COUNTERS);  // whether it clears those of late_tokens.cuh
PARAMETER(DISCARDS);         // whether nothing else reads x, so that L2 need not write it back
PARAMETER(COUNTED);          // whether a tensor says how many rows are tokens

struct Params {
  Tokens tokens;
  const T* stored_gain;
  const int *count, *found;  // `found` has the spare slots' columns, or -1
  u8* codes;
  float* row_scale;
  T* kept;
  const u8* weight;
  const u16 *groups, *outlier_weight;
  u8* weight_copy;
  T* outlier_copy;
  int* counters;
  int m, n, counter_count, copiers, kept_pitch, group_shift, prefetches, settled;
#if EXPERTS
  Routes routes;
#endif
};

DEVICE void store_codes(u8* codes, int column, const float (&v)[8], float factor) {
#if IN_REGISTERS
  store_in_order(codes, column, CODE_PITCH, v, factor);
#else
  if (ROWS == UNROUNDED) {
    float rounded[8];
    EACH_VALUE rounded[j] = for_tensor_cores(v[j]);
    store_eight<true>((T*)codes, column, WIDTH, packed(rounded));
  } else if (column < WIDTH) {
    *(uint2*)(codes + column) = {four_codes(v, factor), four_codes(v + 4, factor)};
  }
#endif
}

// A team's shared memory.
struct Room {
  Eight columns[ROOM / 8];
  float by_warp[3][THREADS / 32];
};

constexpr Needs NEEDS_OF_prepare = {THREADS * TEAMS, TEAMS * sizeof(Room)};

DEVICE void write_operands(const Params& p, const Token<OPERANDS>& token, i64 row, Room& room) {
  T* kept = p.kept + row * p.kept_pitch;
  token.keep_outliers<ROOM>(room.columns, kept);
  float z[CHUNKS][8], peak = SMALLEST_PEAK;
  EACH_CHUNK {
    token.z_of(c, column, z[c]);
    EACH_VALUE peak = max_or_nan(peak, fabsf(z[c][j]));
  }
  if (ROWS != UNROUNDED) {
    peak = Team::peak(peak, room.by_warp[2]);
    if (THREAD == 0) p.row_scale[row] = peak * (1 / CODE_LIMIT);
  }
  const float factor = CODE_LIMIT / peak;
  EACH_CHUNK store_codes(p.codes + row * CODE_PITCH * CODE_BYTES, column, z[c], factor);

  static_assert(!SPARE || PROLOGUE == PLAIN, "spare slots are filled from x itself");
  for (int slot = THREAD; SPARE && slot < SPARE; slot += THREADS) {
    const int k = p.found[slot];
    const float value = k < 0 ? 0 : widen(p.tokens.x[row * WIDTH + k]) * widen(p.stored_gain[k]);
    kept[p.tokens.outliers + slot] = narrow(for_tensor_cores(value));
  }
}

#if EXPERTS
// A team has one pair, and writes it to its sorted row. In the first layer the launch before is the sort, and only that
// row needs to wait for it. In the second, the product may start at once, since it finds its tiles sorted.
DEVICE void prepare_pair(const Params& p, int pair, Room& room) {
  static_assert(!PERSISTENT && !SPARE && !NORM, "a team's gains are those of one expert");
  const bool is_second = !p.routes.top_k;
  if (is_second) let_next_launch_start();
  if (pair >= p.m) return;
  const Tokens own = p.tokens.of_expert(expert_of(p.routes.ids, pair));
  const int input_row = p.routes.input_row(pair);
  const Constants<OPERANDS> constants(own);
  if (is_second) wait_for_inputs();
  const Inputs inputs(own, input_row);
  wait_for_inputs();
  let_next_launch_start();
  write_operands(p, Token<OPERANDS>(own, constants, inputs, pair), is_second ? input_row : p.routes.row(pair), room);
}
#endif

// Drops a token's lines from L2. The team has met since it read them.
DEVICE void discard(const T* token) {
  static_assert(!DISCARDS || (INPUT_WIDTH * sizeof(T) % 128 == 0 && OPERANDS && ROWS != UNROUNDED),
                "it has whole lines");
  for (int at = 128 * THREAD; at < INPUT_WIDTH * sizeof(T); at += 128 * THREADS)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"((const u8*)token + at) : "memory");
}

// The last tokens come first, since L2 still has them. It then has the first ones' codes when the product starts.
DEVICE void prepare_tokens(const Params& p, const Constants<OPERANDS>& constants, int team, Room& room) {
  int row = TOKEN_COUNT(p) - 1 - team;
  if (row < 0) return;
  Inputs inputs(p.tokens, row);
  _Pragma("unroll 1") while (true) {
    const int next = PERSISTENT ? row - (int)gridDim.x * TEAMS : -1;
    Token<OPERANDS> token(p.tokens, constants, inputs, row);
    if (next >= 0) inputs = Inputs(p.tokens, next);
    token.finish_prologue(row, true, room.by_warp[0]);
    if (OPERANDS) write_operands(p, token, row, room);
    if (DISCARDS) discard(p.tokens.x + (i64)row * INPUT_WIDTH);
    if ((row = next) < 0) return;
    Team::synchronize();
  }
}

DEVICE u32 group_of(const Params& p, i64 channel, int k) {
  return GROUPED ? p.groups[channel * (((WIDTH - 1) >> p.group_shift) + 1) + (k >> p.group_shift)] : 0;
}

DEVICE Pair level(const uint4& stored, int i, u32 group) {
  const float2 pair = unpack(level_pair(stored, i, group));
  return pack(pair.x * LEVEL_UNIT, pair.y * LEVEL_UNIT);
}

DEVICE void copy_channel(const Params& p, i64 channel) {
  const int row_bytes = weight_row_bytes(WIDTH);
  const u8* weight = p.weight + channel * row_bytes;
  for (int k = PER_FETCH * THREAD; k < WIDTH; k += PER_FETCH * THREADS) {
    const uint4 stored = fetch<ALIGNED, true>(weight, k / (PER_FETCH / 16), row_bytes);
    const u32 group = group_of(p, channel, k);
    u8* to = p.weight_copy + (channel * CODE_PITCH + k) * CODE_BYTES;
    if (ROWS == UNROUNDED) {
  UNROLL for (int i = 0; i < PER_FETCH / 2; i += 4)
        ((Eight*)to)[i / 4] = {level(stored, i, group), level(stored, i + 1, group), level(stored, i + 2, group),
                               level(stored, i + 3, group)};
    } else {
#if WEIGHT_BITS == 4 && ROWS != UNROUNDED
      auto four = [&](int i) { return four_levels(word(stored, i / 2), i % 2, group); };
      UNROLL for (int i = 0; i < 8; i += 4) ((uint4*)to)[i / 4] = {four(i), four(i + 1), four(i + 2), four(i + 3)};
#else
      *(uint4*)to = stored;
#endif
    }
  }
}

// Eight slots a thread. A spare slot takes the level of the column that was found for it.
DEVICE void copy_outliers(const Params& p, int team) {
  const int units = p.kept_pitch / 8;
  for (i64 unit = (i64)team * THREADS + THREAD; unit < (i64)p.n * units; unit += (i64)p.copiers * THREADS) {
    const i64 channel = unit / units;
    const int first = unit % units * 8;
    float v[8] = {};
    EACH_VALUE if (first + j < p.tokens.outliers)
      v[j] = unpack(from_stored(p.outlier_weight[channel * p.tokens.outliers + first + j])).x;
    EACH_VALUE {
      const u32 spare = first + j - p.tokens.outliers;
      if (!SPARE || spare >= SPARE) continue;
      const int k = max(p.found[spare], 0);
      const u32 stored = p.weight[channel * weight_row_bytes(WIDTH) + (WEIGHT_BITS == 4 ? k / 2 : k)];
      v[j] = unpack(level({WEIGHT_BITS == 4 ? stored >> k % 2 * 4 : stored, 0, 0, 0}, 0, group_of(p, channel, k))).x;
    }
    store_eight<true>(p.outlier_copy + 8 * unit, 0, 8, packed(v));
  }
}

// The node before this one leaves memory partly idle, so the first blocks ask for a small layer's weights.
DEVICE void prefetch_weights(const Params& p) {
  const int each = ceil_div(p.n, min(gridDim.x, 128)), row_bytes = weight_row_bytes(WIDTH);
  const i64 first = (i64)blockIdx.x * each;
  if (first < p.n) prefetch(p.weight + first * row_bytes, min(each, p.n - (int)first) * row_bytes);
}

extern "C" __global__ void __launch_bounds__(THREADS * TEAMS) prepare(const __grid_constant__ Params p) {
  extern __shared__ Room rooms[];
  if (p.prefetches && threadIdx.x == 0) prefetch_weights(p);
  if (!p.settled) wait_for_inputs();
#if !EXPERTS
  const Constants<OPERANDS> constants(p.tokens);
#endif
  const int team = PERSISTENT ? Team::number() * gridDim.x + blockIdx.x : blockIdx.x * TEAMS + Team::number();
#if EXPERTS
  prepare_pair(p, team, rooms[Team::number()]);
#endif
  wait_for_inputs();
  let_next_launch_start();
  if (CLEARS_COUNTERS && blockIdx.x == 0)
    for (int i = threadIdx.x; i < p.counter_count; i += THREADS * TEAMS) p.counters[i] = 0;
#if !EXPERTS
  prepare_tokens(p, constants, team, rooms[Team::number()]);
#endif
  for (int copier = team; (COPY_WEIGHTS || COPY_OUTLIERS) && copier < p.copiers; copier += gridDim.x * TEAMS) {
    if (COPY_WEIGHTS) copy_channel(p, copier);
    if (COPY_OUTLIERS) copy_outliers(p, copier);
  }
}
