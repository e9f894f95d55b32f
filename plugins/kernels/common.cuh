// Types, loads and launch ordering for every kernel. NVRTC has no headers, so 16-bit floats are handled as bits.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define FLOAT16 1
#define BFLOAT16 2
#define FLOAT32 3
#define UNROUNDED 4
#define INT8 5
#define E4M3 6

// A kernel is compiled for one set of parameters, which are macros. Each file declares those that it takes, at its top.
// One that isn't set fails here, and launch/source.py refuses to set one that isn't declared.
__device__ constexpr bool same_text(const char* a, const char* b) {
  return *a == *b && (!*a || same_text(a + 1, b + 1));
}
#define TEXT_OF(...) #__VA_ARGS__
#define PARAMETER(name) static_assert(!same_text(#name, TEXT_OF(name)), "the parameter " #name " is not set")

PARAMETER(DTYPE);  // the node's float type: FLOAT16, BFLOAT16 or FLOAT32

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// What a kernel relies on in its launch. Each has one of these, named NEEDS_OF_ and its name, which layout.cuh checks.
struct Needs {
  int threads, shared_bytes = 0, cluster = 1;
};

constexpr int ANY_CLUSTER = 0;  // Each call chooses its size.

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }
DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
DEVICE uint4& unit_at(u32 shared) { return *(uint4*)__cvta_shared_to_generic(shared); }
DEVICE u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Return the thread's warp, in a way that shows the assembler that all its threads agree.
DEVICE int uniform_warp() {
  return __shfl_sync(~0u, threadIdx.x / 32, 0);
}

// Unlike __byte_perm, a selector of 8 or more gives that byte's sign, repeated.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
  u32 r;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(low), "r"(high), "r"(selectors));
  return r;
}

// The low or the high 16 bits, twice.
template <int HALF>
DEVICE u32 both(u32 pair) {
  u32 r;
  if (HALF)
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(r) : "r"(pair));
  else
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(r) : "r"(pair));
  return r;
}

// A warp holds 8 x 8 values of 16 bits, two neighbours of row lane / 4 in each thread.
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

DEVICE float2 unpack_half(u32 pair) {
  float2 r;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(r.x), "=f"(r.y) : "r"(pair));
  return r;
}

DEVICE u32 fma_half(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE u32 fma_bfloat(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// TensorRT's builder may run a layer on made-up data, so a column's number that is read from a tensor can be anything.
DEVICE int safe_column(int column, int columns) {
  return min((u32)column, (u32)columns - 1);
}

// The last of `count` numbers whose `start` is at most `value`, or 0. The starts ascend.
template <typename Start>
DEVICE int last_up_to(int value, int count, Start start) {
  int found = 0;
  for (int step = 1 << 31 - __clz(count); step; step /= 2)
    if (found + step < count && start(found + step) <= value) found += step;
  return found;
}

// How many of a layer's rows are tokens. A COUNTED layer reads that from a tensor, which may hold anything too.
#define TOKEN_COUNT(p) (COUNTED ? (int)min((u32) * (p).count, (u32)(p).m) : (p).m)

// T is one value of the layer's type, and Pair two neighbours.
#if DTYPE == FLOAT32
typedef float T;
typedef float2 Pair;
#define OPERAND "tf32"
DEVICE float2 unpack(Pair pair) { return pair; }
DEVICE Pair pack(float a, float b) { return make_float2(a, b); }
DEVICE float widen(T value) { return value; }
DEVICE T narrow(float value) { return value; }
DEVICE Pair pair_of(T a, T b) { return make_float2(a, b); }
DEVICE Pair multiply_add(Pair a, Pair b, Pair c) { return make_float2(fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)); }
// The tensor cores would cut the low bits off instead of rounding.
DEVICE float for_tensor_cores(float value) {
  u32 r;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(value));
  return __uint_as_float(r);
}
#else
typedef u16 T;
typedef u32 Pair;
#if DTYPE == FLOAT16
#define OPERAND "f16"
DEVICE float2 unpack(Pair pair) { return unpack_half(pair); }
#else
#define OPERAND "bf16"
DEVICE float2 unpack(Pair pair) { return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & ~0xffffu)); }
#endif
DEVICE Pair pack(float a, float b) {
  Pair r;
  asm("cvt.rn." OPERAND "x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b));
  return r;
}
DEVICE float widen(T value) { return unpack(value).x; }
DEVICE T narrow(float value) { return (T)pack(value, 0); }
DEVICE Pair pair_of(T a, T b) { return a | (u32)b << 16; }
DEVICE Pair multiply_add(Pair a, Pair b, Pair c) { return DTYPE == FLOAT16 ? fma_half(a, b, c) : fma_bfloat(a, b, c); }
DEVICE float for_tensor_cores(float value) { return value; }
#endif

#if DTYPE == FLOAT32
constexpr Pair ONE = {1, 1}, MINUS_ONE = {-1, -1}, MINUS_ZERO = {-0.0f, -0.0f};
#else
constexpr Pair ONE = DTYPE == FLOAT16 ? 0x3c003c00 : 0x3f803f80, MINUS_ZERO = 0x80008000, MINUS_ONE = ONE | MINUS_ZERO;
#endif
DEVICE Pair times(Pair a, Pair b) { return multiply_add(a, b, MINUS_ZERO); }
DEVICE Pair plus(Pair a, Pair b) { return multiply_add(a, ONE, b); }
DEVICE Pair minus(Pair a, Pair b) { return multiply_add(b, MINUS_ONE, a); }
DEVICE float plus(float a, float b) { return a + b; }
DEVICE float minus(float a, float b) { return a - b; }

// 16 bytes from `at` in a row of `size` bytes, with zeros past its end. WHOLE rows start and end at multiples of 16.
// No load uses the read-only path, since the compiler may move such a load above wait_for_inputs().
template <bool WHOLE, bool READ_ONCE = false>
DEVICE uint4 fetch(const void* row, int at, int size) {
  const u8* from = (const u8*)row + at;
  u32 v[4] = {};
  if (WHOLE && READ_ONCE) {
    if (at < size)
      asm volatile("ld.global.cs.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                   : "l"(from));
  } else if (WHOLE) {
    if (at < size)
      asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                   : "l"(from));
  } else {
  UNROLL for (int i = 0; i < 16; i++) if (at + i < size) v[i / 4] |= (u32)from[i] << i % 4 * 8;
  }
  return make_uint4(v[0], v[1], v[2], v[3]);
}

// `size` bytes into 16 of shared memory, and zeros after them.
DEVICE void copy_async(u32 to, const void* from, int size) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
}

