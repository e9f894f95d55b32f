// The MixQ ops for ONNX Runtime's CUDA provider. A node finds its table by its attributes and its weights' shapes.
// A run of nodes is an op of its own, whose tables are known from its name.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <set>
#include <utility>

#include "onnxruntime/api.h"
#include "runtime/linked.h"
#include "runtime/run.h"

#ifndef MIXQ_PROVIDER  // Tests name the CPU's, together with a stand-in for the driver.
#define MIXQ_PROVIDER "CUDAExecutionProvider"
#endif

#ifndef MIXQ_NEWEST_RELEASE  // A test lowers it, to take the ways of an old ONNX Runtime on a GPU.
#define MIXQ_NEWEST_RELEASE 1000
#endif

namespace mixq {
namespace {

constexpr char kDomain[] = "trt.plugins";
constexpr size_t kLengthInput = 1;

template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

// ONNX Runtime's calls, with failures as exceptions.
struct Runtime : ort::Api {
  using Api::Api;

  void check(ort::Status* status) const {
    if (status) throw Error(GetErrorMessage(Owned<ort::Status>(status, ReleaseStatus).get()));
  }

  bool succeeds(ort::Status* status) const { return !Owned<ort::Status>(status, ReleaseStatus); }

  // Calls a function whose last argument receives its result.
  template <typename Result, typename Function, typename... Arguments>
  Result get(Function function, Arguments... arguments) const {
    Result result{};
    check(function(arguments..., &result));
    return result;
  }

  Shape shape_of(const ort::TensorInfo* tensor) const {
    int64_t dims[kMostRank];
    const size_t rank = get<size_t>(GetDimensionsCount, tensor);
    check(GetDimensions(tensor, dims, std::min(rank, kMostRank)));
    return Shape::of(dims, rank);
  }

  Shape shape_of(const ort::Value* value) const {
    const Owned<ort::TensorInfo> tensor(get<ort::TensorInfo*>(GetTensorTypeAndShape, value),
                                        ReleaseTensorTypeAndShapeInfo);
    return shape_of(tensor.get());
  }

  // Returns the address of a new output.
  uint64_t make_output(ort::KernelContext* context, size_t number, const Shape& shape) const {
    return address_of(get<ort::Value*>(KernelContext_GetOutput, context, number, shape.dims, shape.rank));
  }

  uint64_t address_of(const ort::Value* value) const {
    return reinterpret_cast<uint64_t>(get<void*>(GetTensorMutableData, const_cast<ort::Value*>(value)));
  }

