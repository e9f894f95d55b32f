#include "runtime/evaluate.h"

#include <algorithm>
#include <cstring>

namespace mixq {
namespace {

size_t leading_rank(const Shape& shape) { return shape.rank > 0 ? shape.rank - 1 : 0; }

std::string spelled(const Shape& shape) {
  std::string text;
  for (size_t i = 0; i < shape.rank; i++) text += (i > 0 ? ", " : "") + std::to_string(shape.dims[i]);
  return "[" + text + "]";
}

// TensorRT mishandles empty constants, so an engine has a scalar in the place of each.
bool stands_in(const Table& table, const Tensor& tensor, const Shape& shape) {
  return shape.rank == 0 && std::any_of(tensor.dims.begin(), tensor.dims.end(), [&](Register dim) {
           return table.code[dim].operation == Operation::kConstant && table.code[dim].a == 0;
         });
}

bool has_rank(const Tensor& tensor, const Shape& shape) {
  return tensor.has_rows ? shape.rank >= 1 : shape.rank == tensor.dims.size();
}

[[noreturn]] void too_large(const Table& table) { throw Error(table.limit); }

int64_t compute(const Instruction& instruction, const Registers& registers, const Table& table) {
  const int64_t a = registers[instruction.a], b = registers[instruction.b];
  int64_t result = 0;
  switch (instruction.operation) {
    case Operation::kAdd:
      if (__builtin_add_overflow(a, b, &result)) too_large(table);
      return result;
    case Operation::kSubtract:
      if (__builtin_sub_overflow(a, b, &result)) too_large(table);
      return result;
    case Operation::kMultiply:
      if (__builtin_mul_overflow(a, b, &result)) too_large(table);
      return result;
    case Operation::kDivide:  // rounds down, as Python does
      if (b <= 0) throw Error("a launch table of " + table.op + " divides by " + std::to_string(b));
      return a % b < 0 ? a / b - 1 : a / b;
    case Operation::kMinimum:
      return std::min(a, b);
    case Operation::kMaximum:
      return std::max(a, b);
    case Operation::kLess:
      return a < b;
    default:
      return a ? b : registers[instruction.c];
  }
}

int64_t read(const Instruction& instruction, const Table& table, const Call& call, int multiprocessors) {
  switch (instruction.operation) {
    case Operation::kDimension: {
      const Shape& shape = call.shapes[instruction.a];
      if (shape.rank == 0) return 0;
      return shape.dims[table.inputs[instruction.a].has_rows ? shape.rank - 1 : instruction.b];
    }
    case Operation::kRows: {
      int64_t rows = 1;
      for (size_t i = 0; i < leading_rank(call.shapes[0]); i++)
        if (__builtin_mul_overflow(rows, call.shapes[0].dims[i], &rows)) too_large(table);
      return rows;
    }
    case Operation::kAddress:
      return call.addresses[instruction.a];
    case Operation::kWorkspace:
      return call.workspace;
    case Operation::kMultiprocessors:
      return multiprocessors;
    case Operation::kSettled:
      return call.settled;
    default:
      return instruction.a;
  }
}

}  // namespace

Shape Shape::of(const int64_t* dims, size_t rank) {
  if (rank > kMostRank) throw Error("a MixQ node takes tensors of up to " + std::to_string(kMostRank) + " dimensions");
  Shape shape{rank, {}};
  std::copy_n(dims, rank, shape.dims);
  return shape;
}

void evaluate(const Code& code, const Table& table, const Call& call, int multiprocessors, Registers& registers) {
  for (size_t i = 0; i < code.size(); i++) {
    const bool computed = code[i].operation >= Operation::kAdd;
    registers[i] = computed ? compute(code[i], registers, table) : read(code[i], table, call, multiprocessors);
  }
}

Sizes::Sizes(const Table& table, const Call& call, Unchecked) : table_(table), first_(call.shapes[0]) {
  for (size_t i = 0; i < table.inputs.size(); i++) {
    const Tensor& input = table.inputs[i];
    if (has_rank(input, call.shapes[i]) || stands_in(table, input, call.shapes[i])) continue;
    const std::string rank = input.has_rows ? "1 or more" : std::to_string(input.dims.size());
    throw Error("the " + input.name + " of a " + table.op + " must have " + rank + " dimensions, not the shape " +
                spelled(call.shapes[i]));
  }
  evaluate(table.code, table, call, 0, registers_);
  if (registers_[table.past_limit]) too_large(table);
}

Sizes::Sizes(const Table& table, const Call& call) : Sizes(table, call, Unchecked{}) {
  for (size_t i = 0; i < table.inputs.size(); i++) {
    const Shape &given = call.shapes[i], expected = shape_of(table.inputs[i]);
    if (given.rank == 0) continue;  // a scalar that stands in
    if (!std::equal(given.dims, given.dims + given.rank, expected.dims, expected.dims + expected.rank))
      throw Error("the " + table.inputs[i].name + " of a " + table.op + " must have the shape " + spelled(expected) +
                  ", not " + spelled(given));
  }
}

int64_t Sizes::most_workspace_bytes(const Table& table, const Call& largest) {
  return Sizes(table, largest, Unchecked{}).workspace_bytes();
}

Shape Sizes::shape_of(const Tensor& tensor) const {
  Shape shape = Shape::of(first_.dims, tensor.has_rows ? leading_rank(first_) : 0);
  for (Register dim : tensor.dims) shape.dims[shape.rank++] = registers_[dim];
  return shape;
}

int64_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

std::vector<const Table*> tables_for(const Bundle& bundle, std::string_view op, const AttributeReader& read) {
  std::vector<const Table*> tables;
  auto agrees = [&](const Attribute& attribute) { return read(attribute) == attribute.value; };
  for (const Table& table : bundle.tables)
    if (table.op == op && std::all_of(table.attributes.begin(), table.attributes.end(), agrees))
      tables.push_back(&table);
  return tables;
}

bool fits(const Table& table, size_t input, const Shape& shape) {
  const Tensor& tensor = table.inputs[input];
  if (!has_rank(tensor, shape)) return stands_in(table, tensor, shape);
  const int64_t* dims = shape.dims + shape.rank - tensor.dims.size();
  for (size_t axis = 0; axis < tensor.dims.size(); axis++) {
    const Instruction& expected = table.code[tensor.dims[axis]];
    if (expected.operation == Operation::kConstant && dims[axis] >= 0 && dims[axis] != expected.a) return false;
  }
  return true;
}

const Table& best_fit(const std::vector<const Table*>& tables, const Call& call) {
  auto misfits = [&](const Table* table) {
    size_t count = 0;
    for (size_t i = 0; i < table->inputs.size(); i++)
      if (!fits(*table, i, call.shapes[i])) count++;
    return count;
  };
  return **std::min_element(tables.begin(), tables.end(), [&](auto a, auto b) { return misfits(a) < misfits(b); });
}

bool has_origins(const Table& table, const Tensor& output) {
  return std::all_of(output.dims.begin(), output.dims.end(), [&](Register dim) {
    const Instruction& source = table.code[dim];
    return source.operation == Operation::kConstant ||
           (source.operation == Operation::kDimension && !table.inputs[source.a].has_rows);
  });
}

std::vector<Origin> origins(const Table& table, const Tensor& output, size_t first_rank) {
  if (!has_origins(table, output))
    throw Error("the shape of a " + table.op + "'s " + output.name + " is known only when it runs");
  std::vector<Origin> found;
  for (size_t axis = 0; output.has_rows && axis + 1 < first_rank; axis++) found.push_back({std::nullopt, 0, axis});
  for (Register dim : output.dims) {
    const Instruction& source = table.code[dim];
    if (source.operation == Operation::kConstant)
      found.push_back({source.a, 0, 0});
    else
      found.push_back({std::nullopt, size_t(source.a), size_t(source.b)});
  }
  return found;
}

}  // namespace mixq
