// Which TensorRT has loaded the plugin, and whether the headers that it was compiled with suit that one.
#pragma once

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstring>
#include <optional>
#include <string>
#include <type_traits>

namespace mixq {

// A release of TensorRT, or with a major version below 10, of TensorRT-RTX. native.py has its twin for the build.
struct alignas(8) Release {
  int major, minor;

  // Returns the major version of TensorRT whose classes this release has.
  constexpr int interface() const { return major >= 10 ? major : major == 1 && minor < 5 ? 10 : 11; }

  std::string name() const {
    return (major >= 10 ? "TensorRT " : "TensorRT-RTX ") + std::to_string(major) + "." + std::to_string(minor);
  }
};

constexpr Release kHeaders{NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR};

// TensorRT 11 gave the logger and its finder a base class, which moved their virtual functions.
static_assert(std::is_base_of_v<nvinfer1::IVersionedInterface, nvinfer1::ILoggerFinder> == (kHeaders.interface() > 10));

// Returns the release of the library that made this finder, or nothing if TensorRT is linked into the program.
//
// A process may hold several TensorRTs, and none need be in the global scope. So the library is found by the address of
// the finder's virtual table, with no call through it.
inline std::optional<Release> release_of(const nvinfer1::ILoggerFinder& finder) {
  void* virtual_table;
  std::memcpy(&virtual_table, static_cast<const void*>(&finder), sizeof virtual_table);
  Dl_info place;
  void* library = dladdr(virtual_table, &place) ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!library) return std::nullopt;
  const auto get_version = reinterpret_cast<int32_t (*)()>(dlsym(library, "getInferLibVersion"));
  const int32_t version = get_version ? get_version() : 0;  // 101601 is 10.16.1.
  dlclose(library);
  if (version == 0) return std::nullopt;
  return Release{version / 10000, version / 100 % 100};
}

}  // namespace mixq
