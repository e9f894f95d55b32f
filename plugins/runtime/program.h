// A table's kernels, loaded on one GPU. Every launch in the project is prepared here.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "runtime/driver.h"
#include "runtime/evaluate.h"

namespace mixq {

// Returns whether an environment variable is 0.
bool is_turned_off(const char* variable);

// One launch of one call, with all that the driver needs.
struct Prepared {
  void clear_words(cuda::Handle stream) const;

  // Clears the words, if it has any, and launches the kernel. Its context must be current.
  void start(cuda::Handle stream) const;

  const Launch* launch;
  cuda::Handle function;
  unsigned across, down, cluster;
  uint64_t zeroed;
  bool overlaps;  // whether it may start while the launch before it finishes
  alignas(64) char argument[kMostArgumentBytes];
};

// A CUDA context and its GPU.
class Gpu {
 public:
  // Holds the primary context of the GPU with this number. With none, takes this thread's context, or else GPU 0.
  explicit Gpu(std::optional<int> number);
  Gpu(const Gpu&) = delete;
  ~Gpu();

  cuda::Handle context = nullptr;
  int capability, multiprocessors, most_shared_bytes;

 private:
  int device_ = 0;
  bool retained_ = false;
};

// A bundle, and those of its images that are loaded. Programs share an image, and the last one unloads it.
class Kernels {
 public:
  explicit Kernels(std::string_view bytes) : bundle(bytes) {}

  std::shared_ptr<void> module(const std::shared_ptr<const Gpu>& gpu, size_t image);

  const Bundle bundle;

 private:
  std::mutex mutex_;
  std::map<std::pair<cuda::Handle, size_t>, std::weak_ptr<void>> modules_;
};

class Program {
 public:
  // Loads every kernel that the table has for the GPU, and throws if it has none.
  Program(Kernels& kernels, const Table& table, std::optional<int> gpu_number);

  // Never compiles, allocates or waits, and may be called from several threads at once.
  void run(const Call& call, const Sizes& sizes) const;

  // Hands over the launches that `run` would make, in order. `rows` are those of the call's Sizes.
  void prepare(const Call& call, int64_t rows, const std::function<void(const Prepared&)>& take) const;

  // Waits for the stream, and throws if a value is past one of the table's bounds. A stream that is being captured has
  // no values yet, and is not checked.
  void check_bounds(const Call& call, const Sizes& sizes) const;

  cuda::Handle context() const { return gpu_->context; }

  const Table& table;

 private:
  std::shared_ptr<const Gpu> gpu_;
  const Variant& variant_;
  bool overlap_;
  std::vector<std::shared_ptr<void>> modules_;
  std::vector<std::vector<cuda::Handle>> functions_;  // by range, then by launch
};

}  // namespace mixq
