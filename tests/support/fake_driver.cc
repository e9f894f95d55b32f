// Stands in for the CUDA driver. It runs nothing, and writes down what it is asked to launch.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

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

struct FakeLaunch {
  std::string line;
  bool overlaps;
};

// A node's handle is its place in the list, counted from 1.
using FakeGraph = std::vector<FakeLaunch>;

FakeGraph& graph_of(Handle graph) { return *static_cast<FakeGraph*>(graph); }
FakeLaunch& node_of(Handle graph, Handle node) { return graph_of(graph).at(reinterpret_cast<size_t>(node) - 1); }

}  // namespace

extern "C" {

int fake_version = 13000, fake_capability = 90, fake_modules = 0, fake_contexts = 0, fake_blocks = 0;
int fake_overlaps = 0;  // launches that may start while the one before finishes
int fake_capturing = 0, fake_waits = 0;
std::atomic<int> fake_graphs, fake_graphs_made, fake_graph_launches, fake_updates;
int fake_clears = 0;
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
Result cuMemsetD32Async(uint64_t, unsigned, size_t, Handle) { return fake_clears++, 0; }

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
static void describe(std::string& line, Handle function, const unsigned* grid, unsigned threads, void** arguments) {
  line = static_cast<const char*>(function);
  for (unsigned number : {grid[0], grid[1], threads}) line += " " + std::to_string(number);
  line += " ";
  for (size_t i = 0; i < fake_argument_bytes; i++)
    for (int shift : {4, 0}) line += "0123456789abcdef"[static_cast<unsigned char*>(arguments[0])[i] >> shift & 15];
}

Result cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** arguments, void**) {
  std::string line;
  describe(line, function, config->grid, config->block[0], arguments);
  for (unsigned i = 0; i < config->attribute_count; i++) fake_overlaps += config->attributes[i].id == kOverlap;
  note(line);
  return !current;
}

Result cuGraphCreate(Handle* graph, unsigned) { return fake_graphs++, *graph = new FakeGraph, 0; }
Result cuGraphDestroy(Handle graph) { return fake_graphs--, delete &graph_of(graph), 0; }
Result cuGraphExecDestroy(Handle graph) { return cuGraphDestroy(graph); }
Result cuGraphAddKernelNode_v2(Handle* added, Handle graph, const Handle*, size_t, const KernelNode* node) {
  describe(graph_of(graph).emplace_back().line, node->function, node->grid, node->block[0], node->arguments);
  return *added = reinterpret_cast<Handle>(graph_of(graph).size()), !current;
}
Result cuGraphKernelNodeSetAttribute(Handle, LaunchAttributeId, const void*) { return 0; }

// It takes only the edges of a chain.
Result cuGraphAddDependencies_v2(Handle graph, const Handle* from, const Handle* to, const Edge* edge, size_t) {
  node_of(graph, *to).overlaps = edge->type == kOverlappingEdge.type;
  return &node_of(graph, *from) + 1 != &node_of(graph, *to);
}
Result cuGraphInstantiateWithFlags(Handle* executable, Handle graph, unsigned long long) {
  return fake_graphs++, fake_graphs_made++, *executable = new FakeGraph(graph_of(graph)), !current;
}
Result cuGraphExecKernelNodeSetParams_v2(Handle graph, Handle which, const KernelNode* node) {
  describe(node_of(graph, which).line, node->function, node->grid, node->block[0], node->arguments);
  return fake_updates++, !current;
}
Result cuGraphLaunch(Handle graph, Handle) {
  for (const FakeLaunch& launch : graph_of(graph)) fake_overlaps += launch.overlaps, note(launch.line);
  return fake_graph_launches++, !current || fake_capturing;
}
}
