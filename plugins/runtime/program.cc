#include "runtime/program.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

namespace mixq {
namespace {

using cuda::check;
using cuda::driver;
using cuda::InContext;

constexpr uint64_t kAlignment = 16;  // of a tensor, for the kernels' widest loads
constexpr int64_t kInt64 = 7;        // ONNX's number for the type of ids and masks, which are read one at a time

void check_alignment(const Table& table, const Call& call) {
  const size_t inputs = table.inputs.size();
  for (size_t i = 0; i < inputs + table.outputs.size(); i++) {
    if (call.addresses[i] % kAlignment == 0) continue;
    const Tensor& tensor = i < inputs ? table.inputs[i] : table.outputs[i - inputs];
    if (tensor.type == kInt64 && call.addresses[i] % 8 == 0) continue;
    const Shape shape = Sizes(table, call).shape_of(tensor);
    const bool empty = std::count(shape.dims, shape.dims + shape.rank, 0) > 0;  // Its address can be anything.
    if (!empty) throw Error("the " + tensor.name + " of a " + table.op + " doesn't start at a multiple of 16 bytes");
  }
}

void encode(const TensorMap& map, const Registers& registers, char* argument) {
  uint64_t sizes[kMostMapRank], strides[kMostMapRank];
  uint32_t box[kMostMapRank], steps[kMostMapRank];
  for (size_t i = 0; i < map.axes.size(); i++) {
    sizes[i] = registers[map.axes[i].size], strides[i] = registers[map.axes[i].stride];
    box[i] = registers[map.axes[i].box], steps[i] = 1;
  }
  const auto swizzle = box[0] == 128  ? cuda::kSwizzle128Bytes
                       : box[0] == 64 ? cuda::kSwizzle64Bytes
                                      : cuda::kSwizzle32Bytes;
  check(driver().cuTensorMapEncodeTiled(argument + map.offset, cuda::kBytes, map.axes.size(), registers[map.address],
                                        sizes, strides + 1, box, steps, cuda::kNoInterleave, swizzle,
                                        cuda::kPromote256Bytes, cuda::kFillWithZeros),
        "describing a tensor to the copy engine");
}

}  // namespace

bool is_turned_off(const char* variable) {
  const char* setting = std::getenv(variable);
  return setting && std::strcmp(setting, "0") == 0;
}

void Prepared::clear_words(cuda::Handle stream) const {
  if (launch->zeroed_words > 0)
    check(driver().cuMemsetD32Async(zeroed, 0, launch->zeroed_words, stream), "clearing a workspace");
}

void Prepared::start(cuda::Handle stream) const {
  cuda::LaunchAttribute attributes[2];
  cuda::LaunchConfig config{
      {across, down, 1}, {unsigned(launch->threads), 1, 1}, unsigned(launch->shared_bytes), stream, attributes, 0};
  clear_words(stream);
  if (overlaps) attributes[config.attribute_count++] = {cuda::kOverlap, {1}};
  if (cluster > 1) attributes[config.attribute_count++] = {cuda::kClusterDimension, {cluster, 1, 1}};
  void* arguments[] = {const_cast<char*>(argument)};
  check(driver().cuLaunchKernelEx(&config, function, arguments, nullptr), "launching a MixQ kernel");
}

Gpu::Gpu(std::optional<int> number) {
  const cuda::Driver& cu = driver();
  if (!number) check(cu.cuCtxGetCurrent(&context), "finding the CUDA context");
  check(context ? cu.cuCtxGetDevice(&device_) : cu.cuDeviceGet(&device_, number.value_or(0)), "finding the GPU");
  auto attribute = [&](cuda::DeviceAttribute which) {
    int value = 0;
    check(cu.cuDeviceGetAttribute(&value, which, device_), "asking about the GPU");
    return value;
  };
  capability = 10 * attribute(cuda::kMajor) + attribute(cuda::kMinor);
  multiprocessors = attribute(cuda::kMultiprocessors), most_shared_bytes = attribute(cuda::kMostSharedBytes);
  retained_ = !context;
  if (retained_) check(cu.cuDevicePrimaryCtxRetain(&context, device_), "making a CUDA context");
}

Gpu::~Gpu() {
  if (retained_) driver().cuDevicePrimaryCtxRelease_v2(device_);
}

std::shared_ptr<void> Kernels::module(const std::shared_ptr<const Gpu>& gpu, size_t image) {
  const std::lock_guard lock(mutex_);
  std::weak_ptr<void>& known = modules_[{gpu->context, image}];
  if (auto loaded = known.lock()) return loaded;
  cuda::Handle handle = nullptr;
  check(driver().cuModuleLoadData(&handle, bundle.images[image].data()), "loading a MixQ kernel");
  // A deleter lives as long as `known` does, so it lets go of the GPU itself.
  const std::shared_ptr<void> loaded(handle, [owner = gpu](cuda::Handle unused) mutable {
    const std::shared_ptr<const Gpu> last = std::move(owner);
    const InContext scope(last->context);
    driver().cuModuleUnload(unused);
  });
  known = loaded;
  return loaded;
}

Program::Program(Kernels& kernels, const Table& table, std::optional<int> gpu_number)
    : table(table),
      gpu_(std::make_shared<Gpu>(gpu_number)),
      variant_(table.variant_for(gpu_->capability)),
      overlap_(variant_.may_overlap && !is_turned_off("MIXQ_OVERLAP")) {
  const InContext scope(gpu_->context);
  for (const Range& range : variant_.ranges) {
    std::vector<cuda::Handle>& functions = functions_.emplace_back();
    for (const Launch& launch : range.launches) {
      cuda::Handle module = modules_.emplace_back(kernels.module(gpu_, launch.image)).get();
      cuda::Handle& function = functions.emplace_back();
      check(driver().cuModuleGetFunction(&function, module, launch.entry.c_str()), "finding a MixQ kernel");
      if (launch.shared_bytes > 0)  // Other launches of this kernel may ask for more.
        check(driver().cuFuncSetAttribute(function, cuda::kMostDynamicSharedBytes, gpu_->most_shared_bytes),
              "giving a MixQ kernel its shared memory");
    }
  }
}

void Program::run(const Call& call, const Sizes& sizes) const {
  const InContext scope(gpu_->context);
  prepare(call, sizes.rows(), [&](const Prepared& launch) { launch.start(call.stream); });
}

void Program::prepare(const Call& call, int64_t rows, const std::function<void(const Prepared&)>& take) const {
  if (rows == 0) return;
  check_alignment(table, call);
  size_t chosen = 0;
  while (chosen + 1 < variant_.ranges.size() && variant_.ranges[chosen].most_rows < rows) chosen++;
  const Range& range = variant_.ranges[chosen];
  Registers registers;
  evaluate(range.code, table, call, gpu_->multiprocessors, registers);
  for (size_t i = 0; i < range.launches.size(); i++) {
    const Launch& launch = range.launches[i];
    Prepared prepared;
    prepared.across = registers[launch.grid_x], prepared.down = registers[launch.grid_y];
    if (prepared.across == 0 || prepared.down == 0) continue;
    prepared.launch = &launch, prepared.function = functions_[chosen][i], prepared.cluster = registers[launch.cluster];
    prepared.zeroed = registers[launch.zeroed], prepared.overlaps = overlap_ && launch.zeroed_words == 0;
    std::memset(prepared.argument, 0, launch.argument_bytes);
    for (const Scalar& scalar : launch.scalars)  // Every CUDA host is little-endian.
      std::memcpy(prepared.argument + scalar.offset, &registers[scalar.value], scalar.bytes);
    for (const TensorMap& map : launch.maps) encode(map, registers, prepared.argument);
    take(prepared);
  }
}

void Program::check_bounds(const Call& call, const Sizes& sizes) const {
  const InContext scope(gpu_->context);
  if (cuda::is_capturing(call.stream) || sizes.rows() == 0) return;
  for (const Bound& bound : table.bounds) {
    const Shape& shape = call.shapes[bound.input];
    std::vector<int32_t> values(std::accumulate(shape.dims, shape.dims + shape.rank, size_t{1}, std::multiplies{}));
    check(driver().cuMemcpyDtoHAsync_v2(values.data(), call.addresses[bound.input], 4 * values.size(), call.stream),
          "reading an input");
    check(driver().cuStreamSynchronize(call.stream), "waiting for an input");
    for (size_t i = 0; i < values.size(); i++)
      if (values[i] >= sizes.end_of(bound))
        throw Error("value " + std::to_string(i) + " of the " + table.inputs[bound.input].name + " of a " + table.op +
                    " is " + std::to_string(values[i]) + ", but must be below " + std::to_string(sizes.end_of(bound)) +
                    ": " + bound.reason);
  }
}

}  // namespace mixq
