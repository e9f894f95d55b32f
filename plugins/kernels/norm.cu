// A norm over each row, as ops/norm.py defines. A team of TEAM threads holds a row in its registers, eight neighbours
// to a thread, and a block has TEAMS of them.
#include "rows.cuh"
#include "team.cuh"

PARAMETER(KIND);
PARAMETER(TEAM);
PARAMETER(TEAMS);

enum { LAYER, RMS, UNIT };

struct Params {
  const T* x;
  const float *gamma, *beta;
  T* y;
  float* wide;
  i64 rows;
  float epsilon;
};

constexpr Needs NEEDS_OF_normalize = {TEAM * TEAMS};
constexpr int STEP = 8 * TEAM, STEPS = (WIDTH + STEP - 1) / STEP;

extern "C" __global__ void __launch_bounds__(TEAM* TEAMS) normalize(const __grid_constant__ Params p) {
  using Team = TeamOf<TEAM, TEAMS>;
  __shared__ float by_warp[TEAMS][2][TEAM / 32];
  wait_for_inputs();
  let_next_launch_start();
  const i64 row = (i64)blockIdx.x * TEAMS + Team::number();
  const int first = threadIdx.x % TEAM * 8;
  if (row >= p.rows) return;
  Floats x[STEPS] = {};
  float sum = 0, squares = 0;
  UNROLL for (int i = 0; i < STEPS; i++) {
    if (first + i * STEP < WIDTH) x[i] = read_widened(p.x + row * WIDTH + first + i * STEP);
    UNROLL for (int j = 0; j < 8; j++) sum += x[i].v[j];
  }
  const float mean = KIND == LAYER ? Team::sum(sum, by_warp[Team::number()][0]) / WIDTH : 0;
  UNROLL for (int i = 0; i < STEPS; i++) {
    if (first + i * STEP >= WIDTH) break;
    UNROLL for (int j = 0; j < 8; j++) x[i].v[j] -= mean, squares += x[i].v[j] * x[i].v[j];
  }
  squares = Team::sum(squares, by_warp[Team::number()][1]);
  const float factor = 1 / (KIND == UNIT ? fmaxf(sqrtf(squares), p.epsilon) : sqrtf(squares / WIDTH + p.epsilon));
  UNROLL for (int i = 0; i < STEPS; i++) {
    const int column = first + i * STEP;
    if (column >= WIDTH) break;
    const Floats gamma = read_floats(p.gamma + column), beta = read_floats(p.beta + column);
    UNROLL for (int j = 0; j < 8; j++) x[i].v[j] = x[i].v[j] * factor * gamma.v[j] + beta.v[j];
    write_results(p.y, p.wide, row * WIDTH + column, x[i]);
  }
}
