// A few tokens, in one launch: y = scale * ((x * gain) @ levels.T + x[:, index] @ outlier_weight.T) + bias.
//
// The time goes into reading the weights. Producer warps stream them, with x and the gains, through STAGES buffers.
// The other warps are ACROSS groups of 16 * TILES channels, by ALONG shares of each buffer's columns, for TOKENS
// tokens. Weights are the tensor cores' 16-row operand. A product doesn't depend on the order of K, so a thread
// converts 16 neighbouring bytes of each row in a buffer, and reads x in the same order.
//
// Without COPY_ENGINE the buffers have only x and the gains. Each thread loads its weights straight into registers,
// one buffer before their turn, since other GPUs have more room there than in shared memory.
//
// One more warp picks the outlier columns of x from the buffers as they pass. Every block gathering them from memory
// would make more requests than the weights do, and is left for when they are too many to keep.
//
// With HOLDS_TOKENS, every block instead works out z and the outlier columns of its one or two tokens at the start,
// prologue included, and holds them in shared memory. The buffers fill with weights meanwhile.
//
// With EXPERTS, a block holds one pair of experts.cuh, and reads the tensors of that pair's expert. The first
// layer's launch clears the counters of pair_sums.cuh, and the second one's takes the weighted sum.
//
// Each warp asks for its stored tensors before it waits for x, and the first AHEAD buffers get their weights then.
#include "copy_engine.cuh"
#include "rotation.cuh"
#include "vectors.cuh"
#include "weights.cuh"
#if HOLDS_TOKENS
#include "token.cuh"
#endif
#if EXPERTS
#include "pair_sums.cuh"
#endif

PARAMETER(TOKENS);
PARAMETER(TILES);
PARAMETER(ACROSS);
PARAMETER(ALONG);
PARAMETER(DEPTH);  // the shares that a warp has in each buffer
PARAMETER(STAGES);
PARAMETER(AHEAD);
PARAMETER(HOLDS_TOKENS);
PARAMETER(COPY_ENGINE);       // whether TMA fills the buffers, and brings the weights too
PARAMETER(RESIDENT);          // the blocks on an SM
PARAMETER(RUN);               // the neighbouring channels that a thread finishes at once
PARAMETER(STAGE_KEPT);        // whether shared memory has room for the outlier columns
PARAMETER(STAGE_GROUPS);      // whether it has room for the groups
PARAMETER(RESIDUAL);          // whether y gets a residual
PARAMETER(GATE);              // whether each sequence has factors for what the residual is added to
PARAMETER(ROTATED);           // whether z is rotated by a Hadamard matrix
PARAMETER(WHOLE_BLOCKS);      // whether K is a multiple of that matrix's size
PARAMETER(WHOLE_STAGES);      // whether K is a multiple of a buffer's columns
PARAMETER(WHOLE_LINES);       // whether rows of weights are whole lines, so that one copy can move several boxes
PARAMETER(ALIGNED);           // whether every row of x and of the weights starts at a multiple of 16 bytes
PARAMETER(OUTLIERS_ALIGNED);  // whether every row of the outlier weights does

struct Params {
  TensorMap weight_map, x_map, gain_map;
  const T *x, *gain, *residual;
  const u8* weight;
  const u16 *groups, *outlier_weight;
  const int* index;
  const float *scale, *bias;
  T* y;
  Vectors gate;
  int m, n, k, outliers, group_shift, last_columns, settled;
#if HOLDS_TOKENS
  Tokens tokens;
#endif
#if EXPERTS
  Routes routes;
  PairSums sums;
  int counters;  // how many to clear, or 0 in the second layer
#endif
};

constexpr int CONSUMERS = 32 * ACROSS * ALONG, READERS = CONSUMERS + 32;
constexpr int PRODUCERS = COPY_ENGINE ? 32 : 96 * !HOLDS_TOKENS;  // A fourth warp would cost the others registers.
constexpr int CHANNELS = 16 * TILES * ACROSS, OCTETS = (TOKENS + 7) / 8;
// A buffer, in lines of 128 bytes: any [BOXES][CHANNELS] of weights, [X_BOXES][X_ROWS] of x, and [X_BOXES] of gains.
// Where neighbouring threads read different boxes of x, two spare rows keep them out of each other's banks.
constexpr int SPREAD = PER_FETCH * sizeof(T) / 16, BOXES = ALONG / 2 * DEPTH,
              X_BOXES = HOLDS_TOKENS ? 0 : BOXES * SPREAD;
