// The launch that joins the parts of attention_parts.cuh.
#include "attention_parts.cuh"

PARAMETER(TEAMS);  // the threads for each column

constexpr Needs NEEDS_OF_combine = {HEAD * TEAMS};

// A block for each row. It has TEAMS threads for each column, which share out the parts.
extern "C" __global__ void __launch_bounds__(HEAD* TEAMS) combine(const __grid_constant__ Problem p) {
  __shared__ float3 by_team[TEAMS][HEAD];
  const int team = threadIdx.x / HEAD, column = threadIdx.x % HEAD;
  wait_for_inputs();
  let_next_launch_start();
  const float* parts = p.partial + (i64)blockIdx.x * p.splits * PART;
  JoinedOf<1> row;
  for (int first = team; first < p.splits; first += 8 * TEAMS) {
    float3 loaded[8];
  UNROLL for (int i = 0; i < 8; i++) {
      const float* part = parts + min(first + i * TEAMS, p.splits - 1) * PART;
      loaded[i] = {part[PEAK_AT], part[PEAK_AT + 1], part[column]};
    }
    UNROLL for (int i = 0; i < 8; i++) if (first + i * TEAMS < p.splits) row.add(loaded[i].x, loaded[i].y, {loaded[i].z});
  }
  by_team[team][column] = {row.peak, row.total, row.sum[0]};
  __syncthreads();
  if (team) return;
  UNROLL for (int t = 1; t < TEAMS; t++) row.add(by_team[t][column].x, by_team[t][column].y, {by_team[t][column].z});
  p.y[(i64)blockIdx.x * HEAD + column] = narrow(row.sum[0] * inverse_or_zero(row.total));
}
