// What a table says about one call: whether its shapes are right, its outputs' shapes, and its workspace.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "runtime/table.h"

namespace mixq {

// Before a model runs, a dimension may be negative, which means unknown.
struct Shape {
  // Throws if the rank is past the limit.
  static Shape of(const int64_t* dims, size_t rank);

  size_t rank;
  int64_t dims[kMostRank];
};

// The inputs that no launch still running can be writing, so that kernels may read them early. The numbers are those of
// launch/expressions.py.
enum Settled : int64_t { kNoInput, kStored, kAllButFirst };

struct Call {
  Shape shapes[kMostTensors];        // of the inputs
  uint64_t addresses[kMostTensors];  // of the inputs, then the outputs
  uint64_t workspace;
  void* stream;
  Settled settled = kNoInput;
};

using Registers = std::array<int64_t, kMostRegisters>;

// Runs the instructions. The call's ranks must be the table's.
void evaluate(const Code& code, const Table& table, const Call& call, int multiprocessors, Registers& registers);

// The sizes of one call, from its shapes alone.
class Sizes {
 public:
  // Throws if the shapes don't belong together, or are past the kernels' limit.
  Sizes(const Table& table, const Call& call);

  // Takes each input's largest shape. Those need not belong together.
  static int64_t most_workspace_bytes(const Table& table, const Call& largest);

  int64_t rows() const { return registers_[table_.rows]; }
  int64_t workspace_bytes() const { return registers_[table_.workspace_bytes]; }
  int64_t end_of(const Bound& bound) const { return registers_[bound.end]; }
  Shape shape_of(const Tensor& tensor) const;

 private:
  struct Unchecked {};
  Sizes(const Table& table, const Call& call, Unchecked);

  const Table& table_;
  const Shape& first_;
  Registers registers_;
};

// Returns the value of a node's attribute in the table's form, or nothing if the node lacks it.
using AttributeReader = std::function<std::optional<int64_t>(const Attribute&)>;

int64_t bits_of(float value);

// Lists the tables for nodes of this op type and these attributes. They differ in their stored tensors' shapes.
std::vector<const Table*> tables_for(const Bundle& bundle, std::string_view op, const AttributeReader& read);

// Returns whether a shape has every dimension that the table fixes for this input.
bool fits(const Table& table, size_t input, const Shape& shape);

// Returns the table that fits a call's shapes. If none does it returns the closest, for which Sizes names the fault.
const Table& best_fit(const std::vector<const Table*>& tables, const Call& call);

// Where a dimension of an output comes from, for hosts that infer shapes before any call.
struct Origin {
  std::optional<int64_t> constant;
  size_t input, axis;
};

// Whether each of an output's dimensions is a constant or an input's, and not computed.
bool has_origins(const Table& table, const Tensor& output);
std::vector<Origin> origins(const Table& table, const Tensor& output, size_t first_rank);

}  // namespace mixq
