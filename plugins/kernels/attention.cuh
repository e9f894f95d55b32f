// The core of both attention kernels: where a tile of queries lies, and its softmax, BN keys at a time.
//
// A warp has 16 of a tile's BM rows. Scores and outputs lie as the tensor cores leave them: value i of a thread is in
// row lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2. Heads of HEAD values are padded
// with zeros to WIDTH.
#pragma once
#include "cache.cuh"
#include "codes.cuh"

PARAMETER(HEADS);
PARAMETER(WIDTH);
PARAMETER(BM);
PARAMETER(BN);
PARAMETER(CAUSAL);
PARAMETER(WINDOWED);
PARAMETER(LEFT);         // the keys before a query that its window holds, or -1 for all
PARAMETER(RIGHT);        // and those after it
PARAMETER(CAPPED);       // whether the scores get a soft cap
PARAMETER(SINKS);        // whether each head has a score whose weight goes to no value
PARAMETER(BIAS);         // whether the scores get a bias
PARAMETER(REPLACING);    // whether a bias of fp16's lowest number, or less, takes the place of its score
PARAMETER(KEY_BIAS);     // whether all queries share it
PARAMETER(BIAS_STAGES);  // the buffers through which a bias comes, or 0 if threads read it themselves
PARAMETER(LENGTHS);      // whether each sequence has a length
PARAMETER(VARLEN);       // whether sequences lie end to end
PARAMETER(CACHED);       // whether the keys are in `cache`
PARAMETER(ALIGNED);      // whether every head starts at a multiple of 16 bytes
PARAMETER(CODE_PITCH);   // the bytes of a key in INT8
PARAMETER(KEY_BLOCK);    // the keys that share a scale in INT8

struct Problem {
  const T *q, *k, *v, *bias, *sinks;
  const int* sizes;   // each sequence's length, or with VARLEN the offsets
  const int2* spans;  // each sequence's rows in the cache: those before its queries' own, and all of them
  T* y;
  u8* codes;           // [batch][KV_HEADS][keys][CODE_PITCH]
  float* block_scale;  // [batch][KV_HEADS][blocks of KEY_BLOCK keys]
  float* partial;
  Cache cache;
  i64 q_batch, q_head, kv_batch, kv_head, bias_batch, bias_head, bias_row;  // strides, in values
  int pitch, batch, queries, keys, splits;                                  // with VARLEN, queries = keys = tokens
  int longest;                                                              // with VARLEN, the keys that the bias has
  float scale, outside, softcap;
};

