#include "runtime/run.h"

namespace mixq {
namespace {

constexpr size_t kMostLanes = 8;  // Further streams share them.
constexpr uint64_t kAlignment = 256;
constexpr uint64_t kMostBytes = uint64_t{1} << 48;  // more than any GPU has, and few enough to add up

// Up to 16 rows are a step of decoding, whose size repeats. Over 1,024 keep the GPU busy while the host works.
constexpr int64_t kFewestRoundRows = 32, kMostRoundRows = 1024, kRowsOfTile = 64;
constexpr uint64_t kMostRoundBytes = 4 << 20;
constexpr uint64_t kRoundAlignment = 1 << 20;  // The arena moves the block a little whenever other tensors change size.

uint64_t aligned(uint64_t bytes, uint64_t alignment = kAlignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

bool gets_rounded(int64_t rows) { return rows > kFewestRoundRows / 2 && rows <= kMostRoundRows; }

// The result is never past the next power of 2, so it keeps the rows' tactic.
int64_t rounded_rows(int64_t rows) {
  return gets_rounded(rows) ? aligned(rows, rows > kFewestRoundRows ? kRowsOfTile : kFewestRoundRows) : rows;
}

// A small part of the block grows to a power of 2, so that the parts after it seldom move.
uint64_t rounded_bytes(uint64_t bytes) {
  uint64_t power = kAlignment;
  while (power < bytes && power < kMostRoundBytes) power *= 2;
  return std::max(power, aligned(bytes));
}

// Returns a matrix with a shape's last axis, and room for its rows.
Shape with_spare_rows(const Table& table, const Shape& shape) {
  int64_t rows = 1;
  for (size_t axis = 0; axis + 1 < shape.rank; axis++)
    if (__builtin_mul_overflow(rows, shape.dims[axis], &rows)) throw Error(table.limit);
  return {2, {rounded_rows(rows), shape.dims[shape.rank - 1]}};
}

// Returns whether a step may be launched for spare rows, since every tensor that has its rows lies in the block.
bool takes_spare_rows(const Run& run, const Step& step, const Table& table) {
  const size_t inputs = table.inputs.size();
  for (size_t i = 0; i < step.values.size(); i++) {
    const Tensor& tensor = i < inputs ? table.inputs[i] : table.outputs[i - inputs];
    if (tensor.has_rows && step.values[i] < run.inputs + run.outputs) return false;
  }
  return table.takes_spare_rows;
}

// Returns whether a step reads nothing that the step before it writes, unless as its first input.
bool needs_only_first(const Step& step, const Step& before, size_t inputs_before) {
  return std::find_first_of(step.values.begin() + 1, step.values.end(), before.values.begin() + inputs_before,
                            before.values.end()) == step.values.end();
}

// Returns the size of an element of one of ONNX's types.
uint64_t item_bytes(int64_t type) {
  enum { kFloat = 1, kUint16 = 4, kInt16, kInt32, kInt64, kHalf = 10, kDouble, kUint32, kUint64, kBfloat = 16 };
  if (type == kInt64 || type == kUint64 || type == kDouble) return 8;
  if (type == kFloat || type == kInt32 || type == kUint32) return 4;
  return type == kHalf || type == kBfloat || type == kInt16 || type == kUint16 ? 2 : 1;
}

uint64_t bytes_of(const Table& table, const Tensor& tensor, const Shape& shape) {
  uint64_t bytes = item_bytes(tensor.type);
  for (size_t axis = 0; axis < shape.rank; axis++)
    if (__builtin_mul_overflow(bytes, shape.dims[axis], &bytes) || bytes > kMostBytes) throw Error(table.limit);
  return bytes;
}

// Hands out the parts of a block. Each takes the first gap that fits it, and keeps that until its last step is over.
class Block {
 public:
  uint64_t take(uint64_t bytes, size_t last_step) {
    if (bytes == 0) return 0;
    bytes = rounded_bytes(bytes);
    uint64_t start = 0;
    auto next = taken_.begin();
    for (; next != taken_.end() && next->start - start < bytes; ++next) start = next->end;
    end = std::max(end, taken_.insert(next, {start, start + bytes, last_step})->end);
    return start;
  }

  void finish(size_t step) {
    auto is_over = [&](const Part& part) { return part.last_step <= step; };
    taken_.erase(std::remove_if(taken_.begin(), taken_.end(), is_over), taken_.end());
  }

  uint64_t end = 0;

 private:
  struct Part {
    uint64_t start, end;
    size_t last_step;
  };

  std::vector<Part> taken_;  // in the order of their starts
};

}  // namespace

RunProgram::RunProgram(Kernels& kernels, const Run& run, std::optional<int> gpu_number)
    : run_(run), uses_graphs_(!is_turned_off("MIXQ_GRAPHS")), last_steps_(run.types.size()), fixed_(run.types.size()) {
  for (const Step& step : run.steps) {
    for (size_t value : step.values) last_steps_[value] = steps_.size();
    const Table& table = kernels.bundle.tables[step.table];
    needs_only_first_.push_back(!steps_.empty() &&
                                needs_only_first(step, (&step)[-1], steps_.back()->table.inputs.size()));
    steps_.push_back(&programs_.try_emplace(step.table, kernels, table, gpu_number).first->second);
    takes_spare_rows_.push_back(takes_spare_rows(run, step, table));
  }
}

RunProgram::~RunProgram() {
  const cuda::InContext scope(steps_[0]->context());
  lanes_.clear();
}

RunProgram::Lane& RunProgram::lane_for(cuda::Handle stream) {
  const std::lock_guard lock(mutex_);
  auto lane = std::find_if(lanes_.begin(), lanes_.end(), [&](const Lane& each) { return each.stream == stream; });
  if (lane == lanes_.end()) {
    if (lanes_.size() < kMostLanes) lanes_.emplace_back();
    (lane = std::prev(lanes_.end()))->stream = stream;
  }
  lanes_.splice(lanes_.begin(), lanes_, lane);
  return *lane;
}

RunCall::RunCall(RunProgram& program, cuda::Handle stream)
    : program_(program), run_(program.run_), stream_(stream), lane_(program.lane_for(stream)), lock_(lane_.mutex) {
  if (!lane_.values.empty()) return;
  lane_.steps.resize(run_.steps.size());
  lane_.values = program.fixed_;
}

void RunCall::set_input(size_t number, const Shape& shape, uint64_t address) {
  const Shape& last = lane_.values[number].shape;
  if (!std::equal(shape.dims, shape.dims + shape.rank, last.dims, last.dims + last.rank)) lane_.is_laid_out = false;
  lane_.values[number] = {shape, address};
}

uint64_t RunCall::lay_out() {
  if (lane_.is_laid_out) return lane_.bytes;
  Block block;
  Call call;
  lane_.round_rows = 0;
  for (size_t step = 0; step < run_.steps.size(); step++) {
    const Table& table = program_.steps_[step]->table;
    describe(step, 0, call);
    const Sizes sizes(table, call);
    for (size_t i = 0; i < table.outputs.size(); i++) {
      const size_t number = run_.steps[step].values[table.inputs.size() + i];
      RunProgram::Value& value = lane_.values[number];
      value.shape = sizes.shape_of(table.outputs[i]);
      if (number < run_.inputs + run_.outputs) continue;
      const uint64_t bytes = bytes_of(table, table.outputs[i], with_spare_rows(table, value.shape));
      value.address = block.take(bytes, program_.last_steps_[number]);
    }
    const bool has_spare_rows = program_.takes_spare_rows_[step] && gets_rounded(sizes.rows());
    int64_t workspace_bytes = sizes.workspace_bytes();
    if (has_spare_rows) {
      lane_.round_rows = std::max(lane_.round_rows, rounded_rows(sizes.rows()));
      call.shapes[0] = with_spare_rows(table, call.shapes[0]);
      workspace_bytes = Sizes::most_workspace_bytes(table, call);
    }
    lane_.steps[step] = {sizes.rows(), has_spare_rows, block.take(workspace_bytes, step)};
    block.finish(step);
  }
  lane_.is_laid_out = true;
  return lane_.bytes = block.end + alignment();
}

void RunCall::check_bounds(BoundsCheck& check) const {
  for (size_t step = 0; step < run_.steps.size(); step++) {
    const Program& program = *program_.steps_[step];
    if (program.table.bounds.empty()) continue;
    Call call;
    describe(step, 0, call);
    check(&lane_.steps[step], program, call, Sizes(program.table, call));
  }
}

void RunCall::launch(uint64_t block) {
  const cuda::InContext scope(program_.steps_[0]->context());
  const bool as_graphs = program_.uses_graphs_ && !cuda::is_capturing(stream_);
  const std::function take = [&](const Prepared& launch) {
    as_graphs ? lane_.graphs.add(launch) : launch.start(stream_);
  };
  lane_.graphs.begin(stream_, lane_.round_rows);
  Call call;
  for (size_t step = 0; step < run_.steps.size(); step++) {
    const Program& program = *program_.steps_[step];
    const RunProgram::PlacedStep& placed = lane_.steps[step];
    describe(step, aligned(block, alignment()), call);
    if (as_graphs && placed.has_spare_rows) call.shapes[0] = with_spare_rows(program.table, call.shapes[0]);
    program.prepare(call, placed.rows, take);
  }
  lane_.graphs.flush();
}

uint64_t RunCall::alignment() const { return lane_.round_rows ? kRoundAlignment : kAlignment; }

void RunCall::describe(size_t step, uint64_t block, Call& call) const {
  const std::vector<size_t>& numbers = run_.steps[step].values;
  for (size_t i = 0; i < numbers.size(); i++) {
    const RunProgram::Value& value = lane_.values[numbers[i]];
    call.shapes[i] = value.shape;
    call.addresses[i] = value.address + (numbers[i] >= run_.inputs + run_.outputs ? block : 0);
  }
  call.workspace = block + lane_.steps[step].workspace, call.stream = stream_;
  // No node makes another's stored tensors. A launch starts only when all but the one before it have finished.
  call.settled = program_.needs_only_first_[step] && lane_.steps[step - 1].rows > 0 ? kAllButFirst : kStored;
}

}  // namespace mixq
