// One step of generating, in one launch: each sequence's one new token gets its norms and RoPE, joins the
// cache, and attends to it.
//
// A cluster has one KV head of one sequence, and the heads that share it are the rows of its tile. Each warp of the
// cluster streams a run of the keys through BUFFERS of its own, BN keys and then their values, so no warp waits for
// another. The warps' results are joined in their block, and the blocks' in the cluster's shared memory.
// Where that would leave SMs idle, a long cache is split into parts for several clusters, and the last joins them all.
//
// The new key and value go into the buffer of the warp that has their row, and from there to the cache. In a cache that
// slides and is full, every row goes back one place earlier. A warp's first row then lands on another warp's last,
// and so waits until the end. That of a part is handed to the last one, which knows when all have read theirs.
//
// With `settled`, the launch before writes nothing of this one's but qkv, so the buffers fill while it still runs.
#include "attention_warp.cuh"
#include "copy_engine.cuh"
#include "new_tokens.cuh"

PARAMETER(WARPS);
PARAMETER(BUFFERS);
PARAMETER(CLUSTERS);    // whether the GPU has them. Without, each block stands for a cluster.
PARAMETER(RESIDENT);    // the blocks on an SM
PARAMETER(LEAST_PART);  // the fewest keys that are worth a cluster of their own

struct Params {
  Problem problem;
  NewTokens tokens;
  struct Part* parts;  // [tiles][problem.splits]
  int settled;
};

typedef TileOf<GROUP> Tile;
typedef JoinedOf<4> Joined;

constexpr int THREADS = 32 * WARPS, LARGEST_CLUSTER = 8;
constexpr int QUERY_PITCH = ROW_BYTES + 16, PITCH = KEY_BYTES + 16;  // The padding keeps 8 rows in different banks.
constexpr int UNITS = KEY_BYTES / 16, QUADS = GROUP * HEAD / 4;

// Four columns of a row, on their way to the block that joins them.
struct Letter {
  float4 sum, peak_and_total;

  DEVICE static Letter of(const Joined& joined) {
    return {{joined.sum[0], joined.sum[1], joined.sum[2], joined.sum[3]}, {joined.peak, joined.total}};
  }
  DEVICE void add_to(Joined& joined) const {
    joined.add(peak_and_total.x, peak_and_total.y, {sum.x, sum.y, sum.z, sum.w});
  }
};

// What a cluster leaves in global memory for another.
struct Part {
  Letter letters[QUADS];
  u64 signals[LARGEST_CLUSTER];
#if SLIDES
  uint4 first_rows[2][UNITS];  // of its keys and its values
#endif
};

struct Memory {
  alignas(16) u64 has_mail;  // a barrier
  alignas(16) u8 queries[GROUP][QUERY_PITCH];
  alignas(16) u8 newest[2][PITCH];  // the new key and value
  Letter inbox[QUADS + LARGEST_CLUSTER];
  union alignas(16) {
    u8 buffers[BUFFERS][BN * PITCH];
    float results[GROUP][WIDTH + 4];  // a row's sums, and then its peak and its total
  } of_warp[WARPS];
};

constexpr Needs NEEDS_OF_step = {THREADS, sizeof(Memory), ANY_CLUSTER};
static_assert(LEAST_PART >= BN, "every part has keys");
static_assert(BM == 16 && GROUP <= BM && 8 * LANES >= WIDTH, "a warp's tile has every head of a group, and whole rows");

// One warp's run of the keys.
struct Stream {
  const Problem& p;
  const Tile& tile;
  const Span& span;
  Memory& memory;
  int first, end;  // in keys, and multiples of BN
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  bool slides = SLIDES && span.count && span.held == p.cache.rows;
  uint4 first_rows[2];

  DEVICE u8* buffer(int turn) const { return memory.of_warp[warp].buffers[(u32)turn % BUFFERS]; }

  DEVICE CachedRows rows(bool of_values, int key, int up_to) const {
    return p.cache.rows_of(of_values, tile.sequence, tile.kv_head(), key, up_to);
  }