// 16 bytes, or else zeros, in one instruction. Where L2 misses them it fetches the FETCHED bytes around them.
template <int FETCHED = 128>
DEVICE void copy_async_if(bool exists, u32 to, const void* from) {
#define COPY_IF(reach)                                                                                              \
  asm volatile("{.reg .pred none; setp.eq.u32 none, %2, 0; cp.async.cg.shared.global.L2::" reach " [%0], [%1], 16, none;}" \
               ::"r"(to), "l"(from), "r"((u32)exists) : "memory")
  if (FETCHED == 256)
    COPY_IF("256B");
  else
    COPY_IF("128B");
}

// Load 16 bytes that are read only once, or else leave `to` as it is.
DEVICE void load_once_if(bool exists, uint4& to, const void* from) {
  asm volatile("{.reg .pred some; setp.ne.u32 some, %5, 0;"
               "@some ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w) : "l"(from), "r"((u32)exists));
}

// Into L2, the 128 bytes around an address.
DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// 4, 8 or 16 bytes of shared memory, in the first words.
template <int BYTES>
DEVICE uint4 load_shared(u32 address) {
  if (BYTES == 16) return unit_at(address);
  const void* from = __cvta_shared_to_generic(address);
  const uint2 two = BYTES == 8 ? *(const uint2*)from : uint2{*(const u32*)from, 0};
  return {two.x, two.y, 0, 0};
}

DEVICE void copy_word_async(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

struct alignas(16) Eight {
  Pair pair[4];
};

DEVICE Eight packed(const float (&v)[8]) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

// `value(j)` gives each of the eight.
template <typename Value>
DEVICE auto packed(Value value) -> decltype(value(0), Eight{}) {
  return {pack(value(0), value(1)), pack(value(2), value(3)), pack(value(4), value(5)), pack(value(6), value(7))};
}

DEVICE float value_of(const Eight& eight, int j) {
  float2 pair = unpack(eight.pair[j / 2]);
  return j % 2 ? pair.y : pair.x;
}

template <bool WHOLE, bool READ_ONCE = false>
DEVICE Eight fetch_eight(const T* row, int column, int columns) {
  union { Eight values; uint4 bits[sizeof(Eight) / 16]; } r;
  UNROLL for (int i = 0; i < sizeof(Eight) / 16; i++)
    r.bits[i] = fetch<WHOLE, READ_ONCE>(row, column * sizeof(T) + 16 * i, columns * sizeof(T));
  return r.values;
}

// On Hopper a launch starts while the one before it is finishing. Until it has waited it may only prefetch, and read
// stored tensors that are `settled`, which means that no launch still running can be writing them.
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_launch_start() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Into L2, the whole 16-byte units of a range.
DEVICE void prefetch(const void* start, int size) {
#if __CUDA_ARCH__ == 900
  u64 first = ((u64)start + 15) & ~15ull, end = ((u64)start + size) & ~15ull;
  if (first < end) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"((u32)(end - first)));
#endif
}
