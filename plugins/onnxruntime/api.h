// The part of ONNX Runtime's C interface that the MixQ ops use, so that building them takes no header of its own.
//
// That interface is a table of functions which only grows. A test checks all that is here against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mixq::ort {

// Release 1.N has version N of the interface.
constexpr uint32_t kVersion = 17;       // the oldest in which an op can infer shapes
constexpr size_t kCallsOfOldest = 276;  // The calls after these came with 1.18.

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct InferContext;
struct Attribute;
struct Value;
struct TypeInfo;
struct TensorInfo;
struct MemoryInfo;

enum ErrorCode { kFail = 1 };
enum AttributeType { kInt = 1, kFloat = 3 };
enum Characteristic { kRequired = 0, kVariadic = 2 };
enum MemoryType { kHostInput = -2, kProvidersMemory = 0 };
enum ElementType : int { kAnyType = 0 };  // The others are ONNX's numbers.

struct ApiBase {
  void* const* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct Allocator {
  uint32_t version;
  void* (*Alloc)(Allocator*, size_t);
  void (*Free)(Allocator*, void*);
  const MemoryInfo* (*Info)(const Allocator*);
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  Characteristic (*GetInputCharacteristic)(const CustomOp*, size_t);
  Characteristic (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const void* api, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  Status* (*InferOutputShapeFn)(const CustomOp*, InferContext*);
  void* GetStartVersion;
  void* GetEndVersion;
};

// Each line is a function's place in the table, its name, its result and its arguments.
#define MIXQ_ORT_CALLS(CALL)                                                                                  \
  CALL(0, CreateStatus, Status*, ErrorCode, const char*)                                                      \
  CALL(2, GetErrorMessage, const char*, const Status*)                                                        \
  CALL(26, CreateCustomOpDomain, Status*, const char*, Domain**)                                              \
  CALL(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*)                                             \
  CALL(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*)                                              \
  CALL(51, GetTensorMutableData, Status*, Value*, void**)                                                     \
  CALL(55, CastTypeInfoToTensorInfo, Status*, const TypeInfo*, const TensorInfo**)                            \
  CALL(57, CreateTensorTypeAndShapeInfo, Status*, TensorInfo**)                                               \
  CALL(58, SetTensorElementType, Status*, TensorInfo*, ElementType)                                           \
  CALL(59, SetDimensions, Status*, TensorInfo*, const int64_t*, size_t)                                       \
  CALL(60, GetTensorElementType, Status*, const TensorInfo*, ElementType*)                                    \
  CALL(61, GetDimensionsCount, Status*, const TensorInfo*, size_t*)                                           \
  CALL(62, GetDimensions, Status*, const TensorInfo*, int64_t*, size_t)                                       \
  CALL(63, GetSymbolicDimensions, Status*, const TensorInfo*, const char**, size_t)                           \
  CALL(65, GetTensorTypeAndShape, Status*, const Value*, TensorInfo**)                                        \
  CALL(72, MemoryInfoGetId, Status*, const MemoryInfo*, int*)                                                 \
  CALL(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*)                     \
  CALL(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*)                   \
  CALL(90, KernelContext_GetInput, Status*, const KernelContext*, size_t, const Value**)                      \
  CALL(91, KernelContext_GetOutput, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**)         \
  CALL(93, ReleaseStatus, void, Status*)                                                                      \
  CALL(98, ReleaseTypeInfo, void, TypeInfo*)                                                                  \
  CALL(99, ReleaseTensorTypeAndShapeInfo, void, TensorInfo*)                                                  \
  CALL(132, ReleaseAllocator, void, Allocator*)                                                               \
  CALL(193, KernelContext_GetGPUComputeStream, Status*, const KernelContext*, void**)                         \
  CALL(230, KernelInfo_GetInputCount, Status*, const KernelInfo*, size_t*)                                    \
  CALL(231, KernelInfo_GetOutputCount, Status*, const KernelInfo*, size_t*)                                   \
  CALL(234, KernelInfo_GetInputTypeInfo, Status*, const KernelInfo*, size_t, TypeInfo**)                      \
  CALL(244, KernelInfo_GetNodeName, Status*, const KernelInfo*, char*, size_t*)                               \
  CALL(249, KernelInfoGetConstantInput_tensor, Status*, const KernelInfo*, size_t, int*, const Value**)       \
  CALL(267, ShapeInferContext_GetInputCount, Status*, const InferContext*, size_t*)                           \
  CALL(268, ShapeInferContext_GetInputTypeShape, Status*, const InferContext*, size_t, TensorInfo**)          \
  CALL(269, ShapeInferContext_GetAttribute, Status*, const InferContext*, const char*, const Attribute**)     \
  CALL(270, ShapeInferContext_SetOutputTypeShape, Status*, const InferContext*, size_t, const TensorInfo*)    \
  CALL(271, SetSymbolicDimensions, Status*, TensorInfo*, const char**, size_t)                                \
  CALL(272, ReadOpAttr, Status*, const Attribute*, AttributeType, void*, size_t, size_t*)                     \
  CALL(277, KernelContext_GetScratchBuffer, Status*, const KernelContext*, const MemoryInfo*, size_t, void**) \
  CALL(278, KernelInfoGetAllocator, Status*, const KernelInfo*, MemoryType, Allocator**)

// A call that the release lacks is null.
struct Api {
  Api(void* const* table, uint32_t release) : release(release) {
#define MIXQ_FIND(slot, name, ...) \
  name = slot < kCallsOfOldest || release > kVersion ? reinterpret_cast<decltype(name)>(table[slot]) : nullptr;
    MIXQ_ORT_CALLS(MIXQ_FIND)
#undef MIXQ_FIND
  }

  uint32_t release;  // the N of 1.N

#define MIXQ_DECLARE(slot, name, Result, ...) Result (*name)(__VA_ARGS__);
  MIXQ_ORT_CALLS(MIXQ_DECLARE)
#undef MIXQ_DECLARE
};

}  // namespace mixq::ort