constexpr int GROUP = HEADS / KV_HEADS;
constexpr float LOG2_E = 1.44269504f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE float two_to(float power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

// The hardware's tanh is off by up to 2^-11, which a cap of 50 would turn into an error of 2% in a weight.
DEVICE float soft_capped(float score, float cap) {
  return cap - __fdividef(2 * cap, two_to(score * (2 * LOG2_E / cap)) + 1);
}

template <typename Merge>
DEVICE float over_row(float value, Merge merge) {
  value = merge(value, __shfl_xor_sync(~0u, value, 1));
  return merge(value, __shfl_xor_sync(~0u, value, 2));
}

// A row is a query of one head. With SHARING above 1, that many heads take turns, since they read the same keys.
template <int SHARING>
struct TileOf {
  int batch = 0, first_token = 0;  // one of them is 0
  int sequence = 0, first_head, top, queries, keys, shift = 0;
  bool reads_all = false;  // whether keys outside the windows may have weight
  bool has_sinks = blockIdx.y == 0;  // Where the keys are split, only one part has.

  DEVICE static int per_head(const Problem& p) { return ceil_div(p.queries * SHARING, BM); }

  // Sequences of unknown lengths get a tile to spare each, so that a search of the offsets finds a tile's sequence.
  DEVICE static int count(const Problem& p) {
    if (!VARLEN) return HEADS / SHARING * p.batch * per_head(p);
    return HEADS / SHARING * (clamp(p.sizes[p.batch], 0, p.queries) * SHARING / BM + p.batch);
  }

  DEVICE TileOf(const Problem& p, int number) {
    if (VARLEN) {
      const int place = number / (HEADS / SHARING);
      auto offset = [&](int of) { return clamp(p.sizes[of], 0, p.queries); };
      auto first_place = [&](int of) { return offset(of) * SHARING / BM + of; };
      sequence = last_up_to(place, p.batch, first_place);
      first_head = number % (HEADS / SHARING) * SHARING, top = max(place - first_place(sequence), 0) * BM;
      first_token = offset(sequence), queries = keys = offset(sequence + 1) - first_token;
      if (BIAS) queries = keys = min(keys, p.longest);  // No offsets can lead outside the bias.
    } else {
      const int tiles = per_head(p), head = number / tiles;
      sequence = batch = head / (HEADS / SHARING), first_head = head % (HEADS / SHARING) * SHARING;
      top = (tiles - 1 - number % tiles) * BM;  // under a causal mask, the longest first
      queries = p.queries, keys = LENGTHS ? clamp(p.sizes[batch], 0, p.keys) : p.keys, shift = p.keys - p.queries;
    }
    if (CACHED) shift = p.spans[sequence].x, keys = p.spans[sequence].y;
    if (CACHED && keys == 0) queries = 0;  // Another launch has this sequence.
    if (WINDOWED && BIAS) reads_all = has(0) && p.outside > minus_infinity() && !sees_real_keys(p);
  }

  // The heads of one token that share a KV head.
  DEVICE TileOf(int sequence, int kv_head, int token, int shift, int keys, bool has_sinks)
      : first_token(token),
        sequence(sequence),
        first_head(kv_head * GROUP),
        top(0),
        queries(1),
        keys(keys),
        shift(shift),
        has_sinks(has_sinks) {}

  // Queries whose windows overlap are tried together, at the first and the last key that they all have.
  DEVICE bool sees_real_keys(const Problem& p) const {
    constexpr int TOGETHER = LEFT < 0 || RIGHT < 0 ? BM : LEFT + RIGHT + 1;
    const T* bias = p.bias + sequence * p.bias_batch;
    bool all = true;
    for (int row = 0; row < BM; row += TOGETHER)
      all &= (widen(bias[lowest(min(row + TOGETHER, BM) - 1)]) == 0) | (widen(bias[visible(row) - 1]) == 0);
    return all;
  }

  DEVICE bool has(int row) const { return top + row < queries * SHARING; }
  DEVICE int query(int row) const { return min((top + row) / SHARING, queries - 1); }
  DEVICE int head(int row) const { return first_head + (top + row) % SHARING; }
  DEVICE int kv_head() const { return first_head / GROUP; }

  // A row has the keys from `lowest` up to, but not including, `visible`. Over a cache, padding looks from the last
  // key.
  DEVICE int lowest(int row) const {
    return LEFT < 0 ? 0 : max((CACHED ? min(query(row) + shift, keys - 1) : query(row)) - LEFT, 0);
  }
  DEVICE int visible(int row) const {
    return CAUSAL || RIGHT >= 0 ? clamp(query(row) + (CAUSAL ? shift : RIGHT) + 1, 0, keys) : keys;
  }

  DEVICE int first_block() const { return reads_all ? 0 : lowest(0) / BN; }
  DEVICE int blocks() const { return ceil_div(reads_all ? keys : visible(BM - 1), BN); }

  // In y, taken as rows of HEAD values.
  DEVICE i64 place(const Problem& p, int row) const {
    return ((i64)batch * p.queries + first_token + query(row)) * HEADS + head(row);
  }
};

// 16 bytes of a row in a buffer of COUNT rows, which is made of TMA boxes of 128 bytes that lie side by side.
template <int COUNT = BM>
DEVICE u32 tile_unit(u32 buffer, int row, int unit) {
  return buffer + (unit / 8 * COUNT + row) * 128 + (unit ^ row) % 8 * 16;
}

typedef u32 Scores[BN / 2];
typedef u32 Outputs[WIDTH / 2];
typedef u32 QueryCodes[WIDTH / 8];

// The weights are exp(score - peak). The peak follows the largest score only when that has grown by much, so that
// the outputs seldom need rescaling. Without EXACT, scaling and subtracting are one rounded step, which a huge bias
// would break.
//
// With KEY_BIAS, all of a tile's rows share one row of bias, as under a padding mask. Each lane then loads a few of a
// block's values ahead and hands them out by shuffles. A block whose bias is all zeros takes the quicker steps.
template <bool EXACT>
struct SoftmaxOf {
  static_assert(EXACT || !CAPPED, "only the exact steps apply a soft cap");
  static constexpr int PARTS = ROWS == INT8 ? (BN + KEY_BLOCK - 1) / KEY_BLOCK : 1;
  // An integer added to the bits of 1.5 * 2^23 is a float that much larger, which is quicker than converting it.
  // Such floats also compare as integers, three at a time.
  static constexpr float RAISED = ROWS == INT8 && !EXACT ? 12582912 : 0;
  float peak[2], total[2] = {}, factor[2], correction[2], part_scale[PARTS];
  int lowest[2], visible[2], unmasked_from, unmasked, last_part, keys;
  float outside, softcap;
  bool reads_all;
  const T* bias[2];
  const float* block_scale;
  u32 bias_tile;            // With BIAS_STAGES, the buffer that has this block's bias.
  T key_bias[BN / 32 + 1];  // two neighbours of every 64 keys

  template <typename Tile>
  DEVICE SoftmaxOf(const Problem& p, const Tile& tile, int warp) {
    UNROLL for (int h = 0; h < 2; h++) {
      const int row = 16 * warp + threadIdx.x % 32 / 4 + 8 * h;
      peak[h] = EXACT ? -3.4028235e38f : -1e30f, factor[h] = p.scale;
      if (SINKS && tile.has_sinks) {  // Of a row's threads, only the first has its weight.
        const float sink = widen(p.sinks[tile.head(row)]);
        peak[h] = fmaxf(peak[h], sink), total[h] = threadIdx.x % 4 ? 0 : two_to((sink - peak[h]) * LOG2_E);
      }
      lowest[h] = tile.lowest(row) - threadIdx.x % 4 * 2, visible[h] = tile.visible(row) - threadIdx.x % 4 * 2;
      bias[h] = p.bias + tile.sequence * p.bias_batch + tile.head(row) * p.bias_head + tile.query(row) * p.bias_row +
                threadIdx.x % 4 * 2;
    }
    keys = VARLEN ? tile.keys : p.keys, softcap = p.softcap;
    unmasked = tile.visible(16 * warp), last_part = ceil_div(p.keys, KEY_BLOCK) - 1;
    unmasked_from = tile.lowest(16 * warp + 15), outside = p.outside, reads_all = tile.reads_all;
    block_scale = p.block_scale + ((i64)tile.batch * KV_HEADS + tile.kv_head()) * (last_part + 1);
  }

  // This warp's queries as the tensor cores' first operand. `pair(row, column)` reads two neighbours.
  template <typename Read>
  DEVICE void quantize(QueryCodes& codes, Read pair) {
    UNROLL for (int h = 0; h < 2; h++) {
      float z[WIDTH / 4], largest = SMALLEST_PEAK;
      UNROLL for (int i = 0; i < WIDTH / 4; i += 2) {
        const float2 two = unpack(pair(threadIdx.x % 32 / 4 + 8 * h, i / 4 * 16 + threadIdx.x % 4 * 4 + i % 4));
        z[i] = two.x, z[i + 1] = two.y, largest = max_or_nan(largest, max_or_nan(fabsf(two.x), fabsf(two.y)));
      }
      largest = over_row(largest, [](float a, float b) { return max_or_nan(a, b); });
      const float to_codes = CODE_LIMIT / largest;
      UNROLL for (int i = 0; i < WIDTH / 16; i++) codes[2 * i + h] = four_codes(z + 4 * i, to_codes);
      factor[h] *= largest / CODE_LIMIT;
    }
  }

  // Called early, to hide the loads.
  DEVICE void expect(int first_key) {
    UNROLL for (int part = 0; part < PARTS; part++)
      part_scale[part] = ROWS == INT8 && last_part >= 0 ? block_scale[min(first_key / KEY_BLOCK + part, last_part)] : 1;
    UNROLL for (int i = 0; KEY_BIAS && i < BN / 32; i++) {
      const int key = first_key + i / 2 * 64 + threadIdx.x % 32 * 2 + i % 2;
      key_bias[i] = key < keys ? bias[0][key - (int)threadIdx.x % 4 * 2] : 0;
    }
  }

  DEVICE static float larger(float a, float b) {
    return RAISED ? __int_as_float(max(__float_as_int(a), __float_as_int(b))) : fmaxf(a, b);
  }

  // Turns products into weights.
  DEVICE void weigh(Scores& scores, int first_key) {
    if constexpr (KEY_BIAS && !CAPPED) {
      bool biased = reads_all;
      UNROLL for (int i = 0; i < BN / 32; i++) biased |= widen(key_bias[i]) != 0;
      if (!__any_sync(~0u, biased)) return weigh_as<false>(scores, first_key);
    }
    weigh_as<EXACT>(scores, first_key);
  }

  // The bias of this thread's values i to i + 3, which are two neighbouring keys in each of two rows.
  DEVICE float4 bias_of(int i, int first_key) const {
#if KEY_BIAS
    const Pair held = pair_of(key_bias[i / 32 * 2], key_bias[i / 32 * 2 + 1]);
    const float2 two = unpack(__shfl_sync(~0u, held, i % 32 + threadIdx.x % 4));
    return {two.x, two.y, two.x, two.y};
#elif BIAS_STAGES
    u32 upper, lower;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(upper), "=r"(lower)
                 : "r"(tile_unit(bias_tile, threadIdx.x / 32 * 16 + threadIdx.x % 16, i / 4))
                 : "memory");
    return {unpack(upper).x, unpack(upper).y, unpack(lower).x, unpack(lower).y};
#else
    auto at = [&](int h, int key) { return BIAS && key < visible[h] ? widen(bias[h][key]) : 0; };
    const int key = first_key + 2 * i;
    return {at(0, key), at(0, key + 1), at(1, key), at(1, key + 1)};
#endif
  }

  // Whether the row of this thread's value i has that value's key.
  DEVICE bool has_key(int i, int first_key) const {
    const int h = i / 2 % 2, column = i / 4 * 8 + i % 2;
    return column < visible[h] - first_key && (LEFT < 0 || column >= lowest[h] - first_key);
  }

  template <bool EXACTLY>
  DEVICE void weigh_as(Scores& scores, int first_key) {
    constexpr bool FILLS = WINDOWED && BIAS && EXACTLY;  // whether keys outside a window get their finite bias
    float s[BN / 2], scale[PARTS][2];
    auto part_of = [](int i) { return PARTS > 1 ? 2 * i / KEY_BLOCK : 0; };
    UNROLL for (int i = 0; i < 2 * PARTS; i++) {
      scale[i / 2][i % 2] = factor[i % 2] * part_scale[i / 2];
      if (ROWS == INT8 && !EXACT) scale[i / 2][i % 2] = max_or_nan(scale[i / 2][i % 2], SMALLEST_PEAK);
    }
    UNROLL for (int i = 0; i < BN / 2; i++)
      s[i] = ROWS == INT8 && !RAISED ? (float)(int)scores[i] : __uint_as_float(scores[i] + __float_as_uint(RAISED));
    UNROLL for (int i = 0; EXACTLY && i < BN / 2; i += 4) {
      const float4 added = bias_of(i, first_key);
      const float four[] = {added.x, added.y, added.z, added.w};
      UNROLL for (int j = 0; j < 4; j++) {
        const float times = scale[part_of(i)][j / 2], bias = !FILLS || has_key(i + j, first_key) ? four[j] : outside;
        s[i + j] = CAPPED ? soft_capped(s[i + j] * times, softcap) + bias : fmaf(s[i + j], times, bias);
        if (REPLACING && bias <= -65504) s[i + j] = bias;
      }
    }
    if (FILLS && first_key + BN > keys) {
      UNROLL for (int i = 0; i < BN / 2; i++)
        if (i / 4 * 8 + i % 2 >= keys - first_key - (int)threadIdx.x % 4 * 2) s[i] = minus_infinity();
    } else if (!FILLS && (first_key + BN > unmasked || (LEFT >= 0 && first_key < unmasked_from))) {
      UNROLL for (int i = 0; i < BN / 2; i++)
        if (!has_key(i, first_key)) s[i] = minus_infinity();
    }
    UNROLL for (int h = 0; h < 2; h++) {
      float largest[PARTS][2], top = minus_infinity();
      UNROLL for (int i = 0; i < BN / 2; i += 4) {
        const bool first = i % (BN / 2 / PARTS) == 0;
        UNROLL for (int j = 0; j < 2; j++)
          largest[part_of(i)][j] = first ? s[i + 2 * h + j] : larger(largest[part_of(i)][j], s[i + 2 * h + j]);
      }
      UNROLL for (int part = 0; part < PARTS; part++)
        top = fmaxf(top, (fmaxf(largest[part][0], largest[part][1]) - RAISED) * (EXACTLY ? 1 : scale[part][h]));
      top = over_row(top, [](float a, float b) { return fmaxf(a, b); });
      top = top > peak[h] + 4 ? top : peak[h];
      correction[h] = two_to((peak[h] - top) * LOG2_E), peak[h] = top, total[h] *= correction[h];
    }
    UNROLL for (int i = 0; i < BN / 2; i++) {
      const int h = i / 2 % 2;
      const float times = scale[part_of(i)][h] * LOG2_E, base = -(EXACT ? fmaxf(peak[h], -1e30f) : peak[h]) * LOG2_E;
      const float offset = RAISED ? fmaf(-RAISED, times, base) : base;
      s[i] = two_to(EXACTLY ? (s[i] - peak[h]) * LOG2_E : fmaf(s[i], times, offset));
      total[h] += s[i], scores[i] = __float_as_uint(s[i]);
    }
  }

  DEVICE void rescale(Outputs& outputs) const {
    if (__all_sync(~0u, correction[0] == 1 && correction[1] == 1)) return;
    UNROLL for (int i = 0; i < WIDTH / 2; i++)
      outputs[i] = __float_as_uint(__uint_as_float(outputs[i]) * correction[i / 2 % 2]);
  }

  DEVICE float row_total(int h) const { return over_row(total[h], [](float a, float b) { return a + b; }); }
};

// The first column of the pair of outputs that starts at value j / 2. attention_warp.cuh says when they are IN_FOURS.
template <bool IN_FOURS>
DEVICE int column_of_pair(int j) {
  return IN_FOURS ? j / 16 * 16 + j / 8 % 2 * 2 + threadIdx.x % 4 * 4 : j + threadIdx.x % 4 * 2;
}

// Gives the sums of an INT8 cache's codes their scales.
template <bool IN_FOURS>
DEVICE void scale_outputs(const Problem& p, int kv_head, Outputs& outputs) {
  UNROLL for (int j = 0; INT8_CACHE && j < HEAD; j += 8) {
    const float2 scale = *(const float2*)(p.cache.value_scale + kv_head * HEAD + column_of_pair<IN_FOURS>(j));
    UNROLL for (int i = j / 2; i < j / 2 + 4; i++)
      outputs[i] = __float_as_uint(__uint_as_float(outputs[i]) * (i % 2 ? scale.y : scale.x));
  }
}

// A row that sees no key gives zeros.
DEVICE float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }

DEVICE Pair scaled_pair(const u32* two, float factor = 1) {
  return pack(__uint_as_float(two[0]) * factor, __uint_as_float(two[1]) * factor);
}
