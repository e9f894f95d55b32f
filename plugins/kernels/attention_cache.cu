// The launches around attention over a cache, for calls with several new tokens in a sequence.
//
// `append` gives the new tokens' heads their norm and RoPE. It writes the queries to a workspace, the keys and values
// to the cache, and for attention each sequence's rows in that cache.
//
// `carry` copies one cache to another: the past to a present that isn't the same memory, and for a cache that slides,
// the past to a longer one in the workspace, and that one's last rows to the present.
#include "new_tokens.cuh"

PARAMETER(THREADS);

struct Params {
  NewTokens tokens;
  Cache cache;
  T* q;
  int2* spans;       // the rows before the new ones, and all rows
  int skips_single;  // whether attention_step.cu has taken the sequences with one new token
};

struct Copy {
  int has_new_rows;
  NewTokens tokens;
  Cache from, to;
};

constexpr Needs NEEDS_OF_append = {THREADS}, NEEDS_OF_carry = {THREADS};

DEVICE int sequence_of(const NewTokens& p, int token) {
  if (!PAGED) return token / p.tokens;
  return last_up_to(token, p.batch, [&](int sequence) { return p.offset(sequence); });
}

// `row` counts the heads of all tokens, as they lie in qkv. Every lane of the warp must take part.
DEVICE void place(const Params& p, u32 row, bool is_row) {
  const int sequence = sequence_of(p.tokens, row / ALL_HEADS);
  Span span = p.tokens.span_of(sequence);
  const int token = row / ALL_HEADS - span.first_token;
  is_row &= token >= 0 && token < span.queries && !(p.skips_single && span.queries == 1);
  if (!is_row) span.count = 0;
  const HeadPart part(p.tokens, p.cache, span, max(token, 0), row % ALL_HEADS);
  const Eight result = part.transformed();
  if (is_row && part.is_query && part.column < HEAD) {
    part.store(result, p.q + ((i64)(row / ALL_HEADS) * HEADS + part.head) * HEAD);
  } else if (part.exists) {
    const CachedRows to =
        p.cache.rows_of(part.is_value, sequence, part.kv_head, span.held + token, span.held + token + 1);
    if (to.count) part.store(result, to.start);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) append(const __grid_constant__ Params p) {
  const u32 rows = (PAGED ? 1 : p.tokens.batch) * p.tokens.tokens * (u32)ALL_HEADS;
  wait_for_inputs();
  let_next_launch_start();
  for (u32 first = blockIdx.x * (THREADS / LANES); first < rows; first += gridDim.x * (THREADS / LANES)) {
    const u32 row = first + threadIdx.x / LANES;
    place(p, min(row, rows - 1), row < rows);
  }
  for (int sequence = blockIdx.x * THREADS + threadIdx.x; sequence < p.tokens.batch; sequence += gridDim.x * THREADS) {
    const Span span = p.tokens.span_of(sequence);
    p.spans[sequence] = {span.held, p.skips_single && span.queries == 1 ? 0 : max(span.held + span.count, 1)};
  }
}

// The rows after a sequence's tokens become zeros. A pool of pages is copied whole.
extern "C" __global__ void __launch_bounds__(THREADS) carry(const __grid_constant__ Copy p) {
  constexpr int UNITS = CACHE_ROW / 16;
  const i64 units = (i64)(PAGED ? p.to.pages : p.tokens.batch) * KV_HEADS * p.to.rows * UNITS;
  wait_for_inputs();
  let_next_launch_start();
  for (i64 unit = (i64)blockIdx.x * THREADS + threadIdx.x; unit < units; unit += (i64)gridDim.x * THREADS) {
    i64 source = unit;
    if (!PAGED) {
      const i64 head = unit / UNITS / p.to.rows;
      const Span span = p.tokens.span_of(head / KV_HEADS);
      const int end = min(span.held + (p.has_new_rows ? span.count : 0), p.from.rows);
      const int row = unit / UNITS % p.to.rows + max(end - p.to.rows, 0);
      source = row < end ? (head * p.from.rows + row) * UNITS + unit % UNITS : -1;
    }
    const uint4 key = source < 0 ? uint4{} : ((const uint4*)p.from.keys)[source];
    const uint4 value = source < 0 ? uint4{} : ((const uint4*)p.from.values)[source];
    ((uint4*)p.to.keys)[unit] = key, ((uint4*)p.to.values)[unit] = value;
  }
}
