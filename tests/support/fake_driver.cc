// Stands in for the CUDA driver. It runs nothing, and writes down what it is asked to launch.
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

#include "runtime/driver.h"

using namespace mixq::cuda;

namespace {

std::mutex mutex;
std::string journal;
thread_local Handle current = nullptr;

void note(const std::string& line) {
  const std::lock_guard lock(mutex);
  journal += line + "\n";
}

}  // namespace

extern "C" {

int fake_version = 13000, fake_capability = 90, fake_modules = 0, fake_contexts = 0, fake_blocks = 0;
int fake_overlaps = 0;  // launches that may start while the one before finishes
int fake_capturing = 0, fake_waits = 0;
size_t fake_argument_bytes = 0;
char fake_image[8];  // the start of the last kernel that was loaded

// Returns the lines since the last call.
const char* fake_journal() {
  static std::string taken;
  taken = std::move(journal), journal.clear();
  return taken.c_str();
}

Result cuDriverGetVersion(int* version) { return *version = fake_version, 0; }
Result cuInit(unsigned) { return 0; }
Result cuGetErrorName(Result, const char** name) { return *name = "CUDA_ERROR_FAKE", 0; }
Result cuDeviceGet(int* device, int number) { return *device = number, 0; }
Result cuDeviceGetAttribute(int* value, DeviceAttribute which, int) {
  *value = which == kMajor ? fake_capability / 10 : which == kMinor ? fake_capability % 10 : 132;
  return 0;
}
Result cuDevicePrimaryCtxRetain(Handle* context, int) { return fake_contexts++, *context = &journal, 0; }
Result cuDevicePrimaryCtxRelease_v2(int) { return fake_contexts--, 0; }
Result cuCtxGetCurrent(Handle* context) { return *context = current, 0; }
Result cuCtxGetDevice(int* device) { return *device = 0; }
Result cuCtxPushCurrent_v2(Handle context) { return current = context, 0; }
Result cuCtxPopCurrent_v2(Handle*) { return current = nullptr, 0; }
Result cuModuleLoadData(Handle* module, const void* image) {
  std::memcpy(fake_image, image, sizeof fake_image);
  return fake_modules++, *module = &journal, !current;
}
Result cuModuleUnload(Handle) { return fake_modules--, 0; }
Result cuModuleGetFunction(Handle* function, Handle, const char* name) { return *function = Handle(name), 0; }
Result cuFuncSetAttribute(Handle, FunctionAttribute, int) { return 0; }
Result cuMemAllocAsync(void** block, size_t bytes, Handle) { return fake_blocks++, *block = std::malloc(bytes), 0; }
Result cuMemFreeAsync(void* block, Handle) { return fake_blocks--, std::free(block), 0; }
Result cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t bytes, Handle) {
  return std::memcpy(to, reinterpret_cast<void*>(from), bytes), 0;
}
Result cuStreamIsCapturing(Handle, int* status) { return *status = fake_capturing, 0; }
Result cuStreamSynchronize(Handle) { return fake_waits++, 0; }
Result cuMemsetD32Async(uint64_t, unsigned, size_t, Handle) { return 0; }

// A map is its address, then the size and the box of each axis, then the strides.
Result cuTensorMapEncodeTiled(void* map, MapOption, uint32_t rank, uint64_t address, const uint64_t* sizes,
                              const uint64_t* strides, const uint32_t* box, const uint32_t*, MapOption, Swizzle,
                              MapOption, MapOption) {
  auto* next = static_cast<uint64_t*>(map);
  *next++ = address;
  for (uint32_t i = 0; i < rank; i++) *next++ = sizes[i], *next++ = box[i];
  std::memcpy(next, strides, (rank - 1) * sizeof *strides);
  return 0;
}

// A line is the kernel, its grid and threads, and the first `fake_argument_bytes` of its argument in hexadecimal.
Result cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** arguments, void**) {
  std::string line = static_cast<const char*>(function);
  for (unsigned number : {config->grid[0], config->grid[1], config->block[0]}) line += " " + std::to_string(number);
  line += " ";
  for (size_t i = 0; i < fake_argument_bytes; i++)
    for (int shift : {4, 0}) line += "0123456789abcdef"[static_cast<unsigned char*>(arguments[0])[i] >> shift & 15];
  for (unsigned i = 0; i < config->attribute_count; i++) fake_overlaps += config->attributes[i].id == kOverlap;
  note(line);
  return !current;
}
}