  template <typename Work>
  ort::Status* guarded(Work work) const noexcept {
    try {
      work();
      return nullptr;
    } catch (const std::exception& error) {
      return CreateStatus(ort::kFail, error.what());
    }
  }
};

Error no_kernel(const std::string& node) {
  return Error("this op library has no kernel for " + node +
               ": make the library from this model, with `mixq build --runtime onnxruntime`");
}

// Keeps the tables that agree with all that is known of the inputs. ONNX Runtime gives an unknown rank as 0.
void keep_fitting(std::vector<const Table*>& tables, const std::vector<Shape>& shapes) {
  auto misfit = [&](const Table* table) {
    if (table->inputs.size() != shapes.size()) return true;
    for (size_t i = 0; i < shapes.size(); i++)
      if (shapes[i].rank > 0 && !fits(*table, i, shapes[i])) return true;
    return false;
  };
  tables.erase(std::remove_if(tables.begin(), tables.end(), misfit), tables.end());
}

// The session's memory on its GPU. It is null in ONNX Runtime 1.17, which doesn't hand out its allocator.
Owned<ort::Allocator> arena_of(const Runtime& runtime, const ort::KernelInfo* info) {
  if (!runtime.KernelInfoGetAllocator) return {nullptr, runtime.ReleaseAllocator};
  return {runtime.get<ort::Allocator*>(runtime.KernelInfoGetAllocator, info, ort::kProvidersMemory),
          runtime.ReleaseAllocator};
}

// Without a number the kernels go to this thread's GPU, which the CUDA provider has just set.
std::optional<int> gpu_of(const Runtime& runtime, const ort::Allocator* arena) {
  if (!arena) return std::nullopt;
  return runtime.get<int>(runtime.MemoryInfoGetId, arena->Info(arena));
}

// Turns an input whose first number is a length into the form in which the core takes it: a vector of that length, at
// address 0.
void read_length(const Table& table, Shape& shape, uint64_t& address) {
  if (std::count(shape.dims, shape.dims + shape.rank, 0) > 0)
    throw Error("the " + table.inputs[kLengthInput].name + " of a " + table.op + " must hold a number");
  shape = {1, {*reinterpret_cast<const int32_t*>(std::exchange(address, 0))}};
}

// A check waits for the GPU, which would be slow at every layer. But a model's layers share the values, so only the
// first of each kind in a call of the model reads them. A node that comes by a second time shows that another call has
// begun.
void check_bounds_once(const void* node, const Program& program, const Call& call, const Sizes& sizes) {
  static thread_local std::set<std::vector<uint64_t>> checked;  // each input's address and bound
  static thread_local std::set<const void*> served;
  if (!served.insert(node).second) checked.clear(), served = {node};
  std::vector<uint64_t> wanted;
  for (const Bound& bound : program.table.bounds)
    wanted.insert(wanted.end(), {call.addresses[bound.input], uint64_t(sizes.end_of(bound))});
  if (checked.count(wanted)) return;
  program.check_bounds(call, sizes);
  checked.insert(wanted);
}

// Memory for one call's kernels. Its source knows the stream, so it can go back as soon as they are launched.
//
// It comes from the session's arena, or else from the driver's pool: ONNX Runtime 1.17 can't allocate for a stream, and
// before 1.23 it crashes where the provider has no stream.
class Workspace {
 public:
  Workspace(const Runtime& runtime, ort::Allocator* arena, ort::KernelContext* context, void* stream, size_t bytes)
      : arena_(stream || runtime.release >= 23 ? arena : nullptr), stream_(stream) {
    if (bytes == 0) return;
    if (arena_)
      block_ = runtime.get<void*>(runtime.KernelContext_GetScratchBuffer, context, arena_->Info(arena_), bytes);
    else
      cuda::check(cuda::driver().cuMemAllocAsync(&block_, bytes, stream), "allocating a workspace");
  }
  Workspace(const Workspace&) = delete;
  ~Workspace() {
    if (!block_) return;
    if (arena_)
      arena_->Free(arena_, block_);
    else
      cuda::driver().cuMemFreeAsync(block_, stream_);
  }

  uint64_t address() const { return reinterpret_cast<uint64_t>(block_); }

 private:
  ort::Allocator* arena_;
  void *stream_, *block_ = nullptr;
};

// One node in one session.
class Kernel {
 public:
  Kernel(const Runtime& runtime, const Op& op, const ort::KernelInfo* info)
      : runtime(runtime),
        takes_length_(op.takes_length),
        arena_(arena_of(runtime, info)),
        tables_(tables_for(linked_kernels().bundle, op.name, [&](auto& which) { return attribute(info, which); })) {
    std::vector<Shape> shapes;
    std::vector<int64_t> types;
    for (size_t i = 0; i < runtime.get<size_t>(runtime.KernelInfo_GetInputCount, info); i++) {
      const Owned<ort::TypeInfo> type(runtime.get<ort::TypeInfo*>(runtime.KernelInfo_GetInputTypeInfo, info, i),
                                      runtime.ReleaseTypeInfo);
      const auto* tensor = runtime.get<const ort::TensorInfo*>(runtime.CastTypeInfoToTensorInfo, type.get());
      shapes.push_back(runtime.shape_of(tensor));
      types.push_back(runtime.get<ort::ElementType>(runtime.GetTensorElementType, tensor));
    }
    keep_fitting(tables_, shapes);
    if (tables_.empty() || runtime.get<size_t>(runtime.KernelInfo_GetOutputCount, info) != op.outputs)
      throw no_kernel("the " + op.name + " '" + node_name(info) + "'");
    for (size_t i = 0; i < types.size(); i++)
      if (const Tensor& input = tables_[0]->inputs[i]; input.type != types[i])
        throw Error("the " + input.name + " of '" + node_name(info) + "' must have ONNX's type " +
                    std::to_string(input.type) + ", not " + std::to_string(types[i]));
    const std::optional<int> gpu = gpu_of(runtime, arena_.get());
    for (const Table* table : tables_) programs_.try_emplace(table, linked_kernels(), *table, gpu);
  }

