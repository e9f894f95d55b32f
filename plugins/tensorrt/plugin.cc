// The TensorRT plugin for programs without Python: an IPluginV3 over the core, with one engine's kernels linked in.
//
// It avoids IPluginRegistry, which differs between TensorRT and TensorRT-RTX, so one library loads in both.
#include <NvInferRuntime.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

#include "runtime/linked.h"
#include "tensorrt/release.h"

// The Itanium ABI's call that runs and withdraws a library's exit handlers, and the name that it has for this library.
extern "C" void __cxa_finalize(void*);
extern "C" __attribute__((visibility("hidden"))) void* __dso_handle;

namespace mixq {
namespace {

using namespace nvinfer1;

constexpr char kTableField[] = "table";

// Inside an If or a loop, an extra INT32 output takes the place of the workspace. scratch.py says why.
enum class Form { kWorkspace, kScratchOutput };

const char* version_of(const std::string& op, Form form) {
  const std::vector<Op>& ops = linked_kernels().bundle.ops;
  const auto known = std::find_if(ops.begin(), ops.end(), [&](const Op& each) { return each.name == op; });
  return form == Form::kWorkspace ? known->version.c_str() : "1-scratch";
}

std::atomic<ILoggerFinder*> logger_finder;  // null unless its TensorRT is known to suit the headers
std::atomic<Release> loaded_by{kHeaders};

// Returns the result of the work. If that throws, logs the reason and returns `failure`.
template <typename Result, typename Work>
Result guarded(Result failure, Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    ILoggerFinder* finder = logger_finder;
    if (ILogger* logger = finder ? finder->findLogger() : nullptr)
      logger->log(ILogger::Severity::kERROR, error.what());
    else
      std::fprintf(stderr, "MixQ: %s\n", error.what());
    return failure;
  }
}

const Bundle& bundle() { return linked_kernels().bundle; }

DataType type_of(const Tensor& tensor) {
  static const std::map<int64_t, DataType> by_onnx_number = {
      {1, DataType::kFLOAT}, {3, DataType::kINT8},  {6, DataType::kINT32}, {7, DataType::kINT64},
      {10, DataType::kHALF}, {16, DataType::kBF16}, {17, DataType::kFP8}};
  return by_onnx_number.at(tensor.type);
}

Shape shape_of(const Dims& dims) { return Shape::of(dims.d, dims.nbDims); }

Shape shape_of(const DimsExprs& dims) {
  Shape shape{size_t(dims.nbDims), {}};
  for (size_t i = 0; i < shape.rank; i++) shape.dims[i] = dims.d[i]->isConstant() ? dims.d[i]->getConstantValue() : -1;
  return shape;
}

// Returns the scratch output's length, which is never 0, as a TensorRT expression of the inputs' dimensions.
const IDimensionExpr* scratch_length(const Table& table, const DimsExprs* inputs, IExprBuilder& builder) {
  using To = DimensionOperation;
  static const std::map<Operation, To> operations = {
      {Operation::kAdd, To::kSUM},          {Operation::kSubtract, To::kSUB}, {Operation::kMultiply, To::kPROD},
      {Operation::kDivide, To::kFLOOR_DIV}, {Operation::kMinimum, To::kMIN},  {Operation::kMaximum, To::kMAX},
      {Operation::kLess, To::kLESS}};
  using Value = const IDimensionExpr*;
  auto apply = [&](To operation, Value a, Value b) { return builder.operation(operation, *a, *b); };
  const Value zero = builder.constant(0), one = builder.constant(1);

  std::vector<Value> registers;
  auto translated = [&](const Instruction& step) -> Value {
    switch (step.operation) {
      case Operation::kConstant:
        return builder.constant(step.a);
      case Operation::kDimension: {
        const DimsExprs& dims = inputs[step.a];
        return dims.nbDims == 0 ? zero : dims.d[table.inputs[step.a].has_rows ? dims.nbDims - 1 : step.b];
      }
      case Operation::kRows: {
        Value rows = one;
        for (int32_t axis = 0; axis + 1 < inputs[0].nbDims; axis++) rows = apply(To::kPROD, rows, inputs[0].d[axis]);
        return rows;
      }
      case Operation::kSelect: {  // TensorRT's expressions can't choose, so this is a sum of products.
        const Value fails = apply(To::kEQUAL, registers[step.a], zero), holds = apply(To::kSUB, one, fails);
        return apply(To::kSUM, apply(To::kPROD, holds, registers[step.b]), apply(To::kPROD, fails, registers[step.c]));
      }
      default:
        return apply(operations.at(step.operation), registers[step.a], registers[step.b]);
    }
  };
  for (size_t i = 0; i <= table.workspace_bytes; i++) registers.push_back(translated(table.code[i]));
  return apply(To::kMAX, apply(To::kCEIL_DIV, registers.back(), builder.constant(sizeof(int32_t))), one);
}

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  // The tables are all that have the node's attributes. The shapes of its weights then choose among them.
  Plugin(std::vector<const Table*> tables, Form form, bool from_engine)
      : tables_(std::move(tables)), table_(tables_.at(0)), form_(form), from_engine_(from_engine) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    return guarded<IPluginV3*>(nullptr, [&] { return twin().release(); });
  }

  const char* getPluginName() const noexcept override { return table_->op.c_str(); }
  const char* getPluginVersion() const noexcept override { return version_of(table_->op, form_); }
  const char* getPluginNamespace() const noexcept override { return bundle().name.c_str(); }
  int32_t getNbOutputs() const noexcept override { return table_->outputs.size() + (has_scratch() ? 1 : 0); }

  int32_t getOutputDataTypes(DataType* types, int32_t count, const DataType*, int32_t) const noexcept override {
    for (int32_t i = 0; i < count; i++) types[i] = output_type(i);
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t, IExprBuilder& builder) noexcept override {
    return guarded(1, [&] {
      table_ = &best_fit(tables_, call_of(input_count, [&](size_t i) { return shape_of(inputs[i]); }));
      for (size_t i = 0; i < table_->outputs.size(); i++) {
        outputs[i].nbDims = 0;
        for (const Origin& origin : origins(*table_, table_->outputs.at(i), inputs[0].nbDims))
          outputs[i].d[outputs[i].nbDims++] =
              origin.constant ? builder.constant(*origin.constant) : inputs[origin.input].d[origin.axis];
      }
      if (has_scratch()) {
        DimsExprs& scratch = outputs[table_->outputs.size()];
        scratch.nbDims = 1, scratch.d[0] = scratch_length(*table_, inputs, builder);
      }
      return 0;
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t input_count,
                                 int32_t) noexcept override {
    return guarded(false, [&] {
      const DataType type =
          position < input_count ? type_of(table_->inputs.at(position)) : output_type(position - input_count);
      return tensors[position].desc.format == TensorFormat::kLINEAR && tensors[position].desc.type == type;
    });
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t count, const DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    return guarded(1, [&] {
      const Call call = largest(inputs, count);
      table_ = &best_fit(tables_, call);
      Sizes::most_workspace_bytes(*table_, call);  // It refuses sizes past the kernels' limit.
      return 0;
    });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t count, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    return guarded<size_t>(0, [&] {
      const Call call = largest(inputs, count);
      return has_scratch() ? 0 : Sizes::most_workspace_bytes(best_fit(tables_, call), call);
    });
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override {
    number_ = table_ - bundle().tables.data();
    return &fields_;
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
    return guarded<IPluginV3*>(nullptr, [&] {
      std::unique_ptr<Plugin> attached = twin();
      if (from_engine_) attached->load();  // A builder may have no GPU.
      return attached.release();
    });
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t count, const PluginTensorDesc*,
                        int32_t) noexcept override {
    return guarded(1, [&] {
      table_ = &best_fit(tables_, call_of(count, [&](size_t i) { return shape_of(inputs[i].dims); }));
      load();
      return 0;
    });
  }

  int32_t enqueue(const PluginTensorDesc* described, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return guarded(1, [&] {
      if (!program_) throw Error(table_->op + " was run before TensorRT gave it its shapes");
      const size_t count = table_->inputs.size();
      Call call = call_of(count, [&](size_t i) { return shape_of(described[i].dims); });
      for (size_t i = 0; i < count + table_->outputs.size(); i++)
        call.addresses[i] = reinterpret_cast<uint64_t>(i < count ? inputs[i] : outputs[i - count]);
      call.workspace = reinterpret_cast<uint64_t>(has_scratch() ? outputs[table_->outputs.size()] : workspace);
      call.stream = stream;
      program_->run(call, Sizes(*table_, call));
      return 0;
    });
  }

 private:
  bool has_scratch() const { return form_ == Form::kScratchOutput; }

  DataType output_type(size_t output) const {
    return output < table_->outputs.size() ? type_of(table_->outputs[output]) : DataType::kINT32;
  }

  std::unique_ptr<Plugin> twin() const {
    auto made = std::make_unique<Plugin>(tables_, form_, from_engine_);
    made->table_ = table_;
    return made;
  }

  void load() {
    if (!program_ || &program_->table != table_) program_.emplace(linked_kernels(), *table_, std::nullopt);
  }

  template <typename ShapeOf>
  Call call_of(size_t input_count, ShapeOf shape_of_input) const {
    if (input_count != table_->inputs.size())
      throw Error("a " + table_->op + " takes " + std::to_string(table_->inputs.size()) + " inputs");
    Call call;
    for (size_t i = 0; i < input_count; i++) call.shapes[i] = shape_of_input(i);
    return call;
  }

  Call largest(const DynamicPluginTensorDesc* inputs, size_t count) const {
    return call_of(count, [&](size_t i) {
      const Shape shape = shape_of(inputs[i].max);
      if (std::any_of(shape.dims, shape.dims + shape.rank, [](int64_t size) { return size < 0; }))
        throw Error("TensorRT knows no upper bound for the input of a " + table_->op);
      return shape;
    });
  }

  const std::vector<const Table*> tables_;
  const Table* table_;
  const Form form_;
  const bool from_engine_;
  std::optional<Program> program_;

  // An engine stores only the table's number. The namespace is a digest of the tables, so no other library is asked.
  int64_t number_ = 0;
  const PluginField field_{kTableField, &number_, PluginFieldType::kINT64, 1};
  const PluginFieldCollection fields_{1, &field_};
};

std::optional<int64_t> field_value(const PluginFieldCollection& fields, const std::string& name) {
  for (int32_t i = 0; i < fields.nbFields; i++) {
    const PluginField& field = fields.fields[i];
    if (name != field.name || !field.data) continue;
    int64_t bits = 0;  // Every CUDA host is little-endian.
    std::memcpy(&bits, field.data, field.type == PluginFieldType::kINT64 ? 8 : 4);
    return bits;
  }
  return std::nullopt;
}

class Creator final : public IPluginCreatorV3One {
 public:
  Creator(const Table& example, Form form) : op_(example.op), form_(form) {
    for (const Attribute& attribute : example.attributes)
      names_.emplace_back(attribute.name.c_str(), nullptr,
                          attribute.is_float ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT64, 1);
    collection_ = {int32_t(names_.size()), names_.data()};
  }

  IPluginV3* createPlugin(const char* name, const PluginFieldCollection* fields, TensorRTPhase) noexcept override {
    return guarded<IPluginV3*>(nullptr, [&] {
      if (const auto number = field_value(*fields, kTableField))
        return new Plugin({&bundle().tables.at(*number)}, form_, true);
      auto tables = tables_for(bundle(), op_, [&](const Attribute& which) { return field_value(*fields, which.name); });
      if (tables.empty()) throw Error("this plugin library has no kernel for the " + op_ + " '" + name + "'");
      return new Plugin(std::move(tables), form_, false);
    });
  }

  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return op_.c_str(); }
  const char* getPluginVersion() const noexcept override { return version_of(op_, form_); }
  const char* getPluginNamespace() const noexcept override { return bundle().name.c_str(); }

 private:
  const std::string& op_;
  const Form form_;
  std::vector<PluginField> names_;
  PluginFieldCollection collection_;
};

struct Creators {
  Creators() {
    for (const Table& table : bundle().tables)
      for (const Form form : {Form::kWorkspace, Form::kScratchOutput})
        if (const auto [place, is_new] = by_op.try_emplace({table.op, form}, table, form); is_new)
          listed.push_back(&place->second);
  }

  std::map<std::pair<std::string, Form>, Creator> by_op;
  std::vector<IPluginCreatorInterface*> listed;
};

// TensorRT loads a copy of this library for each engine that it deserializes, so a copy must leave nothing behind when
// it is unloaded. But at the program's exit nothing is freed, since engines and the registry may outlive static
// objects.
Creators* creators = nullptr;
bool exiting = false;

// An exit destroys static objects first, and unloading calls the function below first.
struct ExitWatch {
  ~ExitWatch() { exiting = true; }
} exit_watch;

__attribute__((destructor)) void free_when_unloaded() {
  if (exiting) return;
  if (creators) {
    delete creators;
    delete &linked_kernels();
  }
  __cxa_finalize(&__dso_handle);
}

}  // namespace

MIXQ_EXPORT void setLoggerFinder(ILoggerFinder* finder) {
  const std::optional<Release> release = finder ? release_of(*finder) : std::nullopt;
  loaded_by = release.value_or(kHeaders);
  logger_finder = release && release->interface() == kHeaders.interface() ? finder : nullptr;
}

MIXQ_EXPORT IPluginCreatorInterface* const* getCreators(int32_t& count) {
  count = 0;
  return guarded<IPluginCreatorInterface* const*>(nullptr, [&] {
    if (const Release release = loaded_by; release.interface() != kHeaders.interface())
      throw Error("this plugin library was compiled with the headers of " + kHeaders.name() + ", but " +
                  release.name() + " is loading it: run `mixq build` with that release and its headers");
    static Creators* const made = creators = new Creators;
    count = made->listed.size();
    return made->listed.data();
  });
}

}  // namespace mixq
