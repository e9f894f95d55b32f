// The launch before attention whose Q and K get an RMSNorm on each head, RoPE, or both. It writes them where they would
// lie in a copy of qkv. V stays where it is.
//
// A thread has 8 values, and a head has LANES neighbouring threads, of which the last may be idle.
#include "rope.cuh"

PARAMETER(HEADS);
PARAMETER(KV_HEADS);
PARAMETER(NORMED);
PARAMETER(LANES);
PARAMETER(THREADS);

struct Params {
  const T *qkv, *gamma, *cos, *sin;
  T* copy;
  int tokens, table_rows;  // Sequences that share the tables have fewer rows there than tokens.
  float epsilon;
};

constexpr int CHANGED = HEADS + KV_HEADS;
constexpr Needs NEEDS_OF_transform = {THREADS};
static_assert(32 % LANES == 0 && 8 * LANES >= HEAD && THREADS % 32 == 0, "a head lies within one warp");

// What a head is multiplied by, beside gamma. Every thread of the warp must take part.
DEVICE float inverse_deviation(const Eight& own, float epsilon) {
  float squares = 0;
  UNROLL for (int j = 0; j < 8; j++) squares = fmaf(value_of(own, j), value_of(own, j), squares);
  UNROLL for (int step = LANES / 2; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  return rsqrtf(squares * (1.0f / HEAD) + epsilon);
}

extern "C" __global__ void __launch_bounds__(THREADS) transform(const __grid_constant__ Params p) {
  const u32 row = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, token = row / CHANGED, head = row % CHANGED;
  const int column = threadIdx.x % LANES * 8;
  const bool exists = token < p.tokens && column < HEAD, rotates = exists && column < ROTARY_SIZE;
  const i64 start = ((i64)token * (CHANGED + KV_HEADS) + head) * HEAD, entry = (i64)(token % p.table_rows) * ROTARY_SIZE;
  auto fetch_if = [](bool wanted, const T* from) { return fetch_eight<true>(from, 0, wanted ? 8 : 0); };
  wait_for_inputs();
  let_next_launch_start();
  const Eight own = fetch_if(exists, p.qkv + start + column);
  const Eight partners = fetch_if(rotates, p.qkv + start + partner_column(column));
  const Eight cos = fetch_if(rotates, p.cos + entry + column), sin = fetch_if(rotates, p.sin + entry + column);
  const Eight gamma = fetch_if(NORMED && exists, p.gamma + head * HEAD + column);
  const Eight partners_gamma = fetch_if(NORMED && rotates, p.gamma + head * HEAD + partner_column(column));
  const float inverse = NORMED ? inverse_deviation(own, p.epsilon) : 1;
  auto normed = [=](const Eight& x, const Eight& scale) {
    return [=](int j) { return NORMED ? value_of(x, j) * inverse * value_of(scale, j) : value_of(x, j); };
  };
  if (!exists) return;
  float plain[8];
  UNROLL for (int j = 0; j < 8; j++) plain[j] = normed(own, gamma)(j);
  *(Eight*)(p.copy + start + column) =
      rotates ? apply_rope(column, normed(own, gamma), normed(partners, partners_gamma), values_of(cos), values_of(sin))
              : packed(plain);
}