  void compute(ort::KernelContext* context) const {
    Call call;
    const size_t inputs = tables_[0]->inputs.size();
    for (size_t i = 0; i < inputs; i++) {
      const auto* value = runtime.get<const ort::Value*>(runtime.KernelContext_GetInput, context, i);
      call.shapes[i] = runtime.shape_of(value), call.addresses[i] = runtime.address_of(value);
    }
    if (takes_length_) read_length(*tables_[0], call.shapes[kLengthInput], call.addresses[kLengthInput]);
    const Table& table = best_fit(tables_, call);
    const Sizes sizes(table, call);
    for (size_t i = 0; i < table.outputs.size(); i++)
      call.addresses[inputs + i] = runtime.make_output(context, i, sizes.shape_of(table.outputs[i]));
    call.stream = runtime.get<void*>(runtime.KernelContext_GetGPUComputeStream, context);
    call.settled = kStored;  // Stored tensors are initializers, which are copied to the GPU when the session opens.
    if (!table.bounds.empty()) check_bounds_once(this, programs_.at(&table), call, sizes);
    const Workspace workspace(runtime, arena_.get(), context, call.stream, sizes.workspace_bytes());
    call.workspace = workspace.address();
    programs_.at(&table).run(call, sizes);
  }

  const Runtime& runtime;

 private:
  std::optional<int64_t> attribute(const ort::KernelInfo* info, const Attribute& which) const {
    float real;
    int64_t whole;
    const char* name = which.name.c_str();
    if (!runtime.succeeds(which.is_float ? runtime.KernelInfoGetAttribute_float(info, name, &real)
                                         : runtime.KernelInfoGetAttribute_int64(info, name, &whole)))
      return std::nullopt;
    return which.is_float ? bits_of(real) : whole;
  }

  std::string node_name(const ort::KernelInfo* info) const {
    size_t size = runtime.get<size_t>(runtime.KernelInfo_GetNodeName, info, nullptr);
    std::vector<char> name(size);
    runtime.check(runtime.KernelInfo_GetNodeName(info, name.data(), &size));
    return name.data();
  }

  bool takes_length_;
  Owned<ort::Allocator> arena_;
  std::vector<const Table*> tables_;  // several, where the graph doesn't state the weights' shapes
  std::map<const Table*, Program> programs_;
};

// One run of nodes in one session.
class RunKernel {
 public:
  RunKernel(const Runtime& runtime, const Run& run, const ort::KernelInfo* info)
      : runtime(runtime),
        run_(run),
        arena_(arena_of(runtime, info)),
        program_(linked_kernels(), run, gpu_of(runtime, arena_.get())) {
    for (size_t i = 0; i < run.inputs; i++) {
      int is_constant = 0;
      const auto* value =
          runtime.get<const ort::Value*>(runtime.KernelInfoGetConstantInput_tensor, info, i, &is_constant);
      const Table* length_of = table_with_length(i);
      if (is_constant && !length_of)  // Most are weights, and asking for them in every call would be slow.
        program_.fix_input(i, runtime.shape_of(value), runtime.address_of(value));
      else
        varying_.push_back({i, length_of});
    }
  }

