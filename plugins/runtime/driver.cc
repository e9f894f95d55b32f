#include "runtime/driver.h"

#include "runtime/table.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace mixq::cuda {
namespace {

constexpr int kOldestVersion = 13000;  // CUDA 13.0, whose NVRTC compiles the kernels

#ifdef _WIN32
void* open_library() { return LoadLibraryA("nvcuda.dll"); }
void* symbol(void* library, const char* name) { return (void*)GetProcAddress(HMODULE(library), name); }
#else
#ifndef MIXQ_DRIVER  // Tests name a stand-in that records the launches.
#define MIXQ_DRIVER "libcuda.so.1"
#endif
void* open_library() { return dlopen(MIXQ_DRIVER, RTLD_NOW); }
void* symbol(void* library, const char* name) { return dlsym(library, name); }
#endif

template <typename Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(symbol(library, name));
  if (!function) throw Error(std::string("the NVIDIA driver lacks ") + name + ": install driver 580 or later");
}

std::string name_of(const Driver& driver, Result result) {
  const char* name = nullptr;
  driver.cuGetErrorName(result, &name);
  return name ? name : "CUDA error " + std::to_string(result);
}

Driver open_driver() {
  void* library = open_library();
  if (!library) throw Error("no usable NVIDIA GPU (the driver is not installed): install driver 580 or later");
  Result (*get_version)(int*);
  find(library, "cuDriverGetVersion", get_version);
  if (int version = 0; get_version(&version) || version < kOldestVersion)
    throw Error("the NVIDIA driver is for CUDA " + std::to_string(version / 1000) + "." +
                std::to_string(version % 1000 / 10) +
                ", and the MixQ kernels need CUDA 13: install driver 580 or later");
  Driver driver;
#define MIXQ_FIND(name, ...) find(library, #name, driver.name);
  MIXQ_DRIVER_CALLS(MIXQ_FIND)
  if (const Result result = driver.cuInit(0))
    throw Error("no usable NVIDIA GPU (" + name_of(driver, result) + "); check the driver with nvidia-smi");
  return driver;
}

}  // namespace

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

void check(Result result, const char* action) {
  if (result) throw Error(std::string(action) + " failed: " + name_of(driver(), result));
}

bool is_capturing(Handle stream) {
  int status = 0;
  check(driver().cuStreamIsCapturing(stream, &status), "asking about a stream");
  return status != 0;
}

InContext::InContext(Handle context) {
  Handle current = nullptr;
  driver().cuCtxGetCurrent(&current);
  pushed_ = current != context && !driver().cuCtxPushCurrent_v2(context);
}

InContext::~InContext() {
  Handle popped;
  if (pushed_) driver().cuCtxPopCurrent_v2(&popped);
}

}  // namespace mixq::cuda