constexpr int COLUMNS = 8 * BOXES * PER_FETCH, X_ROWS = TOKENS + (SPREAD > 2 && TOKENS > 2 ? 2 : 0);
constexpr int X_AT = COPY_ENGINE ? 128 * BOXES * CHANNELS : 0, GAIN_AT = X_AT + 128 * X_BOXES * X_ROWS;
constexpr int STAGE_BYTES = (GAIN_AT + 128 * X_BOXES + 1023) / 1024 * 1024;
constexpr int PITCH = CHANNELS + 4;  // of the sums, which later take the buffers' place as [ALONG][8 * OCTETS][PITCH]
constexpr int SUMS_BYTES = 32 * ALONG * OCTETS * PITCH;
constexpr int BARRIERS_AT = STAGES * STAGE_BYTES > SUMS_BYTES ? STAGES * STAGE_BYTES : SUMS_BYTES;
constexpr bool HAS_RING = STAGE_BYTES > 0;

// The readers' arrays come on top of this, in sizes that only the arguments tell.
constexpr Needs NEEDS_OF_decode = {READERS + PRODUCERS, 1023 + BARRIERS_AT + 16 * STAGES + 8 * CHANNELS};
static_assert(!EXPERTS || (HOLDS_TOKENS && TOKENS == 1), "each pair has its own gains and weights");
static_assert(ALONG % 2 == 0, "two warps share each line of a buffer");
static_assert(AHEAD <= STAGES, "the early buffers are filled without waiting for their readers");
#if HOLDS_TOKENS
static_assert(TOKENS <= 2 && THREADS == CONSUMERS && TEAMS == 1,
              "the consumers are the one team that holds the tokens");
#endif

typedef RingOf<STAGES, STAGE_BYTES> Ring;
typedef u32 Sums[TILES][OCTETS][4];

// A thread finishes RUN neighbouring channels of a token at once. N is a multiple of that.
template <typename Value>
struct alignas(RUN * sizeof(Value)) Run {
  Value v[RUN];
};

// With the copy engine, one lane hands a buffer back for its warp. With other stores, racecheck does not accept
// __syncwarp() as ordering the rest of the lanes, so each arrives itself.
constexpr int LANES_PER_ARRIVAL = COPY_ENGINE ? 32 : 1;

DEVICE void release(const Ring& ring) {
  if (LANES_PER_ARRIVAL > 1) __syncwarp();
  if (threadIdx.x % LANES_PER_ARRIVAL == 0) barrier_arrive(ring.empty());
}

// The offset of 16 bytes in boxes of `rows` lines, with the copy engine's swizzle.
DEVICE u32 swizzled(u32 rows, u32 row, u32 unit) {
  const u32 line = unit / 8 * rows + row;
  return 128 * line + (unit ^ line) % 8 * 16;
}

DEVICE u32 gain_unit(u32 unit) { return swizzled(1, GAIN_AT / 128, unit); }

// Four columns a thread: `upper` and `lower` are two channels, and `x` is token lane / 4.
DEVICE void multiply(u32 (&sum)[4], const Pair* upper, const Pair* lower, const Pair* x) {
#if DTYPE == FLOAT32
  auto bits = [](float value) { return __float_as_uint(value); };
  UNROLL for (int i = 0; i < 2; i++)
    mma<UNROUNDED>(sum, bits(upper[i].x), bits(lower[i].x), bits(upper[i].y), bits(lower[i].y),
                   bits(for_tensor_cores(x[i].x)), bits(for_tensor_cores(x[i].y)));
#else
  mma<UNROUNDED>(sum, upper[0], lower[0], upper[1], lower[1], x[0], x[1]);
#endif
}