  void compute(ort::KernelContext* context) {
    void* stream = runtime.get<void*>(runtime.KernelContext_GetGPUComputeStream, context);
    RunCall call(program_, stream);
    for (const auto& [number, length_of] : varying_) {
      const auto* value = runtime.get<const ort::Value*>(runtime.KernelContext_GetInput, context, number);
      Shape shape = runtime.shape_of(value);
      uint64_t address = runtime.address_of(value);
      if (length_of) read_length(*length_of, shape, address);
      call.set_input(number, shape, address);
    }
    const size_t bytes = call.lay_out();
    for (size_t i = 0; i < run_.outputs; i++) call.set_output(i, runtime.make_output(context, i, call.output_shape(i)));
    call.check_bounds(check_bounds_once);
    call.launch(Workspace(runtime, arena_.get(), context, stream, bytes).address());
  }

  const Runtime& runtime;

 private:
  // Returns the table of a node that takes this input as a length, or null if it is no length.
  const Table* table_with_length(size_t input) const {
    if (!run_.is_length(input)) return nullptr;
    for (const Step& step : run_.steps)
      if (step.values[kLengthInput] == input) return &linked_kernels().bundle.tables[step.table];
    return nullptr;
  }

  const Run& run_;
  Owned<ort::Allocator> arena_;
  RunProgram program_;
  std::vector<std::pair<size_t, const Table*>> varying_;
};

// Tells ONNX Runtime the shapes of a node's outputs, where they can be known, while it loads a model.
class Inference {
 public:
  Inference(const Runtime& runtime, ort::InferContext* context) : runtime_(runtime), context_(context) {
    for (size_t i = 0; i < runtime.get<size_t>(runtime.ShapeInferContext_GetInputCount, context); i++) {
      inputs_.push_back(runtime.get<ort::TensorInfo*>(runtime.ShapeInferContext_GetInputTypeShape, context, i));
      shapes_.push_back(runtime.shape_of(inputs_.back()));
    }
  }

  void describe_outputs(const Op& op) const {
    auto tables = tables_for(linked_kernels().bundle, op.name, [&](auto& which) { return attribute(which); });
    keep_fitting(tables, shapes_);
    if (tables.empty()) throw no_kernel("a " + op.name);
    if (tables.size() > 1 || shapes_[0].rank == 0) return;
    for (size_t i = 0; i < op.outputs; i++) {
      if (!has_origins(*tables[0], tables[0]->outputs[i])) continue;
      const Owned<ort::TensorInfo> output(runtime_.get<ort::TensorInfo*>(runtime_.CreateTensorTypeAndShapeInfo),
                                          runtime_.ReleaseTensorTypeAndShapeInfo);
      runtime_.check(runtime_.SetTensorElementType(output.get(), ort::ElementType(tables[0]->outputs[i].type)));
      set_shape(output.get(), origins(*tables[0], tables[0]->outputs[i], shapes_[0].rank));
      runtime_.check(runtime_.ShapeInferContext_SetOutputTypeShape(context_, i, output.get()));
    }
  }

 private:
  std::optional<int64_t> attribute(const Attribute& which) const {
    const ort::Attribute* found;
    float real;
    int64_t whole;
    size_t size;
    if (!runtime_.succeeds(runtime_.ShapeInferContext_GetAttribute(context_, which.name.c_str(), &found)) ||
        !runtime_.succeeds(which.is_float ? runtime_.ReadOpAttr(found, ort::kFloat, &real, sizeof real, &size)
                                          : runtime_.ReadOpAttr(found, ort::kInt, &whole, sizeof whole, &size)))
      return std::nullopt;
    return which.is_float ? bits_of(real) : whole;
  }

  void set_shape(ort::TensorInfo* output, const std::vector<Origin>& origins) const {
    std::vector<int64_t> dims;
    std::deque<std::string> names;
    std::vector<const char*> pointers;
    for (const Origin& origin : origins) {
      const bool ranked = origin.axis < shapes_[origin.input].rank;
      dims.push_back(origin.constant.value_or(ranked ? shapes_[origin.input].dims[origin.axis] : -1));
      pointers.push_back(names.emplace_back(dims.back() < 0 ? name_of(origin) : "").c_str());
    }
    runtime_.check(runtime_.SetDimensions(output, dims.data(), dims.size()));
    runtime_.check(runtime_.SetSymbolicDimensions(output, pointers.data(), pointers.size()));
  }

