// The ring of STAGES buffers in portable.cu. Every thread copies its share of each stage with cp.async, STAGES - 1
// stages ahead of the one that is multiplied, and goes on from one tile to the next without a pause.
//
// A buffer has BM rows of tokens and then BN rows of weights, whose 16-byte units are swizzled by the row's number.
#pragma once
#include "portable_work.cuh"

PARAMETER(THREADS);
PARAMETER(WHOLE_UNITS);  // whether the rows of all four operands are multiples of 16 bytes

constexpr int WEIGHTS_AT = BM * LINE, STAGE_BYTES = WEIGHTS_AT + BN * WEIGHT_LINE;
constexpr int REACH = WEIGHT_LINE >= 128 ? 256 : 128;  // L2 then has the next stage's weights too.
static_assert(STAGES >= 2, "one buffer loads while another is read");
static_assert((THREADS & THREADS - 1) == 0 && THREADS >= LINE / 2, "a thread's rows all have the same swizzle");

struct Operand {
  const u8* start;
  int pitch, row_bytes;
};

struct Operands {
  Operand codes, levels, kept, outlier_weight;
};

// Return the channel in a row of the buffer. A product gives a thread 2 of its 8 rows, and in this order four products
// give it 8 neighbouring channels.
DEVICE constexpr int channel_in(int row) {
  return (row & ~0x1e) | (row & 6) << 2 | (row & 0x18) >> 2;
}

// A thread's copies of one operand, of which a buffer has COUNT rows of BYTES. It has one unit in every PASS rows.
template <int COUNT, int BYTES, bool ARE_WEIGHTS>
struct Copier {
  static constexpr int UNITS = BYTES / 16, PASS = THREADS / UNITS, COPIES = (COUNT + PASS - 1) / PASS;
  const u8* from = nullptr;
  int pitch = 0, rows_left = 0, size = 0;

  DEVICE static constexpr int source_row(int row) { return ARE_WEIGHTS ? channel_in(row) : row; }

  // Start at a stage, in so many rows from `first_row` on. Each stage takes the next `width` bytes of them.
  DEVICE void start(const Operand& operand, int first_row, int rows, int stage, int width) {
    const int row = source_row(threadIdx.x / UNITS), within = threadIdx.x % UNITS * 16, at = stage * width + within;
    from = operand.start + (i64)(first_row + row) * operand.pitch + at, pitch = operand.pitch;
    size = min(operand.row_bytes - at, 16), rows_left = within < width && size > 0 ? rows - row : 0;
  }

  // What lies past the last row or the last byte becomes zeros.
  DEVICE void copy(u32 buffer, int i) const {
    if (PASS * (i + 1) > COUNT && threadIdx.x / UNITS >= COUNT - PASS * i) return;
    const u32 to = buffer + swizzled<BYTES>(threadIdx.x / UNITS, threadIdx.x % UNITS) + PASS * BYTES * i;
    const u8* source = from + (u64)(u32)pitch * source_row(PASS * i);
    const bool exists = source_row(PASS * i) < rows_left;
    if (WHOLE_UNITS)
      copy_async_if<REACH>(exists, to, source);
    else
      copy_async(to, source, exists ? size : 0);
  }
};

// Stages come in runs that differ only in their addresses: the whole ones of a piece's codes, a last one that K doesn't
// fill, and the same two for its outlier columns. So a loop over a run has no branch.
struct Feed {
  const Operands& operands;
  const Product& p;
  const Plan& plan;
  u32 first_buffer;
  u32 full = first_buffer, free = first_buffer;  // the buffer that is multiplied, and the one that is requested
  Copier<BM, LINE, false> tokens;
  Copier<BN, WEIGHT_LINE, true> weights;
  int token_width = LINE;
  int stages_left = 0;                             // of the run
  int number = 0, run_end = plan.pieces[0].first;  // The run is in the piece of that number.

  // Request a stage for every buffer but one.
  DEVICE void start() {
    _Pragma("unroll 1") for (int stage = 0; stage < STAGES - 1; stage++, free += STAGE_BYTES) find_run(), request<1>(0),
        commit();
  }

  DEVICE void wait() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
  }

  // Start one of the PARTS of the next stage's copies. Spread among the products, they don't hold up their loads.
  template <int PARTS>
  DEVICE void request(int part) const {
    constexpr int ALL = decltype(tokens)::COPIES + decltype(weights)::COPIES;
    UNROLL for (int i = 0; i < ALL; i++) {
      if (i * PARTS / ALL != part) continue;
      if (i < weights.COPIES)
        weights.copy(free + WEIGHTS_AT, i);
      else
        tokens.copy(free, i - weights.COPIES);
    }
  }

  // Move on to the next stage, once this thread has read the present one and has requested all parts of another.
  DEVICE void advance() {
    commit();
    free = full, full = full == first_buffer + (STAGES - 1) * STAGE_BYTES ? first_buffer : full + STAGE_BYTES;
    wait();
  }

  DEVICE void commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
    tokens.from += IN_REGISTERS ? token_width : LINE, weights.from += WEIGHT_LINE, stages_left--;
  }

  // Go on to the next run if this one has ended. After the last piece comes an endless one with no rows to copy.
  DEVICE void find_run() {
    if (stages_left) return;
    if (run_end == plan.pieces[number].end) run_end = plan.pieces[++number].first;
    const Piece piece = plan.pieces[number];
    const bool of_codes = run_end < code_stages(p);
    const Operand& stored = of_codes ? operands.levels : operands.outlier_weight;
    const int first = of_codes ? run_end : run_end - code_stages(p);
    stages_left = piece.exists() ? clamp((u32)stored.row_bytes / WEIGHT_LINE - first, 1, piece.end - run_end) : 1 << 30;
    run_end += stages_left, token_width = of_codes ? LINE : WEIGHT_LINE;
    tokens.start(of_codes ? operands.codes : operands.kept, piece.top, piece.exists() ? p.m - piece.top : 0, first, token_width);
    weights.start(stored, piece.base + piece.left, piece.exists() ? p.n - piece.left : 0, first, WEIGHT_LINE);
  }
};