// Puts eight columns of z in the order in which their weights are converted, which fragments.cuh describes.
DEVICE void order_like_weights(Pair* z) {
#if OWN_FRAGMENTS
  const Pair a = z[0], b = z[1], c = z[2], d = z[3];
  z[0] = permute(a, c, 0x5410), z[1] = permute(a, c, 0x7632), z[2] = permute(b, d, 0x5410), z[3] = permute(b, d, 0x7632);
#endif
}

// This thread's 16 bytes of one channel's weights.
struct Levels {
  uint4 stored;
  u32 group;

  // Pairs i and i + 1, divided by LEVEL_UNIT.
  DEVICE void convert(int i, Pair (&two)[2]) const {
#if OWN_FRAGMENTS
    const uint2 pairs = own_fragment(stored, i / 2, converted_group(group));
    two[0] = pairs.x, two[1] = pairs.y;
#else
    two[0] = level_pair(stored, i, group), two[1] = level_pair(stored, i + 1, group);
#endif
  }
};

// What a block works on. Rows past the end of x or of the weights hold anything, and their results are dropped.
struct Block {
  const Params& p;
  int first_channel = blockIdx.x * CHANNELS, channels = min(CHANNELS, p.n - first_channel);
  int first_token = blockIdx.y * TOKENS, tokens = min(TOKENS, p.m - first_token);
  int row_bytes = weight_row_bytes(p.k), group_count = ((p.k - 1) >> p.group_shift) + 1;
#if EXPERTS
  int expert = expert_of(p.routes.ids, first_token), first_input = p.routes.input_row(first_token);
#else
  int expert = 0, first_input = first_token;
#endif
  int first_stored = expert * p.n + first_channel;  // its first row of the stored tensors
  const u8* weight = p.weight + (i64)first_stored * row_bytes;
  const u16* outlier_weight = p.outlier_weight + (i64)first_stored * p.outliers;
  const u16* stored_groups = p.groups + (i64)first_stored * group_count;
  const T* x = p.x + (i64)first_token * p.k;

  // Where the stored tensors can't be read yet, the first of them can still be on their way to L2.
  DEVICE void prefetch_stored() const {
    if (threadIdx.x == CONSUMERS - 1) {
      if (first_channel == 0) prefetch(p.index, 4 * p.outliers), prefetch(p.gain, p.k * sizeof(T));
      prefetch(outlier_weight, 2 * channels * p.outliers);
      if (GROUPED) prefetch(stored_groups, 2 * channels * group_count);
      prefetch(p.scale + first_channel, 4 * channels), prefetch(p.bias + first_channel, 4 * channels);
    }
    for (int c = threadIdx.x; c < channels; c += CONSUMERS)
      prefetch(weight + (i64)c * row_bytes, min(row_bytes, AHEAD * 128 * BOXES));
  }

  // UNITS of 16 bytes from each of `rows` rows of `size` bytes, with zeros past their ends.
  template <int UNITS, typename Place>
  DEVICE void copy(const void* first_row, int rows, int size, int step, Place place) const {
    _Pragma("unroll 4") for (u32 i = threadIdx.x - READERS; i < rows * UNITS; i += PRODUCERS) {
      const u8* row = (const u8*)first_row + (i64)(i / UNITS) * size;
      const int at = 16 * (step * UNITS + i % UNITS);
      if (ALIGNED) copy_async(place(i / UNITS, i % UNITS), row + at, at < size ? 16 : 0);
      else unit_at(place(i / UNITS, i % UNITS)) = fetch<false>(row, at, size);
    }
  }

  DEVICE void load_stored(const Ring& ring, int step) const {
    [[maybe_unused]] const u32 to = ring.data();
#if COPY_ENGINE
    barrier_expect(ring.full(), GAIN_AT + 128 * X_BOXES);
    if (WHOLE_LINES) load_box(to, p.weight_map, 0, first_stored, {step * BOXES, 0}, ring.full(), EVICT_FIRST);
    UNROLL for (int box = 0; !WHOLE_LINES && box < BOXES; box++)
      load_box<1>(to + 128 * CHANNELS * box, p.weight_map, 128 * (step * BOXES + box), first_stored, ring.full(), EVICT_FIRST);
    if (!HOLDS_TOKENS) load_box(to + GAIN_AT, p.gain_map, 0, 0, {step * X_BOXES, 0}, ring.full());
#elif !HOLDS_TOKENS
    copy<8 * X_BOXES>(p.gain, 1, p.k * sizeof(T), step, [&](u32, u32 u) { return to + gain_unit(u); });
#endif
  }