  // An unknown dimension needs a name, or it is taken for the size -1. One that has none gets a name of its own.
  std::string name_of(const Origin& origin) const {
    static std::atomic<uint64_t> unnamed;
    const char* names[kMostRank] = {};
    runtime_.check(runtime_.GetSymbolicDimensions(inputs_[origin.input], names, shapes_[origin.input].rank));
    const char* name = names[origin.axis];
    return name && *name ? name : "mixq_size_" + std::to_string(unnamed++);
  }

  const Runtime& runtime_;
  ort::InferContext* context_;
  std::vector<const ort::TensorInfo*> inputs_;
  std::vector<Shape> shapes_;
};

// Returns the type that the outputs of all of an op's tables have, if they agree. ONNX Runtime can be told of no type
// without a shape, so this is how it types the output of a node whose input has an unknown rank.
ort::ElementType common_type(const Op& op) {
  std::set<int64_t> types;
  for (const Table& table : linked_kernels().bundle.tables)
    if (table.op == op.name)
      for (const Tensor& output : table.outputs) types.insert(output.type);
  return types.size() == 1 ? ort::ElementType(*types.begin()) : ort::kAnyType;
}

// One op type serves every float type, so its inputs and its outputs are each one list. But a length stays on the host,
// so the list of inputs starts after it.
struct Definition : ort::CustomOp {
  Definition(const Runtime& runtime, const Op& op) : CustomOp{}, runtime(runtime), op(op) {
    version = ort::kVersion;
    GetName = [](auto* self) { return of(self).op.name.c_str(); };
    GetExecutionProviderType = [](auto*) -> const char* { return MIXQ_PROVIDER; };
    GetInputType = [](auto*, size_t) { return ort::kAnyType; };
    GetOutputType = [](auto* self, size_t) { return common_type(of(self).op); };
    GetInputTypeCount = [](auto* self) { return of(self).list_start() + 1; };
    GetOutputTypeCount = [](auto*) { return size_t{1}; };
    GetInputCharacteristic = [](auto* self, size_t i) {
      return i < of(self).list_start() ? ort::kRequired : ort::kVariadic;
    };
    GetOutputCharacteristic = [](auto*, size_t) { return ort::kVariadic; };
    GetInputMemoryType = [](auto* self, size_t i) {
      return of(self).op.takes_length && i == kLengthInput ? ort::kHostInput : ort::kProvidersMemory;
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](auto*) { return 1; };
    GetVariadicOutputHomogeneity = [](auto* self) { return int(of(self).op.outputs_share_a_type); };
    GetVariadicInputHomogeneity = [](auto*) { return 0; };
    CreateKernelV2 = [](auto* self, const void*, const ort::KernelInfo* info, void** kernel) {
      return of(self).runtime.guarded([&] { *kernel = new Kernel(of(self).runtime, of(self).op, info); });
    };
    KernelComputeV2 = [](void* self, ort::KernelContext* context) {
      const Kernel& kernel = *static_cast<Kernel*>(self);
      return kernel.runtime.guarded([&] { kernel.compute(context); });
    };
    KernelDestroy = [](void* self) { delete static_cast<Kernel*>(self); };
    InferOutputShapeFn = [](auto* self, ort::InferContext* context) {
      return of(self).runtime.guarded([&] { Inference(of(self).runtime, context).describe_outputs(of(self).op); });
    };
  }

  static const Definition& of(const ort::CustomOp* self) { return *static_cast<const Definition*>(self); }
  size_t list_start() const { return op.takes_length ? kLengthInput + 1 : 0; }

