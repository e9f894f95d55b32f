// The tokens that a call adds to a cache: where they go, and what is done to their heads first. That is an RMSNorm and
// RoPE for Q and K, and for an INT8 cache the rounding of K and V. ops/cached_attention.py defines all of it.
//
// A sequence that would run past the cache or the rotary tables leaves the cache as it was. Its queries become NaN, and
// so do its results. That is all that a kernel can do, since the host doesn't wait for it.
#pragma once
#include "cache.cuh"
#include "rope.cuh"

PARAMETER(HEADS);
PARAMETER(NORMED);
PARAMETER(POSITIONED);  // whether a tensor gives the positions for RoPE
PARAMETER(CHUNKED);     // whether a tensor says how many of a sequence's new tokens are real
PARAMETER(SLIDES);      // whether a full cache drops its oldest rows
PARAMETER(LANES);       // the neighbouring threads that have a head, 8 values each. The last may be idle.

constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS;
static_assert(32 % LANES == 0 && 8 * LANES >= HEAD, "a head lies within one warp");

// One sequence's part in a call.
struct Span {
  int first_token, queries;  // its rows in qkv
  int count;                 // those that are added to the cache. The others are padding.
  int start;                 // the tokens that came before
  int held;                  // those that the cache still has
  bool fits;
};

struct NewTokens {
  const T *qkv, *cos, *sin, *query_gamma, *key_gamma;
  const int* lengths;  // each sequence's last position after this call, or with PAGED its tokens before it
  const int *offsets, *real_tokens;
  const i64* position_ids;
  int batch, tokens;  // a sequence's tokens, or with PAGED all of them
  int room, rows;     // the most tokens that a sequence may have, and the most that the cache holds
  int table_rows, is_first_prompt;
  float query_epsilon, key_epsilon;

  DEVICE int offset(int sequence) const { return clamp(offsets[sequence], 0, tokens); }

  DEVICE Span span_of(int sequence) const {
    const int length = lengths[sequence];
    if (PAGED) {
      const int first = offset(sequence), queries = max(offset(sequence + 1) - first, 0);
      const bool fits = length >= 0 && length <= room - queries;
      return {first, queries, fits ? queries : 0, fits ? length : 0, fits ? length : 0, fits};
    }
    if (length >= room) return {sequence * tokens, tokens, 0, rows, rows, false};
    const int end = max(length, 0) + 1, count = clamp(CHUNKED ? real_tokens[sequence] : tokens, 0, min(tokens, end));
    return {sequence * tokens, tokens, count, end - count, SLIDES ? min(end - count, rows) : end - count, true};
  }

  // `token` counts within the sequence.
  DEVICE i64 position_of(const Span& span, int token) const {
    if (!POSITIONED) return span.start + token;
    return is_first_prompt && !CHUNKED ? position_ids[0] + token : position_ids[span.first_token + token];
  }
};

// A thread's 8 values of one head of one new token. Making it reads everything but qkv.
struct HeadPart {
  const NewTokens& p;
  const T* from;
  int head, column = threadIdx.x % LANES * 8;
  bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS, exists, rotates, is_lost;
  int kv_head = is_query ? head / (HEADS / KV_HEADS) : (head - HEADS) % KV_HEADS;
  Eight cos, sin, gamma, partners_gamma;
  float4 scale[2];

  // `head` counts Q's heads, then K's and then V's. A token that is padding gives zeros.
  DEVICE HeadPart(const NewTokens& p, const Cache& cache, const Span& span, int token, int head) : p(p), head(head) {
    from = p.qkv + (((i64)span.first_token + token) * ALL_HEADS + head) * HEAD;
    exists = token < span.count && column < HEAD, rotates = exists && !is_value && column < ROTARY_SIZE;
    const i64 position = rotates ? p.position_of(span, token) : 0;
    is_lost = column < HEAD && (!span.fits || (rotates && (u64)position >= p.table_rows));
    const i64 entry = position * HALF + (INTERLEAVED ? column / 16 * 8 : min(column, partner_column(column)));
    cos = fetch_if(rotates && !is_lost, p.cos + entry), sin = fetch_if(rotates && !is_lost, p.sin + entry);
    const T* own_gamma = is_query ? p.query_gamma : p.key_gamma;
    gamma = fetch_if(NORMED && exists && !is_value, own_gamma + column);
    partners_gamma = fetch_if(NORMED && rotates, own_gamma + partner_column(column));
    const float* scales = (is_value ? cache.value_scale : cache.key_scale) + kv_head * HEAD + column;
    UNROLL for (int i = 0; i < 2; i++) scale[i] = INT8_CACHE && exists ? ((const float4*)scales)[i] : float4{1, 1, 1, 1};
  }

  // Every lane of the warp must take part.
  DEVICE Eight transformed() const {
    const Eight own = fetch_if(exists, from + column), partners = fetch_if(rotates, from + partner_column(column));
    const float inverse = NORMED ? inverse_deviation<LANES>(own, is_query ? p.query_epsilon : p.key_epsilon) : 1;
    auto normed = [=](const Eight& x, const Eight& factors) {
      return [=](int j) { return NORMED ? value_of(x, j) * inverse * value_of(factors, j) : value_of(x, j); };
    };
    auto entries = [=](const Eight& table) {  // These tables have one entry for each pair of values.
      return [=](int j) {
        return !INTERLEAVED ? value_of(table, j) : column % 16 ? value_of(table, 4 + j / 2) : value_of(table, j / 2);
      };
    };
    if (is_lost) return packed([](int) { return __uint_as_float(~0u); });
    if (rotates) return apply_rope(column, normed(own, gamma), normed(partners, partners_gamma), entries(cos), entries(sin));
    return NORMED && exists && !is_value ? packed(normed(own, gamma)) : own;
  }

  // Writes the result into a row of queries, or of the cache.
  DEVICE void store(const Eight& result, void* row) const {
    const float* factors = (const float*)scale;
    if (!INT8_CACHE) {
      ((Eight*)row)[column / 8] = result;
    } else if (is_query) {
      ((Eight*)row)[column / 8] = packed([&](int j) { return value_of(result, j) * factors[j]; });
    } else {
      u32 words[2] = {};
      UNROLL for (int j = 0; j < 8; j++)
        words[j / 4] |= (clamp(__float2int_rn(value_of(result, j) / factors[j]), -128, 127) & 0xff) << j % 4 * 8;
      ((uint2*)row)[column / 8] = {words[0], words[1]};
    }
  }
};
