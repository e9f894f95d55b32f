// Chooses each token's experts, as ops/route.py defines. A warp holds a token's logits, and finds the highest that is
// left TOP_K times. Thread j keeps choice j.
#include "team.cuh"

PARAMETER(WIDTH);  // the number of experts
PARAMETER(TOP_K);
PARAMETER(SOFTMAX);  // or else a sigmoid
PARAMETER(NORMALIZED);
PARAMETER(WARPS);

struct Params {
  const T* logits;
  T* shares;
  i64* ids;
  int tokens;
};

constexpr Needs NEEDS_OF_route = {32 * WARPS};
constexpr int EACH = (WIDTH + 31) / 32;
constexpr u32 SIGN = 0x80000000, TAKEN = 0;
static_assert(TOP_K <= 32 && TOP_K <= WIDTH, "each choice needs a thread and an expert");

// Keys are in the order of their numbers. Adding 0 makes the two zeros one.
DEVICE u32 key_of(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0));
  return bits & SIGN ? ~bits : bits | SIGN;
}

DEVICE float number_of(u32 key) { return __uint_as_float(key & SIGN ? key ^ SIGN : ~key); }

extern "C" __global__ void __launch_bounds__(32 * WARPS) route(const __grid_constant__ Params p) {
  using Warp = TeamOf<32, WARPS>;
  const i64 token = (i64)blockIdx.x * WARPS + Warp::number();
  const int lane = threadIdx.x % 32;
  wait_for_inputs();
  let_next_launch_start();
  if (token >= p.tokens) return;
  u32 keys[EACH];
  UNROLL for (int i = 0; i < EACH; i++)
    keys[i] = 32 * i + lane < WIDTH ? key_of(widen(p.logits[token * WIDTH + 32 * i + lane])) : TAKEN;

  float highest = 0, logit = 0;
  int expert = 0;
  _Pragma("unroll 1") for (int j = 0; j < TOP_K; j++) {
    u32 best = TAKEN, place = WIDTH - 1;
    UNROLL for (int i = 0; i < EACH; i++) if (keys[i] > best) best = keys[i], place = 32 * i + lane;
    const u32 winner = __reduce_max_sync(~0u, best);
    place = __reduce_min_sync(~0u, best == winner ? place : WIDTH - 1);
    UNROLL for (int i = 0; i < EACH; i++) if (32 * i + lane == place) keys[i] = TAKEN;
    if (j == 0) highest = number_of(winner);
    if (j == lane) logit = number_of(winner), expert = place;
  }

  const float score = lane >= TOP_K ? 0 : SOFTMAX ? __expf(logit - highest) : 1 / (1 + __expf(-logit));
  float others = 0;
  UNROLL for (int i = 0; i < EACH; i++)
    if (SOFTMAX && !NORMALIZED && keys[i] != TAKEN) others += __expf(number_of(keys[i]) - highest);
  const float total = SOFTMAX || NORMALIZED ? Warp::sum(score + others, nullptr) : 1;
  if (lane < TOP_K) p.shares[token * TOP_K + lane] = narrow(score / total), p.ids[token * TOP_K + lane] = expert;
}
