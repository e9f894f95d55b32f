// The few calls of the CUDA driver that the core makes. The driver is opened at run time, so no toolkit is needed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mixq::cuda {

using Result = int;
using Handle = void*;  // a context, a module, a function, a stream, a graph or a graph's node

enum DeviceAttribute { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kMostSharedBytes = 97 };
enum FunctionAttribute { kMostDynamicSharedBytes = 8 };
enum LaunchAttributeId { kClusterDimension = 4, kOverlap = 6 };
enum MapOption { kBytes = 0, kNoInterleave = 0, kPromote256Bytes = 3, kFillWithZeros = 0 };
enum Swizzle { kSwizzle32Bytes = 1, kSwizzle64Bytes = 2, kSwizzle128Bytes = 3 };

struct LaunchAttribute {
  LaunchAttributeId id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  Handle function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
  Handle kernel, context;
};

struct Edge {
  uint8_t from_port, to_port, type, reserved[5];
};

constexpr Edge kWaitingEdge{}, kOverlappingEdge{1, 0, 1, {}};  // The latter is a programmatic dependency.

static_assert(sizeof(LaunchAttribute) == 72 && sizeof(LaunchConfig) == 56, "these are the sizes in cuda.h");
static_assert(sizeof(KernelNode) == 72 && sizeof(Edge) == 8, "and so are these");

#define MIXQ_DRIVER_CALLS(CALL)                                                                        \
  CALL(cuInit, unsigned)                                                                               \
  CALL(cuGetErrorName, Result, const char**)                                                           \
  CALL(cuDeviceGet, int*, int)                                                                         \
  CALL(cuDeviceGetAttribute, int*, DeviceAttribute, int)                                               \
  CALL(cuDevicePrimaryCtxRetain, Handle*, int)                                                         \
  CALL(cuDevicePrimaryCtxRelease_v2, int)                                                              \
  CALL(cuCtxGetCurrent, Handle*)                                                                       \
  CALL(cuCtxGetDevice, int*)                                                                           \
  CALL(cuCtxPushCurrent_v2, Handle)                                                                    \
  CALL(cuCtxPopCurrent_v2, Handle*)                                                                    \
  CALL(cuModuleLoadData, Handle*, const void*)                                                         \
  CALL(cuModuleUnload, Handle)                                                                         \
  CALL(cuModuleGetFunction, Handle*, Handle, const char*)                                              \
  CALL(cuFuncSetAttribute, Handle, FunctionAttribute, int)                                             \
  CALL(cuMemAllocAsync, void**, size_t, Handle)                                                        \
  CALL(cuMemFreeAsync, void*, Handle)                                                                  \
  CALL(cuMemcpyDtoHAsync_v2, void*, uint64_t, size_t, Handle)                                          \
  CALL(cuStreamIsCapturing, Handle, int*)                                                              \
  CALL(cuStreamSynchronize, Handle)                                                                    \
  CALL(cuMemsetD32Async, uint64_t, unsigned, size_t, Handle)                                           \
  CALL(cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                                  \
  CALL(cuGraphCreate, Handle*, unsigned)                                                               \
  CALL(cuGraphDestroy, Handle)                                                                         \
  CALL(cuGraphAddKernelNode_v2, Handle*, Handle, const Handle*, size_t, const KernelNode*)             \
  CALL(cuGraphKernelNodeSetAttribute, Handle, LaunchAttributeId, const void*)                          \
  CALL(cuGraphAddDependencies_v2, Handle, const Handle*, const Handle*, const Edge*, size_t)           \
  CALL(cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                               \
  CALL(cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNode*)                           \
  CALL(cuGraphExecDestroy, Handle)                                                                     \
  CALL(cuGraphLaunch, Handle, Handle)                                                                  \
  CALL(cuTensorMapEncodeTiled, void*, MapOption, uint32_t, uint64_t, const uint64_t*, const uint64_t*, \
       const uint32_t*, const uint32_t*, MapOption, Swizzle, MapOption, MapOption)

struct Driver {
#define MIXQ_DECLARE(name, ...) Result (*name)(__VA_ARGS__);
  MIXQ_DRIVER_CALLS(MIXQ_DECLARE)
#undef MIXQ_DECLARE
};

// Opens the driver on first use. Throws if there is none, if it is too old, or if it finds no GPU.
const Driver& driver();

// Throws "ACTION failed: CUDA_ERROR_..." unless the call succeeded.
void check(Result result, const char* action);

bool is_capturing(Handle stream);

// Makes a context current for a scope. A host may call from a thread that has another, or none.
class InContext {
 public:
  explicit InContext(Handle context);
  InContext(const InContext&) = delete;
  ~InContext();

 private:
  bool pushed_;
};

}  // namespace mixq::cuda