  const Runtime& runtime;
  const Op& op;
};

// A run serves one place in one model, so each of its inputs and outputs has one type. The model states their shapes.
struct RunDefinition : ort::CustomOp {
  RunDefinition(const Runtime& runtime, const Run& run) : CustomOp{}, runtime(runtime), run(run) {
    version = ort::kVersion;
    GetName = [](auto* self) { return of(self).run.name.c_str(); };
    GetExecutionProviderType = [](auto*) -> const char* { return MIXQ_PROVIDER; };
    GetInputType = [](auto* self, size_t i) { return ort::ElementType(of(self).run.types[i]); };
    GetOutputType = [](auto* self, size_t i) { return ort::ElementType(of(self).run.types[of(self).run.inputs + i]); };
    GetInputTypeCount = [](auto* self) { return of(self).run.inputs; };
    GetOutputTypeCount = [](auto* self) { return of(self).run.outputs; };
    GetInputCharacteristic = GetOutputCharacteristic = [](auto*, size_t) { return ort::kRequired; };
    GetInputMemoryType = [](auto* self, size_t i) {
      return of(self).run.is_length(i) ? ort::kHostInput : ort::kProvidersMemory;
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](auto*) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](auto*) { return 0; };
    CreateKernelV2 = [](auto* self, const void*, const ort::KernelInfo* info, void** kernel) {
      return of(self).runtime.guarded([&] { *kernel = new RunKernel(of(self).runtime, of(self).run, info); });
    };
    KernelComputeV2 = [](void* self, ort::KernelContext* context) {
      RunKernel& kernel = *static_cast<RunKernel*>(self);
      return kernel.runtime.guarded([&] { kernel.compute(context); });
    };
    KernelDestroy = [](void* self) { delete static_cast<RunKernel*>(self); };
  }

  static const RunDefinition& of(const ort::CustomOp* self) { return *static_cast<const RunDefinition*>(self); }

  const Runtime& runtime;
  const Run& run;
};

// The ops of the bundle are defined. A node of one that has no table here fails, and doesn't run as its slow function.
struct Registration {
  explicit Registration(const Runtime& given)
      : runtime(given), domain(runtime.get<ort::Domain*>(runtime.CreateCustomOpDomain, kDomain)) {
    for (const Op& op : linked_kernels().bundle.ops)
      runtime.check(runtime.CustomOpDomain_Add(domain, &definitions.emplace_back(runtime, op)));
    for (const Run& run : linked_kernels().bundle.runs)
      runtime.check(runtime.CustomOpDomain_Add(domain, &runs.emplace_back(runtime, run)));
  }

  const Runtime runtime;
  ort::Domain* domain;
  std::deque<Definition> definitions;
  std::deque<RunDefinition> runs;
};

// Returns the N of "1.N.M". A later major release counts as the newest.
uint32_t release_of(const char* version) {
  unsigned minor = 0;
  return std::sscanf(version, "1.%u", &minor) == 1 && minor < MIXQ_NEWEST_RELEASE ? minor : MIXQ_NEWEST_RELEASE;
}

}  // namespace

MIXQ_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  const char* version = base->GetVersionString();
  if (release_of(version) < ort::kVersion) {
    char message[120];
    std::snprintf(message, sizeof message, "the MixQ ops need ONNX Runtime 1.%u or later, and this is %s",
                  ort::kVersion, version);
    return reinterpret_cast<decltype(ort::Api::CreateStatus)>(base->GetApi(1)[0])(ort::kFail, message);
  }
  void* const* table = base->GetApi(ort::kVersion);
  const Runtime runtime(table, release_of(version));
  return runtime.guarded([&] {
    static std::mutex mutex;
    // A process may have two copies of ONNX Runtime, as with GenAI. A session may outlive static objects.
    static auto& registrations = *new std::map<const void*, Registration>;
    const std::lock_guard lock(mutex);
    const Registration& registration = registrations.try_emplace(table, runtime).first->second;
    runtime.check(runtime.AddCustomOpDomain(options, registration.domain));
  });
}

}  // namespace mixq
