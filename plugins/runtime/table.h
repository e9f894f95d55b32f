// Launch tables: all that the core knows about a MixQ node. plugins/launch/table.py writes them.
//
// Whatever changes from call to call is the number of a register, which a short list of instructions computes from the
// call's shapes and addresses.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#ifdef _WIN32
#define MIXQ_EXPORT extern "C" __declspec(dllexport)
#else
#define MIXQ_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace mixq {

// Every failure of the core. The message is meant for the user.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// These limits let a call keep all its state on the stack.
constexpr size_t kMostRegisters = 512, kMostTensors = 48, kMostRank = 8, kMostArgumentBytes = 1024, kMostMapRank = 4;
constexpr size_t kMapBytes = 128;

// The numbers are those of `Operation` in launch/expressions.py.
enum class Operation : int64_t {
  kConstant,   // a
  kDimension,  // axis b of input a, counted after any leading dimensions
  kRows,       // the product of the first input's leading dimensions
  kAddress,    // of tensor a, where the outputs follow the inputs
  kWorkspace,
  kMultiprocessors,
  kSettled,
  kAdd,  // From here on, the operands are earlier registers.
  kSubtract,
  kMultiply,
  kDivide,
  kMinimum,
  kMaximum,
  kLess,
  kSelect,  // b if a is not 0, or else c
};

struct Instruction {
  Operation operation;
  int64_t a, b, c;
};

using Code = std::vector<Instruction>;
using Register = size_t;

struct Attribute {
  std::string name;
  bool is_float;
  int64_t value;  // of a float, its bits
};

struct Tensor {
  std::string name;
  int64_t type;   // ONNX's number for it
  bool has_rows;  // whether the first input's leading dimensions, however many, come before `dims`
  std::vector<Register> dims;
};

struct Scalar {
  size_t offset, bytes;
  Register value;
};

struct MapAxis {
  Register size, stride, box;
};

// Describes a tensor of bytes to Hopper's copy engine. The first axis is the innermost.
struct TensorMap {
  size_t offset;
  Register address;
  std::vector<MapAxis> axes;
};

struct Launch {
  size_t image;
  std::string entry;
  Register grid_x, grid_y;  // A launch whose grid is empty is left out.
  size_t threads, shared_bytes;
  Register cluster;
  Register zeroed;  // the address of words that are cleared first
  size_t zeroed_words, argument_bytes;
  std::vector<Scalar> scalars;
  std::vector<TensorMap> maps;
};

struct Range {
  int64_t most_rows;  // The last range has no end.
  Code code;
  std::vector<Launch> launches;
};

// The launches for some GPUs.
struct Variant {
  int64_t lowest_capability, highest_capability;
  bool may_overlap;  // whether a launch may start while the one before it finishes
  std::vector<Range> ranges;
};

// An input of int32 on the GPU, whose values must be below a size of the call. Kernels stay inside their tensors with
// any value, but can't report one.
struct Bound {
  size_t input;
  Register end;
  std::string reason;
};

struct Table {
  std::string op;
  std::vector<Attribute> attributes;
  Code code;  // reads only dimensions
  std::vector<Tensor> inputs, outputs;
  Register rows, workspace_bytes, past_limit;
  bool takes_spare_rows;  // whether it may be launched for more rows than a call has, which then hold anything
  std::string limit;
  std::vector<Bound> bounds;
  std::vector<Variant> variants;

  // Returns this GPU's machine code, or else the newest PTX that serves it. Throws if there is neither.
  const Variant& variant_for(int capability) const;
};

struct Op {
  std::string name, version;
  size_t outputs;
  // Whether its second input is one int32 on the host. A call passes that as a vector of this length, at address 0.
  bool takes_length;
  bool outputs_share_a_type;
};

// A node of a run.
struct Step {
  size_t table;
  std::vector<size_t> values;  // its inputs, then its outputs
};

// Nodes that a host calls as one. Its values are numbered: its inputs, its outputs, and those that stay inside it.
struct Run {
  std::string name;
  size_t inputs, outputs;
  std::vector<int64_t> types;   // ONNX's number for each value's type
  std::vector<size_t> lengths;  // the inputs that are one int32 on the host, as in Op::takes_length
  std::vector<Step> steps;

  bool is_length(size_t input) const { return std::count(lengths.begin(), lengths.end(), input) > 0; }
};

struct Bundle {
  // Throws unless every index in the bundle is in range. The bytes start at a multiple of 8 and outlive this object.
  explicit Bundle(std::string_view bytes);

  std::string name;
  std::vector<Op> ops;                   // those of the tables, and any whose nodes are to be refused
  std::vector<std::string_view> images;  // cubins or PTX
  std::vector<Table> tables;
  std::vector<Run> runs;
};

}  // namespace mixq
