// Compiles only if plugins/onnxruntime/api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "onnxruntime/api.h"

namespace ort = mixq::ort;

// What the calling convention sees of a type: how many pointers deep it is, and the size and kind of a plain value.
template <typename Type>
constexpr int form() {
  if constexpr (std::is_pointer_v<Type>)
    return 100 + form<std::remove_cv_t<std::remove_pointer_t<Type>>>();
  else if constexpr (std::is_arithmetic_v<Type> || std::is_enum_v<Type>)
    return sizeof(Type) + 20 * std::is_floating_point_v<Type>;
  else
    return 0;
}

template <typename... Ours, typename... Theirs, typename A, typename B>
constexpr bool alike(A (*)(Ours...), B (*)(Theirs...)) {
  return (form<A>() == form<B>() || std::is_same_v<A, void* const*>) && ((form<Ours>() == form<Theirs>()) && ...);
}

template <typename Theirs>
constexpr bool alike(void*, Theirs) {  // a member that we leave null
  return std::is_pointer_v<Theirs>;
}

constexpr bool alike(uint32_t, uint32_t) { return true; }

#define SAME_CALL(slot, name, ...)                                      \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*), #name); \
  static_assert(alike(decltype(ort::Api::name){}, decltype(OrtApi::name){}), #name);
MIXQ_ORT_CALLS(SAME_CALL)

#define SAME_MEMBER(Struct, name)                                                   \
  static_assert(offsetof(ort::Struct, name) == offsetof(Ort##Struct, name), #name); \
  static_assert(alike(decltype(ort::Struct::name){}, decltype(Ort##Struct::name){}), #name);

static_assert(ort::kVersion <= ORT_API_VERSION && sizeof(ort::CustomOp) == offsetof(OrtCustomOp, GetMayInplace));
static_assert(+ort::kFail == ORT_FAIL && +ort::kInt == ORT_OP_ATTR_INT && +ort::kFloat == ORT_OP_ATTR_FLOAT);
static_assert(+ort::kVariadic == INPUT_OUTPUT_VARIADIC && +ort::kProvidersMemory == OrtMemTypeDefault);
static_assert(+ort::kRequired == INPUT_OUTPUT_REQUIRED && +ort::kHostInput == OrtMemTypeCPUInput);
static_assert(+ort::kAnyType == ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
