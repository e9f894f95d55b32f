// Checks a kernel's argument and its Needs against the launch in launch/description.py, which writes the checks.
#pragma once

enum class Kind { POINTER, LONG, INT, FLOAT, MAP };

struct TensorMap;
template <typename Type>
struct KindOf;
template <typename Type>
struct KindOf<Type*> {
  static constexpr Kind value = Kind::POINTER;
};
template <>
struct KindOf<long long> {
  static constexpr Kind value = Kind::LONG;
};
template <>
struct KindOf<int> {
  static constexpr Kind value = Kind::INT;
};
template <>
struct KindOf<float> {
  static constexpr Kind value = Kind::FLOAT;
};
template <>
struct KindOf<TensorMap> {
  static constexpr Kind value = Kind::MAP;
};

// NVRTC has no offsetof. __INTADDR__ is its front end's way to take an address as a constant.
#define CHECK_FIELD(Struct, member, offset, kind)                                                                      \
  static_assert(__INTADDR__(&((Struct*)0)->member) == offset && KindOf<decltype(((Struct*)0)->member)>::value == kind, \
                #Struct "::" #member " is not where, or not what, its launch says");

#define CHECK_LAUNCH(needs, given_threads, given_bytes, given_cluster)                         \
  static_assert(needs.threads == given_threads, "the launch has another number of threads");   \
  static_assert(needs.shared_bytes <= given_bytes, "the launch has too little shared memory"); \
  static_assert(needs.cluster == given_cluster || needs.cluster == ANY_CLUSTER,                \
                "the launch has another size of cluster");