  DEVICE void load_tokens(const Ring& ring, int step) const {
    [[maybe_unused]] const u32 to = ring.data() + X_AT;
#if COPY_ENGINE
    if (!HOLDS_TOKENS) load_box(to, p.x_map, 0, first_token, {step * X_BOXES, 0}, ring.full());
#else
#if !HOLDS_TOKENS
    copy<8 * X_BOXES>(x, tokens, p.k * sizeof(T), step, [&](u32 r, u32 u) { return to + swizzled(X_ROWS, r, u); });
#endif
    if (ALIGNED) barrier_arrive_after_copies(ring.full());
    else barrier_arrive(ring.full());
#endif
  }

  DEVICE void produce(Ring ring) const {
    Ring early = ring;
    _Pragma("unroll 1") for (int step = 0; step < AHEAD && step * COLUMNS < p.k; step++, early.advance())
      load_stored(early, step);
    wait_for_inputs();
    _Pragma("unroll 1") for (int step = 0; step * COLUMNS < p.k; step++, ring.advance()) {
      if (step >= AHEAD) ring.wait_until_empty(), load_stored(ring, step);
      load_tokens(ring, step);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
};

struct Reader : Block {
  float* scale_and_bias;  // [2][CHANNELS]
  int padded = (p.outliers + 31) / 32 * 32, kept_pitch = padded + 8;
  int* index = (int*)(scale_and_bias + 2 * CHANNELS);                 // [padded]
  T* kept = (T*)(index + STAGE_KEPT * padded);                        // [8 * OCTETS][kept_pitch]
  u16* groups = (u16*)(kept + STAGE_KEPT * 8 * OCTETS * kept_pitch);  // [CHANNELS][group_count]
  // [TOKENS][held_pitch] of z. The rows are 64 bytes out of step, so that they lie in different banks. Room for
  // the sums of a norm follows.
  u32 held = shared_address(groups) + (STAGE_GROUPS ? (2 * CHANNELS * group_count + 15) / 16 * 16 : 0);
  u32 held_pitch = (p.k + 127) / 128 * 128 * sizeof(T) + 64;
  u32 share = threadIdx.x / 32 % ALONG, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  // This thread's first, within the block. Neighbouring rows take channels 4 apart, whose swizzles differ the most.
  int channel = threadIdx.x / 32 / ALONG * 16 * TILES + row / 2 + row % 2 * 4;

  DEVICE void request_groups() const {
    const int count = channels * group_count, rest = count / 8 * 8 + threadIdx.x;
    for (int i = 8 * threadIdx.x; i + 8 <= count; i += 8 * CONSUMERS)
      copy_async(shared_address(groups + i), stored_groups + i, 16);
    if (rest < count) groups[rest] = stored_groups[rest];
  }

  // The e-th eight values of those that start at `address`.
  DEVICE Eight eight_at(u32 address, int e) const {
    union { Eight values; uint4 bits[sizeof(Eight) / 16]; } eight;
    UNROLL for (int i = 0; i < sizeof(Eight) / 16; i++) eight.bits[i] = unit_at(address ^ e * sizeof(Eight) + 16 * i);
    return eight.values;
  }

  DEVICE u32 group_of(int c, int group) const {
    if (!GROUPED) return 0;
    if (STAGE_GROUPS) return groups[c * group_count + group];
    return stored_groups[(i64)min(c, channels - 1) * group_count + group];
  }

#if HOLDS_TOKENS
  // Within the columns of four neighbouring threads, those that they read together lie side by side.
  DEVICE void hold_tokens(const Tokens& stored, const Constants<true>& constants) const {
    _Pragma("unroll 1") for (int t = 0; t < tokens; t++) {
      Eight* own = (Eight*)&unit_at(held + t * held_pitch);
      Token<true> token(stored, constants, Inputs(stored, first_input + t), first_token + t);
      token.finish_prologue(first_token + t, blockIdx.x == 0, (float*)&unit_at(held + TOKENS * held_pitch));
      token.keep_outliers<(WIDTH + 7) / 8 * 8>(own, kept + t * kept_pitch);
      meet(1, CONSUMERS);
      EACH_CHUNK {
        float z[8];
        token.z_of(c, column, z);
        const int place = column / (4 * PER_FETCH) * (PER_FETCH / 2) + column % PER_FETCH / 2 + column / PER_FETCH % 4;
        Eight eight = packed(z);
        order_like_weights(eight.pair);
        if (column < CODE_PITCH) own[place] = eight;
      }
    }
  }
#endif

  // This thread's z in one buffer, for the tokens of one octet.
  DEVICE void fetch_z(int first_column, u32 buffer, u32 share, const Eight* gains, int octet, Pair (&z)[PER_FETCH / 2]) const {
    const u32 unit = 4 * share + quarter;
    UNROLL for (int e = 0; e < PER_FETCH / 8; e++) {
      const Eight* mine = (const Eight*)&unit_at(held + min(row, tokens - 1) * held_pitch);
      const Eight eight = HOLDS_TOKENS ? mine[first_column / 8 + share * (PER_FETCH / 2) + 4 * e + quarter]
                                       : eight_at(buffer + X_AT + swizzled(X_ROWS, row % TOKENS, unit * SPREAD) + 1024 * octet, e);
      UNROLL for (int j = 0; j < 4; j++) z[4 * e + j] = HOLDS_TOKENS ? eight.pair[j] : times(eight.pair[j], gains[e].pair[j]);
    }
    if (HOLDS_TOKENS || !ROTATED) return;
    Pair turned[PER_FETCH / 2];
    UNROLL for (int i = 0; i < PER_FETCH / 2; i++) turned[i] = z[i];
    rotate(turned);
    if (WHOLE_BLOCKS || first_column + unit * PER_FETCH < p.k / ROTATED_BLOCK * ROTATED_BLOCK)
      UNROLL for (int i = 0; i < PER_FETCH / 2; i++) z[i] = turned[i];
  }

  // Load this thread's 16 bytes of row i, in the buffer that starts at this column.
  DEVICE void request_weights(uint4& to, int first_column, u32 share, int i) const {
    const int at = first_column / (PER_FETCH / 16) + 64 * share + 16 * quarter;
    const u8* from = weight + (i64)channel * row_bytes + at + (u64)(u32)row_bytes * (8 * i);
    const bool exists = 8 * i < (at < row_bytes ? channels - channel : 0);
    if (ALIGNED) load_once_if(exists, to, from);
    else to = fetch<false>(from, 0, exists ? row_bytes - at : 0);
  }

  DEVICE void sum_share(int first_column, u32 buffer, u32 share, uint4 (&loaded)[2 * TILES], Sums& sums) const {
    const u32 unit = 4 * share + quarter;
    if (!WHOLE_STAGES && first_column + 4 * share * PER_FETCH >= p.k) return;
    const int group = min((first_column + unit * PER_FETCH) >> p.group_shift, group_count - 1);
    const u32 levels_at = buffer + swizzled(CHANNELS, channel, unit);
    Eight gains[PER_FETCH / 8];
    Pair z[OCTETS][PER_FETCH / 2];
    UNROLL for (int e = 0; !HOLDS_TOKENS && e < PER_FETCH / 8; e++) gains[e] = eight_at(buffer + gain_unit(unit * SPREAD), e);
    UNROLL for (int o = 0; o < OCTETS; o++) fetch_z(first_column, buffer, share, gains, o, z[o]);
    UNROLL for (int o = 0; !HOLDS_TOKENS && o < OCTETS; o++)
      UNROLL for (int e = 0; e < PER_FETCH / 8; e++) order_like_weights(z[o] + 4 * e);
    UNROLL for (int t = 0; t < 2 * TILES; t += 2) {
      const Levels upper = {COPY_ENGINE ? unit_at(levels_at + 1024 * t) : loaded[t], group_of(channel + 8 * t, group)};
      const Levels lower = {COPY_ENGINE ? unit_at(levels_at + 1024 * t + 1024) : loaded[t + 1], group_of(channel + 8 * t + 8, group)};
      UNROLL for (int i = 0; i < PER_FETCH / 2; i += 2) {
        Pair levels[2][2];
        upper.convert(i, levels[0]), lower.convert(i, levels[1]);
        UNROLL for (int o = 0; o < OCTETS; o++)
          multiply(sums[t / 2][o], levels[0], levels[1], z[o] + i);
      }
      UNROLL for (int i = t; !COPY_ENGINE && i < t + 2; i++) request_weights(loaded[i], first_column + COLUMNS, share, i);
    }
  }

  // A warp with one tile would wait for each product before the next. So every other share has sums of its own.
  DEVICE void sum_levels(int first_column, u32 buffer, uint4 (&loaded)[DEPTH][2 * TILES], Sums& sums) const {
    constexpr bool ALTERNATES = DEPTH > 1 && TILES * OCTETS == 1;
    Sums others = {};
    UNROLL for (int d = 0; d < DEPTH; d++) sum_share(first_column, buffer, share + ALONG * d, loaded[d], ALTERNATES && d % 2 ? others : sums);
    UNROLL for (int j = 0; ALTERNATES && j < 4; j++)
      sums[0][0][j] = __float_as_uint(__uint_as_float(sums[0][0][j]) + __uint_as_float(others[0][0][j]));
  }

  DEVICE void keep_outliers(int first_column, u32 buffer) const {
    _Pragma("unroll 1") for (u32 slot = threadIdx.x % 32; STAGE_KEPT && slot < p.outliers; slot += 32) {
      const u32 at = (safe_column(index[slot], p.k) - first_column) * sizeof(T);
      if (at >= COLUMNS * sizeof(T)) continue;
      T v[TOKENS];
      UNROLL for (int r = 0; r < TOKENS; r++)
        v[r] = *(const T*)&unit_at(buffer + X_AT + swizzled(X_ROWS, r, at / 16) + at % 16);
      UNROLL for (int r = 0; r < TOKENS; r++) kept[r * kept_pitch + slot] = v[r];
    }
  }

  // The last reading warp fetches what the others need only at the end.
  DEVICE void keep(Ring ring) const {
    for (int slot = threadIdx.x % 32; !HOLDS_TOKENS && STAGE_KEPT && slot < p.outliers; slot += 32)
      copy_word_async(shared_address(index + slot), p.index + slot);
    for (int c = threadIdx.x % 32; c < channels; c += 32) {
      copy_word_async(shared_address(scale_and_bias + c), p.scale + first_stored + c);
      copy_word_async(shared_address(scale_and_bias + CHANNELS + c), p.bias + first_stored + c);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (!HOLDS_TOKENS) wait_for_inputs();  // The launch before may take longer than a barrier's wait is allowed to.
    _Pragma("unroll 1") for (int column = 0; !HOLDS_TOKENS && column < p.k; column += COLUMNS, ring.advance()) {
      ring.wait_until_full();
      keep_outliers(column, ring.data());
      release(ring);
    }
    meet_from_anywhere(2, READERS);
  }

  DEVICE void fetch_outlier_weights(int run, uint4 (&stored)[2 * TILES]) const {
    UNROLL for (int i = 0; i < 2 * TILES; i++) {
      const u16* from = outlier_weight + (i64)min(channel + 8 * i, channels - 1) * p.outliers;
      stored[i] = fetch<OUTLIERS_ALIGNED, true>(from, 2 * (run + 8 * quarter), 2 * p.outliers);
    }
  }

  DEVICE void prefetch_outlier_weights() const {
    if (COPY_ENGINE && threadIdx.x == 0) prefetch(outlier_weight, 2 * channels * p.outliers);
    for (int at = 64 * threadIdx.x; !COPY_ENGINE && at < channels * p.outliers; at += 64 * CONSUMERS) prefetch_line(outlier_weight + at);
  }

  DEVICE static void scale_sums(Sums& sums, float factor) {
    UNROLL for (int i = 0; i < TILES * OCTETS * 4; i++) {
      u32& sum = sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
      sum = __float_as_uint(__uint_as_float(sum) * factor);
    }
  }

  // In runs of 32. `stored` comes with this warp's first.
  DEVICE void sum_outliers(uint4 (&stored)[2 * TILES], Sums& sums) const {
    _Pragma("unroll 1") for (int run = 32 * share; run < p.outliers; fetch_outlier_weights(run += 32 * ALONG, stored)) {
      const int slot = run + 8 * quarter;
      UNROLL for (int o = 0; o < OCTETS; o++) {
        const int token = min(8 * o + row, tokens - 1);
        union { Eight pairs; T v[8]; } eight;
        if (STAGE_KEPT) eight.pairs = *(const Eight*)(kept + token * kept_pitch + slot);
        UNROLL for (int j = 0; j < 8; j++) {
          if (slot + j >= p.outliers) eight.v[j] = 0;
          else if (!STAGE_KEPT) eight.v[j] = x[(i64)token * p.k + safe_column(p.index[slot + j], p.k)];
        }
        UNROLL for (int j = 0; j < 4; j += 2)
          UNROLL for (int t = 0; t < TILES; t++) {
            Pair weights[2][2];
            UNROLL for (int i = 0; i < 4; i++)
              weights[i / 2][i % 2] = from_stored(word(stored[2 * t + i / 2], j + i % 2));
            multiply(sums[t][o], weights[0], weights[1], eight.pairs.pair + j);
          }
      }
    }
  }

  // The residual of the run that starts at value i of the block's results.
  DEVICE Run<T> residual_of(u32 i) const {
    if (!RESIDUAL || i >= tokens * CHANNELS || i % CHANNELS >= channels) return {};
    return *(const Run<T>*)(p.residual + (i64)(first_token + i / CHANNELS) * p.n + first_channel + i % CHANNELS);
  }

  DEVICE void finish(const Sums& sums, float* partial, const Run<T>& first_residual) const {
    UNROLL for (int t = 0; t < TILES; t++)
      UNROLL for (int o = 0; o < OCTETS; o++)
        UNROLL for (int j = 0; j < 4; j++)
          partial[(8 * (share * OCTETS + o) + 2 * quarter + j % 2) * PITCH + channel + 16 * t + j / 2 * 8] =
              __uint_as_float(sums[t][o][j]);
    meet(1, CONSUMERS);
    _Pragma("unroll 2") for (u32 i = RUN * threadIdx.x; i < tokens * CHANNELS; i += RUN * CONSUMERS) {
      const int token = i / CHANNELS, c = i % CHANNELS;
      if (c >= channels) continue;
      const i64 at = (i64)(first_token + token) * p.n + first_channel + c;
      Run<T> y = i < RUN * CONSUMERS ? first_residual : residual_of(i);
      const Run<T> gate = GATE ? *(const Run<T>*)(p.gate.of_token(first_token + token) + first_channel + c) : Run<T>{};
      Run<float> total = {};
      UNROLL for (int s = 0; s < ALONG; s++) {
        const Run<float> part = *(const Run<float>*)(partial + (8 * OCTETS * s + token) * PITCH + c);
        UNROLL for (int j = 0; j < RUN; j++) total.v[j] += part.v[j];
      }
      const Run<float> scale = *(const Run<float>*)(scale_and_bias + c);
      const Run<float> bias = *(const Run<float>*)(scale_and_bias + CHANNELS + c);
      UNROLL for (int j = 0; j < RUN; j++) {
        const float result = fmaf(total.v[j], scale.v[j], bias.v[j]);
        y.v[j] = narrow((GATE ? result * widen(gate.v[j]) : result) + widen(y.v[j]));
      }
      *(Run<T>*)(p.y + at) = y;
    }
  }

  // The next launch starts before this one ends, so that its first loads fill the gap between the two. Where a block
  // holds its tokens, it does the outlier columns first, while the weights are still on their way.
  DEVICE void consume(Ring ring) const {
    constexpr bool FETCHES_FIRST = HOLDS_TOKENS || TILES <= 2;  // More would not stay in registers through the loop.
    uint4 loaded[DEPTH][2 * TILES] = {}, outlier_weights[2 * TILES];
    if (STAGE_GROUPS && !COPY_ENGINE) request_groups();
    UNROLL for (int d = 0; !COPY_ENGINE && d < DEPTH; d++)
      UNROLL for (int i = 0; i < 2 * TILES; i++) request_weights(loaded[d][i], 0, share + ALONG * d, i);
    if (FETCHES_FIRST) fetch_outlier_weights(32 * share, outlier_weights);
    else prefetch_outlier_weights();
    if (STAGE_GROUPS && COPY_ENGINE) request_groups();
#if HOLDS_TOKENS
    const Tokens stored = p.tokens.of_expert(expert);
    const Constants<true> constants(stored);
#endif
    wait_for_inputs();
    if (p.last_columns >= p.k) let_next_launch_start();
    const Run<T> first_residual = residual_of(RUN * threadIdx.x);
#if HOLDS_TOKENS
    hold_tokens(stored, constants);
#endif
    if (STAGE_GROUPS) asm volatile("cp.async.wait_all;" ::: "memory");
    Sums sums = {};
    if (HOLDS_TOKENS) meet_from_anywhere(2, READERS), sum_outliers(outlier_weights, sums), scale_sums(sums, 1 / LEVEL_UNIT);
    else if (STAGE_GROUPS) meet(1, CONSUMERS);
    _Pragma("unroll 1") for (int column = 0; column < p.k; column += COLUMNS, ring.advance()) {
      if (HAS_RING) ring.wait_until_full();
      if ((u32)(p.k - p.last_columns - 1 - column) < COLUMNS) let_next_launch_start();
      sum_levels(column, ring.data(), loaded, sums);
      if (HAS_RING) release(ring);
    }
    if (!FETCHES_FIRST) fetch_outlier_weights(32 * share, outlier_weights);
    scale_sums(sums, LEVEL_UNIT);
    if (HOLDS_TOKENS) meet(1, CONSUMERS);  // The sums are about to take the buffers' place.
    else meet_from_anywhere(2, READERS), sum_outliers(outlier_weights, sums);
    finish(sums, (float*)__cvta_shared_to_generic(ring.buffers), first_residual);
#if EXPERTS
    for (int i = threadIdx.x; blockIdx.x + blockIdx.y == 0 && i < p.counters; i += CONSUMERS) p.sums.finished[i] = 0;
    if (!p.counters)
      p.sums.sum_finished<CONSUMERS, CHANNELS>(ring.buffers, p.n, 1, [&](int) { return Piece{first_token, first_channel}; });
#endif
  }
};

extern "C" __global__ void __launch_bounds__(READERS + PRODUCERS, RESIDENT) decode(const __grid_constant__ Params p) {
  extern __shared__ u8 memory[];  // the buffers, their barriers, and the readers' arrays
  const u32 buffers = (shared_address(memory) + 1023) & ~1023u;
  const Ring ring = {buffers, buffers + BARRIERS_AT};
  if (HAS_RING && threadIdx.x == READERS) {
    ring.init(COPY_ENGINE ? 1 : PRODUCERS, (HOLDS_TOKENS ? CONSUMERS : READERS) / LANES_PER_ARRIVAL);
#if COPY_ENGINE
    prefetch_map(p.weight_map);
    if (!HOLDS_TOKENS) prefetch_map(p.x_map), prefetch_map(p.gain_map);
    publish_stores();
#endif
  }
  if (HAS_RING) __syncthreads();
#if EXPERTS
  if (!p.settled) {  // The ids come first, but whichever gains they name can be on their way to L2.
    const int each = gridDim.x * gridDim.y, own = blockIdx.y * gridDim.x + blockIdx.x;
    for (int e = own; threadIdx.x == 0 && e < EXPERTS; e += each)
      prefetch(p.gain + (i64)e * p.k, p.k * sizeof(T)), prefetch(p.index + e * p.outliers, 4 * p.outliers);
    wait_for_inputs();
  }
#endif
  const Reader block = {{p}, (float*)__cvta_shared_to_generic(ring.barriers + 16 * STAGES)};
  if (!EXPERTS && !p.settled) {
    if (threadIdx.x < CONSUMERS) block.prefetch_stored();
    wait_for_inputs();
  }
  if (threadIdx.x < CONSUMERS) block.consume(ring);
  else if (threadIdx.x < READERS) block.keep(ring);
  else if (HAS_RING && (!COPY_ENGINE || threadIdx.x == READERS)) block.produce(ring);
}
