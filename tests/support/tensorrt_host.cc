// Takes the C++ plugin through the calls that TensorRT makes, from the builder to `enqueue`, with no TensorRT library.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;

template <typename Interface>
Interface& part(IPluginV3& plugin, PluginCapabilityType type) {
  return *static_cast<Interface*>(plugin.getCapabilityInterface(type));
}

namespace {

struct Log final : ILogger {
  void log(Severity, const char* message) noexcept override { last = message; }
  std::string last;
} logged;

struct Finder final : ILoggerFinder {
  ILogger* findLogger() override { return &logged; }
} finder;

int32_t claimed_version;

IPluginCreatorInterface* const* creators_of(void* library, int32_t& count) {
  return reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(dlsym(library, "getCreators"))(count);
}

}  // namespace

extern "C" int32_t getInferLibVersion() noexcept { return claimed_version; }

// Loads the library as that version of TensorRT would, asks for a plugin with no attributes, and unloads it.
// Returns what the plugin logged, or null if the library gave no creators.
extern "C" const char* provoke_error(const char* path, int32_t version) {
  claimed_version = version, logged.last.clear();
  void* library = dlopen(path, RTLD_NOW);
  reinterpret_cast<void (*)(ILoggerFinder*)>(dlsym(library, "setLoggerFinder"))(&finder);
  int32_t count = 0;
  auto* const* creators = creators_of(library, count);
  const PluginFieldCollection none{0, nullptr};
  if (count > 0) static_cast<IPluginCreatorV3One*>(creators[0])->createPlugin("layer", &none, TensorRTPhase::kBUILD);
  dlclose(library);
  return count > 0 ? logged.last.c_str() : nullptr;
}

// Each tensor is its type, its rank and eight dimensions. The inputs come first, then the outputs.
struct Described {
  int64_t type, rank, dims[8];
};

// Returns 0, or the number of the step that failed.
extern "C" int run_plugin(const char* path, const char* op, const char* version, const int64_t* attributes,
                          const Described* tensors, int inputs, int outputs, void** addresses, void* workspace,
                          size_t* workspace_bytes) {
  void* library = dlopen(path, RTLD_NOW);
  int32_t count = 0;
  auto* const* creators = creators_of(library, count);
  IPluginCreatorV3One* creator = nullptr;
  for (int32_t i = 0; i < count; i++)
    if (auto* each = static_cast<IPluginCreatorV3One*>(creators[i]);
        each->getPluginName() == std::string(op) && each->getPluginVersion() == std::string(version))
      creator = each;
  if (!creator) return 1;

  const PluginFieldCollection& names = *creator->getFieldNames();
  std::vector<PluginField> fields(names.fields, names.fields + names.nbFields);
  for (PluginField& field : fields) field.data = attributes++;
  const PluginFieldCollection given{names.nbFields, fields.data()};
  std::unique_ptr<IPluginV3> made(creator->createPlugin("layer", &given, TensorRTPhase::kBUILD));
  if (!made) return 2;
  made.reset(made->clone());

  std::vector<DynamicPluginTensorDesc> dynamic(inputs + outputs);
  std::vector<PluginTensorDesc> plain;
  for (DynamicPluginTensorDesc& tensor : dynamic) {
    tensor.desc.type = DataType(tensors->type), tensor.desc.format = TensorFormat::kLINEAR;
    tensor.desc.dims.nbDims = tensors->rank;
    std::copy_n(tensors++->dims, 8, tensor.desc.dims.d);
    tensor.min = tensor.opt = tensor.max = tensor.desc.dims;
    plain.push_back(tensor.desc);
  }
  auto& building = part<IPluginV3OneBuild>(*made, PluginCapabilityType::kBUILD);
  if (building.getNbOutputs() != outputs) return 3;
  for (int i = 0; i < inputs + outputs; i++)
    if (!building.supportsFormatCombination(i, dynamic.data(), inputs, outputs)) return 3;
  if (building.configurePlugin(dynamic.data(), inputs, &dynamic[inputs], outputs)) return 4;
  *workspace_bytes = building.getWorkspaceSize(dynamic.data(), inputs, &dynamic[inputs], outputs);

  const auto* stored = part<IPluginV3OneRuntime>(*made, PluginCapabilityType::kRUNTIME).getFieldsToSerialize();
  const std::unique_ptr<IPluginV3> loaded(creator->createPlugin("layer", stored, TensorRTPhase::kRUNTIME));
  made.reset(part<IPluginV3OneRuntime>(*loaded, PluginCapabilityType::kRUNTIME).attachToContext(nullptr));
  if (!made) return 5;
  auto& running = part<IPluginV3OneRuntime>(*made, PluginCapabilityType::kRUNTIME);
  if (running.onShapeChange(plain.data(), inputs, &plain[inputs], outputs)) return 6;
  return running.enqueue(plain.data(), &plain[inputs], addresses, addresses + inputs, workspace, nullptr) ? 7 : 0;
}
