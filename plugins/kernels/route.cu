// Chooses each token's experts, as ops/route.py defines. A warp holds a token's logits, and finds the highest that is
// left TOP_K times. Thread j keeps choice j.
#include "team.cuh"

PARAMETER(WIDTH);  // the number of experts
PARAMETER(TOP_K);
PARAMETER(SOFTMAX);  // or else a sigmoid
PARAMETER(NORMALIZED);
PARAMETER(CORRECTED);
PARAMETER(GROUPS);
PARAMETER(TOP_GROUPS);
PARAMETER(WARPS);

struct Params {
  const T* logits;
  const float* correction;
  T* shares;
  i64* ids;
  int tokens;
  float factor, epsilon, least_sum;
};

constexpr Needs NEEDS_OF_route = {32 * WARPS};
constexpr int EACH = (WIDTH + 31) / 32;
constexpr u32 SIGN = 0x80000000, TAKEN = 0, MINUS_INFINITY = 0x007fffff;  // The last two are keys.
static_assert(TOP_K <= 32 && TOP_K <= WIDTH, "each choice needs a thread and an expert");
static_assert(GROUPS <= 32 && WIDTH % GROUPS == 0, "each group needs a thread, and has as many experts as the others");

#define LANE (threadIdx.x % 32)
#define EACH_EXPERT UNROLL for (int i = 0, expert = LANE; i < EACH; i++, expert += 32)

// Keys are in the order of their numbers. Adding 0 makes the two zeros one.
DEVICE u32 key_of(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0));
  return bits & SIGN ? ~bits : bits | SIGN;
}

DEVICE float number_of(u32 key) { return __uint_as_float(key & SIGN ? key ^ SIGN : ~key); }

struct Choice {
  u32 key, expert;
};

// Returns the warp's highest key, and removes it.
DEVICE Choice take_highest(u32 (&keys)[EACH]) {
  u32 best = TAKEN, place = WIDTH - 1;
  EACH_EXPERT if (keys[i] > best) best = keys[i], place = expert;
  const u32 winner = __reduce_max_sync(~0u, best);
  place = __reduce_min_sync(~0u, best == winner ? place : WIDTH - 1);
  EACH_EXPERT if (expert == place) keys[i] = TAKEN;
  return {winner, place};
}

// Thread g finds the place of group g among the groups.
DEVICE void keep_best_groups(u32 (&keys)[EACH]) {
  constexpr int SIZE = WIDTH / GROUPS;
  u32 sums[GROUPS], own = TAKEN;
  UNROLL for (int g = 0; g < GROUPS; g++) {
    u32 members[EACH];
    EACH_EXPERT members[i] = expert / SIZE == g ? keys[i] : TAKEN;
    const float first = number_of(take_highest(members).key);
    sums[g] = key_of(first + number_of(take_highest(members).key));
    if (g == LANE) own = sums[g];
  }
  int ahead = 0;
  UNROLL for (int g = 0; g < GROUPS; g++) ahead += sums[g] > own || (sums[g] == own && g < LANE);
  const u32 kept = __ballot_sync(~0u, ahead < TOP_GROUPS);
  EACH_EXPERT if (expert < WIDTH && !(kept >> expert / SIZE & 1)) keys[i] = MINUS_INFINITY;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) route(const __grid_constant__ Params p) {
  using Warp = TeamOf<32, WARPS>;
  const i64 token = (i64)blockIdx.x * WARPS + Warp::number();
  wait_for_inputs();
  let_next_launch_start();
  if (token >= p.tokens) return;
  const T* logits = p.logits + token * WIDTH;
  u32 keys[EACH], top = TAKEN;
  float corrections[EACH];
  EACH_EXPERT {
    keys[i] = expert < WIDTH ? key_of(widen(logits[expert])) : TAKEN, top = max(top, keys[i]);
    corrections[i] = CORRECTED && expert < WIDTH ? p.correction[expert] : 0;
  }

  // A softmax's own sum cancels, unless something is added to its scores or they are the shares.
  const float highest = SOFTMAX ? number_of(__reduce_max_sync(~0u, top)) : 0;
  float all = 1;
  auto score_of = [&](float logit) { return SOFTMAX ? __expf(logit - highest) / all : 1 / (1 + __expf(-logit)); };
  if (SOFTMAX && (CORRECTED || !NORMALIZED)) {
    float own = 0;
    EACH_EXPERT if (expert < WIDTH) own += score_of(number_of(keys[i]));
    all = Warp::sum(own, nullptr);
  }
  EACH_EXPERT if (CORRECTED && expert < WIDTH) keys[i] = key_of(score_of(number_of(keys[i])) + corrections[i]);
  if (TOP_GROUPS < GROUPS) keep_best_groups(keys);

  Choice own = {};
  _Pragma("unroll 1") for (int j = 0; j < TOP_K; j++)
    if (const Choice next = take_highest(keys); j == LANE) own = next;
  const float score = LANE < TOP_K ? score_of(CORRECTED ? widen(logits[own.expert]) : number_of(own.key)) : 0;
  const float total = NORMALIZED ? fmaxf(Warp::sum(score, nullptr) + p.epsilon, p.least_sum) : 1;
  if (LANE < TOP_K)
    p.shares[token * TOP_K + LANE] = narrow(score / total * p.factor), p.ids[token * TOP_K + LANE] = own.expert;
}
