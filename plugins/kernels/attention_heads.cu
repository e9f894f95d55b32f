// The launch before attention whose Q and K get an RMSNorm on each head, RoPE, or both. It writes them where they would
// lie in a copy of qkv, which may be qkv itself. V stays where it is. With JOINS, a sequence's first tokens come from
// qkv and the others from a second stream, and the copy gets V too.
//
// A thread has 8 values, and a head has LANES neighbouring threads, of which the last may be idle.
#include "rope.cuh"

PARAMETER(HEADS);
PARAMETER(KV_HEADS);
PARAMETER(NORMED);
PARAMETER(JOINS);
PARAMETER(LANES);
PARAMETER(THREADS);

struct Params {
  const T *qkv, *second, *gamma, *second_gamma, *cos, *sin;
  T* copy;
  const int* count;         // If there is one, only so many rows are tokens.
  int tokens, table_rows;   // Sequences that share the tables have fewer rows there than tokens.
  int in_first, in_second;  // a sequence's tokens in each stream
  float epsilon;
};

constexpr int CHANGED = HEADS + KV_HEADS, ALL = CHANGED + KV_HEADS, WRITTEN = JOINS ? ALL : CHANGED;
constexpr Needs NEEDS_OF_transform = {THREADS};
static_assert(32 % LANES == 0 && 8 * LANES >= HEAD && THREADS % 32 == 0, "a head lies within one warp");

// A token's row, and the scales of its heads.
struct Origin {
  const T *row, *gamma;
};

DEVICE Origin origin_of(const Params& p, u32 token) {
  if (!JOINS) return {p.qkv + (i64)token * ALL * HEAD, p.gamma};
  const u32 length = p.in_first + p.in_second, sequence = token / length, position = token % length;
  if (position < p.in_first) return {p.qkv + (i64)(token - sequence * p.in_second) * ALL * HEAD, p.gamma};
  return {p.second + (i64)(token - (sequence + 1) * p.in_first) * ALL * HEAD, p.second_gamma};
}

extern "C" __global__ void __launch_bounds__(THREADS) transform(const __grid_constant__ Params p) {
  const u32 row = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, token = row / WRITTEN, head = row % WRITTEN;
  const int column = threadIdx.x % LANES * 8;
  const Origin origin = origin_of(p, token);
  const i64 start = ((i64)token * ALL + head) * HEAD, entry = (i64)(token % p.table_rows) * ROTARY_SIZE;
  wait_for_inputs();
  let_next_launch_start();
  const bool exists = token < (p.count ? clamp(*p.count, 0, p.tokens) : p.tokens) && column < HEAD;
  const bool changes = exists && head < CHANGED, rotates = changes && column < ROTARY_SIZE;
  const Eight own = fetch_if(exists, origin.row + head * HEAD + column);
  const Eight partners = fetch_if(rotates, origin.row + head * HEAD + partner_column(column));
  const Eight cos = fetch_if(rotates, p.cos + entry + column), sin = fetch_if(rotates, p.sin + entry + column);
  const Eight gamma = fetch_if(NORMED && changes, origin.gamma + head * HEAD + column);
  const Eight partners_gamma = fetch_if(NORMED && rotates, origin.gamma + head * HEAD + partner_column(column));
  const float inverse = NORMED ? inverse_deviation<LANES>(own, p.epsilon) : 1;
  auto normed = [=](const Eight& x, const Eight& scale) {
    return [=](int j) {
      return NORMED && head < CHANGED ? value_of(x, j) * inverse * value_of(scale, j) : value_of(x, j);
    };
  };
  __syncwarp();  // In place, every partner is read before any is written.
  if (!exists) return;
  *(Eight*)(p.copy + start + column) =
      rotates ? apply_rope(column, normed(own, gamma), normed(partners, partners_gamma), values_of(cos), values_of(sin))
              : packed(normed(own, gamma));
}
