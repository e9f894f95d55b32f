// Where the keys and values of earlier tokens lie: [batch][KV_HEADS][rows][HEAD], or with PAGED in a pool of pages,
// [pages][rows][KV_HEADS][HEAD], of which a table gives each sequence some. A page's rows are a multiple of 16.
//
// With INT8_CACHE a value is its code times the scale of its column. The queries take over the keys' scales, and the
// results get the values' scales, so the products see only codes.
#pragma once
#include "integers.cuh"

PARAMETER(KV_HEADS);
PARAMETER(HEAD);
PARAMETER(PAGED);
PARAMETER(INT8_CACHE);

constexpr int CACHED_BYTES = INT8_CACHE ? 1 : sizeof(T), CACHE_ROW = HEAD * CACHED_BYTES;
constexpr int CACHE_PITCH = (PAGED ? KV_HEADS : 1) * CACHE_ROW;  // the bytes from a key to the next

// Up to 16 neighbouring rows of one head.
struct CachedRows {
  u8* start;
  int count;

  // A warp goes through UNITS of 16 bytes in each of the 16 rows, and calls `visit(number, row, unit, from, exists)`.
  // `number` counts the thread's calls.
  template <int UNITS, typename Visit>
  DEVICE void for_each_unit(Visit visit) const {
    UNROLL for (int number = 0; number < UNITS / 2; number++) {
      const u32 lane = threadIdx.x % 32, i = 32 * number + lane;
      const int row = 32 % UNITS ? i / UNITS : 32 / UNITS * number + lane / UNITS, unit = (32 % UNITS ? i : lane) % UNITS;
      visit(number, row, unit, start + (row * CACHE_PITCH + 16 * unit), row < count && 16 * unit < CACHE_ROW);
    }
  }

  // Starts copying them to shared memory, with zeros for what doesn't exist. `place(row, unit)` is where.
  template <int UNITS, typename Place>
  DEVICE void request(Place place) const {
    for_each_unit<UNITS>([&](int, int row, int unit, const u8* from, bool exists) {
      copy_async_if(exists, place(row, unit), from);
    });
  }
};

struct Cache {
  u8 *keys, *values;
  const int* table;                      // [batch][columns]
  const float *key_scale, *value_scale;  // [KV_HEADS][HEAD]
  int rows, pages, columns;

  // The rows from `first` up to `end`, or none if the table has no page for them. They must not cross a multiple of 16.
  DEVICE CachedRows rows_of(bool of_values, int sequence, int kv_head, int first, int end) const {
    u8* all = of_values ? values : keys;
    if (first >= end) return {all, 0};
    if (!PAGED) return {all + (((i64)sequence * KV_HEADS + kv_head) * rows + first) * CACHE_ROW, end - first};
    const u32 page = table[(i64)sequence * columns + (u32)first / rows];
    if (page >= pages) return {all, 0};
    return {all + ((i64)page * rows + (u32)first % rows) * CACHE_PITCH + kv_head * CACHE_ROW, end - first};
  }
};
