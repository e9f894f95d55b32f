// A run of nodes as one call. The values that stay inside it share one block of memory with the nodes' workspaces.
//
// A small call takes the GPU less time than the driver needs to update its launches. So those values get room for a
// round number of rows, and layers are launched for all of them. Calls of nearly the same size then differ in few
// launches.
#pragma once

#include "runtime/graphs.h"

namespace mixq {

// A run's kernels, loaded on one GPU, and what its calls leave for the next.
class RunProgram {
 public:
  RunProgram(Kernels& kernels, const Run& run, std::optional<int> gpu_number);
  ~RunProgram();

  // Gives an input that is the same in every call. Those come before the first call.
  void fix_input(size_t number, const Shape& shape, uint64_t address) { fixed_[number] = {shape, address}; }

 private:
  friend class RunCall;

  struct Value {
    Shape shape;
    uint64_t address;  // of a value inside the run, its offset in the block
  };

  struct PlacedStep {
    int64_t rows;
    bool has_spare_rows;
    uint64_t workspace;  // its offset in the block
  };

  // The state of one stream's calls. A graph runs once at a time, so streams that shared it would wait for each other.
  struct Lane {
    std::mutex mutex;
    cuda::Handle stream = nullptr;  // the last that was given it
    bool is_laid_out = false;       // for the inputs' present shapes
    uint64_t bytes = 0;
    int64_t round_rows = 0;  // the most that a step has been given room for, or 0
    std::vector<Value> values;
    std::vector<PlacedStep> steps;
    Graphs graphs;
  };

  Lane& lane_for(cuda::Handle stream);

  const Run& run_;
  const bool uses_graphs_;
  std::map<size_t, Program> programs_;  // by table
  std::vector<const Program*> steps_;
  std::vector<bool> takes_spare_rows_, needs_only_first_;  // by step
  std::vector<size_t> last_steps_;                         // that need each value
  std::vector<Value> fixed_;
  std::mutex mutex_;
  std::list<Lane> lanes_;  // the last used first
};

// One call, whose functions are called in this order. Several threads may each make one at once.
class RunCall {
 public:
  using BoundsCheck = void(const void* step, const Program&, const Call&, const Sizes&);

  RunCall(RunProgram& program, cuda::Handle stream);

  void set_input(size_t number, const Shape& shape, uint64_t address);

  // Returns the bytes of the block. Throws if any node's shapes don't belong together.
  uint64_t lay_out();

  const Shape& output_shape(size_t number) const { return lane_.values[run_.inputs + number].shape; }
  void set_output(size_t number, uint64_t address) { lane_.values[run_.inputs + number].address = address; }

  // Passes on each step whose table has bounds. Those are always on the run's inputs.
  void check_bounds(BoundsCheck& check) const;

  // The block may have any address. While the stream is being captured, the launches go to it one by one.
  void launch(uint64_t block);

 private:
  uint64_t alignment() const;
  void describe(size_t step, uint64_t block, Call& call) const;

  const RunProgram& program_;
  const Run& run_;
  cuda::Handle stream_;
  RunProgram::Lane& lane_;
  const std::lock_guard<std::mutex> lock_;
};

}  // namespace mixq