  // Each block of keys takes two turns: first its keys, then its values.
  DEVICE void request(int turn) const {
    const int first_key = first + turn / 2 * BN;
    UNROLL for (int row = 0; row < BN && first_key < end; row += 16) {
      const u32 to = shared_address(buffer(turn) + row * PITCH);
      rows(turn % 2, first_key + row, span.held).request<UNITS>([=](int r, int unit) { return to + r * PITCH + 16 * unit; });
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  DEVICE void store_row(bool of_values, int key, const uint4& unit) const {
    const CachedRows to = rows(of_values, key, key + 1);
    if (to.count && 16 * lane < CACHE_ROW) ((uint4*)to.start)[lane] = unit;
  }

  // Waits for a turn's buffer, adds the new row if it belongs there, and writes to the cache what has changed.
  DEVICE u32 receive(int turn, int first_key, bool of_values) {
    u8* start = buffer(turn);
    asm volatile("cp.async.wait_group %0;" ::"n"(BUFFERS - 1) : "memory");
    __syncwarp();
    if (const u32 row = span.held - first_key; span.count && row < BN) {
      if (lane < UNITS) {
        const uint4 unit = ((const uint4*)memory.newest[of_values])[lane];
        ((uint4*)(start + row * PITCH))[lane] = unit;
        if (!slides) store_row(of_values, span.held, unit);
      }
      __syncwarp();
    }
    if (slides && first_key == first && lane < UNITS) first_rows[of_values] = ((const uint4*)start)[lane];
    UNROLL for (int row = 0; slides && row < BN; row += 16) {
      const int key = first_key + row;
      rows(of_values, key - 1, span.held).for_each_unit<UNITS>([&](int, int r, int unit, u8* to, bool exists) {
        if (exists && key + r > first) *(uint4*)to = *(const uint4*)(start + (row + r) * PITCH + 16 * unit);
      });
    }
    return shared_address(start);
  }

  DEVICE void attend(SoftmaxOf<true>& softmax, Outputs& outputs) {
    QueryCodes unused;
    _Pragma("unroll 1") for (int key = first, turn = 0; key < end; key += BN, turn += 2) {
      Scores scores = {};
      score<PITCH>(scores, unused, [&](int row) { return shared_address(memory.queries[row % GROUP]); }, receive(turn, key, false));
      __syncwarp();
      request(turn + BUFFERS);
      softmax.expect(key), softmax.weigh(scores, key);
      if (GROUP <= 8) {  // The compiler can then drop the work for the lower rows.
        softmax.correction[1] = 1;
        UNROLL for (int i = 2; i < BN / 2; i += 4) scores[i] = scores[i + 1] = 0;
      }
      if (turn) softmax.rescale(outputs);
      sum_values<PITCH>(outputs, scores, receive(turn + 1, key, true));
      __syncwarp();
      request(turn + 1 + BUFFERS);
    }
  }

  DEVICE void leave_results(const SoftmaxOf<true>& softmax, Outputs& outputs) const {
    pair_columns(outputs);
    UNROLL for (int h = 0; 8 * h < GROUP; h++) {
      const float total = softmax.row_total(h);
      if (lane / 4 + 8 * h >= GROUP) continue;
      float* row = memory.of_warp[warp].results[lane / 4 + 8 * h];
      UNROLL for (int j = 0; j < WIDTH; j += 8)
        *(uint2*)(row + column_of_pair<INT8_CACHE>(j)) = {outputs[j / 2 + 2 * h], outputs[j / 2 + 2 * h + 1]};
      if (lane % 4 == 0) *(float2*)(row + WIDTH) = {softmax.peak[h], total};
    }
  }

#if SLIDES
  DEVICE void hand_over_first_row(Part& to) const {
    UNROLL for (int i = 0; i < 2; i++)
      if (slides && first < end && lane < UNITS) to.first_rows[i][lane] = first_rows[i];
  }

  // Call these once the row before has been read.
  DEVICE void move_first_row() const {
    UNROLL for (int i = 0; i < 2; i++)
      if (slides && 0 < first && first < end) store_row(i, first - 1, first_rows[i]);
  }

  DEVICE void move_first_row_of(const Part& part, int key) const {
    UNROLL for (int i = 0; i < 2; i++)
      if (slides && lane < UNITS) store_row(i, key - 1, part.first_rows[i][lane]);
  }
#endif
};

// The heads of a cluster are its key, its value and then its queries. A block's threads take some of them in each round.
DEVICE HeadPart part_in_round(const Params& params, Span span, int kv_head, int round) {
  const int number = (round * THREADS + threadIdx.x) / LANES;
  if (number >= GROUP + 2) span.count = 0;
  const int head = number < 2 ? HEADS + number * KV_HEADS + kv_head : kv_head * GROUP + (number - 2) % GROUP;
  return HeadPart(params.tokens, params.problem.cache, span, 0, head);
}

DEVICE void hold(const HeadPart& part, int round, Memory& memory) {
  const int number = (round * THREADS + threadIdx.x) / LANES;
  const Eight result = part.transformed();
  if (number < GROUP + 2 && part.column < WIDTH) part.store(result, number < 2 ? memory.newest[number] : memory.queries[number - 2]);
}

// Each block of the cluster joins a share of the tile's quads, for which it gets a letter from every block.
struct Mail {
  Memory& memory;
  int size = CLUSTERS ? cluster_size() : 1, rank = blockIdx.x % size;
  int share = ceil_div(QUADS, size), own = clamp(QUADS - rank * share, 0, share);
  u32 inverse_share = (1 << 24) / share + 1;  // It spares a division after the wait.
  u32 barrier = shared_address(&memory.has_mail);

  // No block is sent anything before it is ready.
  DEVICE void open() const {
    if (!CLUSTERS || size == 1) return;
    if (threadIdx.x == 0) barrier_init(barrier, 1), barrier_expect(barrier, size * own * sizeof(Letter)), publish_barriers();
    __syncwarp();
    cluster_meet();
  }

  DEVICE void send() const {
    for (u32 quad = threadIdx.x; quad < QUADS; quad += THREADS) {
      Joined joined;
      UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const float* row = memory.of_warp[warp].results[quad / (HEAD / 4)];
        const float4 sum = ((const float4*)row)[quad % (HEAD / 4)];
        joined.add(row[WIDTH], row[WIDTH + 1], {sum.x, sum.y, sum.z, sum.w});
      }
      const Letter letter = Letter::of(joined);
      const int to = (u64)quad * inverse_share >> 24;
      Letter& slot = memory.inbox[(rank - to) * share + (int)quad];
      if (!CLUSTERS || size == 1) slot = letter;
      else send_to(shared_address(&slot.sum), to, letter.sum, barrier), send_to(shared_address(&slot.peak_and_total), to, letter.peak_and_total, barrier);
    }
  }

  // This cluster has the part `part` of `count`, in `parts`. Without a cluster, a thread reads the letters that it wrote.
  DEVICE void store_results(T* y, const float* scales, Part* parts, int part, int count) const {
    const bool is_last = part == count - 1;
    if (is_last && part) {
      if (threadIdx.x < part) take_signal(parts[threadIdx.x].signals + rank);
      __syncwarp();
      __syncthreads();
    }
    for (u32 i = threadIdx.x, quad = rank * share + i; i < own; i += THREADS, quad += THREADS) {
      const float4 scale = INT8_CACHE ? ((const float4*)scales)[quad % (HEAD / 4)] : float4{1, 1, 1, 1};
      if (size > 1) barrier_wait(barrier, 0);
      Joined joined;
      _Pragma("unroll 4") for (int from = 0; from < size; from++) memory.inbox[from * share + i].add_to(joined);
      if (!is_last) {
        parts[part].letters[quad] = Letter::of(joined);
        continue;
      }
      _Pragma("unroll 4") for (int from = 0; from < part; from++) parts[from].letters[quad].add_to(joined);
      const float inverse = inverse_or_zero(joined.total), *sum = joined.sum;
      ((uint2*)y)[quad] = {pack(sum[0] * inverse * scale.x, sum[1] * inverse * scale.y),
                           pack(sum[2] * inverse * scale.z, sum[3] * inverse * scale.w)};
    }
    if (is_last) return;
    __syncthreads();
    if (threadIdx.x == 0) give_signal(parts[part].signals + rank);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) step(const __grid_constant__ Params params) {
  extern __shared__ Memory memory[];
  const Problem& p = params.problem;
  const Mail mail = {*memory};
  const int size = mail.size, number = blockIdx.x / size / p.splits, part = blockIdx.x / size % p.splits;
  if (!params.settled) wait_for_inputs();
  const Span span = params.tokens.span_of(number / KV_HEADS);
  if (span.queries != 1) return wait_for_inputs();

  const int own_stream = (part * size + mail.rank) * WARPS + threadIdx.x / 32;
  const Tile tile(number / KV_HEADS, number % KV_HEADS, span.first_token, span.held, max(span.held + span.count, 1), !own_stream);
  const u32 blocks = tile.blocks() - tile.first_block(), parts = clamp(blocks * BN / LEAST_PART, 1, p.splits);
  if (part >= parts) return;
  auto first_key = [&](u32 stream) { return (tile.first_block() + blocks * stream / (parts * size * WARPS)) * BN; };
  Stream stream = {p, tile, span, *memory, (int)first_key(own_stream), (int)first_key(own_stream + 1)};
  const HeadPart first_part = part_in_round(params, span, tile.kv_head(), 0);
  SoftmaxOf<true> softmax(p, tile, 0);
  _Pragma("unroll 1") for (int turn = 0; turn < BUFFERS; turn++) stream.request(turn);
  mail.open();
  wait_for_inputs();
  let_next_launch_start();

  hold(first_part, 0, *memory);
  _Pragma("unroll 1") for (int round = 1; round * THREADS < (GROUP + 2) * LANES; round++)
    hold(part_in_round(params, span, tile.kv_head(), round), round, *memory);
  __syncthreads();
  Outputs outputs = {};
  stream.attend(softmax, outputs);
  stream.leave_results(softmax, outputs);
  __syncthreads();
  Part* own_parts = params.parts + number * p.splits;
#if SLIDES
  const bool is_last = part == parts - 1, hands_over = !is_last && stream.first == first_key(part * WARPS);
  if (hands_over) stream.hand_over_first_row(own_parts[part]);
#endif
  mail.send();
  mail.store_results(p.y + tile.place(p, 0) * HEAD, p.cache.value_scale + tile.kv_head() * HEAD, own_parts, part, parts);
#if SLIDES  // With clusters, such a cache is one part.
  __syncwarp();
  if (CLUSTERS && stream.slides && size > 1) cluster_meet();
  if (!hands_over) stream.move_first_row();
  for (int other = 1 + stream.warp; !CLUSTERS && is_last && other < part; other += WARPS)
    stream.move_first_row_of(own_parts[other], first_key(other * WARPS));
#endif
}
