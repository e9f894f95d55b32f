// Reading a bundle, in the order in which launch/table.py writes it, and choosing a table's kernels for a GPU.
#include "runtime/table.h"

#include <atomic>
#include <cstdio>
#include <cstring>

namespace mixq {
namespace {

constexpr int64_t kVersion = 1;
constexpr int kOldestCapability = 80;

void require(bool condition) {
  if (!condition) throw Error("the MixQ launch tables are damaged; build them again");
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  bool finished() const { return rest_.empty(); }

  int64_t word() {
    int64_t value;
    require(rest_.size() >= sizeof value);
    std::memcpy(&value, rest_.data(), sizeof value);
    rest_.remove_prefix(sizeof value);
    return value;
  }

  size_t below(size_t end) {
    const uint64_t value = word();
    require(value < end);
    return value;
  }

  size_t count() { return below(size_t{1} << 31); }

  std::string_view bytes() {
    const size_t size = count(), padded = (size + 7) / 8 * 8;
    require(padded <= rest_.size());
    const std::string_view content = rest_.substr(0, size);
    rest_.remove_prefix(padded);
    return content;
  }

  std::string text() { return std::string(bytes()); }

  template <typename Read>
  auto list(Read read) {
    std::vector<decltype(read())> items;
    for (size_t left = count(); left > 0; left--) items.push_back(read());
    return items;
  }

 private:
  std::string_view rest_;
};

Code read_code(Reader& in) {
  Code code = in.list([&] {
    return Instruction{Operation(in.below(size_t(Operation::kSelect) + 1)), in.word(), in.word(), in.word()};
  });
  require(code.size() <= kMostRegisters);
  return code;
}

// Makes sure that an instruction reads only earlier registers, and tensors and axes that exist.
void check_code(const Code& code, const Table& table) {
  for (size_t i = 0; i < code.size(); i++) {
    const uint64_t a = code[i].a, b = code[i].b, c = code[i].c;
    const Operation operation = code[i].operation;
    if (operation >= Operation::kAdd) require(a < i && b < i && c < i);
    if (operation == Operation::kDimension) require(a < table.inputs.size() && b < table.inputs[a].dims.size());
    if (operation == Operation::kAddress) require(a < table.inputs.size() + table.outputs.size());
  }
}

Launch read_launch(Reader& in, size_t images, size_t registers) {
  Launch launch;
  launch.image = in.below(images), launch.entry = in.text();
  launch.grid_x = in.below(registers), launch.grid_y = in.below(registers);
  launch.threads = in.count(), launch.shared_bytes = in.count(), launch.cluster = in.below(registers);
  launch.zeroed = in.below(registers), launch.zeroed_words = in.count();
  launch.argument_bytes = in.below(kMostArgumentBytes + 1);
  launch.scalars = in.list([&] {
    const Scalar scalar{in.count(), in.count(), in.below(registers)};
    require((scalar.bytes == 4 || scalar.bytes == 8) && scalar.offset + scalar.bytes <= launch.argument_bytes);
    return scalar;
  });
  launch.maps = in.list([&] {
    auto axis = [&] { return MapAxis{in.below(registers), in.below(registers), in.below(registers)}; };
    TensorMap map{in.count(), in.below(registers), in.list(axis)};
    require(map.offset % 64 == 0 && map.offset + kMapBytes <= launch.argument_bytes);
    require(map.axes.size() >= 2 && map.axes.size() <= kMostMapRank);
    return map;
  });
  return launch;
}

Variant read_variant(Reader& in, size_t images, const Table& table) {
  auto range = [&] {
    Range range{in.word(), read_code(in), {}};
    check_code(range.code, table);
    range.launches = in.list([&] { return read_launch(in, images, range.code.size()); });
    return range;
  };
  Variant variant{in.word(), in.word(), in.word() != 0, in.list(range)};
  require(!variant.ranges.empty());
  return variant;
}

Table read_table(Reader& in, size_t images) {
  Table table;
  table.op = in.text();
  table.attributes = in.list([&] { return Attribute{in.text(), in.word() != 0, in.word()}; });
  table.code = read_code(in);
  auto any_register = [&] { return in.below(table.code.size()); };
  auto tensor = [&] {
    Tensor tensor{in.text(), in.word(), in.word() != 0, in.list(any_register)};
    require(!tensor.dims.empty() && tensor.dims.size() <= (tensor.has_rows ? 1 : kMostRank));
    return tensor;
  };
  table.inputs = in.list(tensor), table.outputs = in.list(tensor);
  require(!table.inputs.empty() && table.inputs.size() + table.outputs.size() <= kMostTensors);
  check_code(table.code, table);
  table.rows = any_register(), table.workspace_bytes = any_register(), table.past_limit = any_register();
  table.takes_spare_rows = in.word() != 0;
  table.limit = in.text();
  table.bounds = in.list([&] { return Bound{in.below(table.inputs.size()), any_register(), in.text()}; });
  table.variants = in.list([&] { return read_variant(in, images, table); });
  return table;
}

Run read_run(Reader& in, const std::vector<Table>& tables) {
  Run run{in.text(), in.count(), in.count(), in.list([&] { return in.word(); }), {}, {}};
  require(run.inputs + run.outputs <= run.types.size());
  run.lengths = in.list([&] { return in.below(run.inputs); });
  run.steps = in.list([&] {
    Step step{in.below(tables.size()), in.list([&] { return in.below(run.types.size()); })};
    require(step.values.size() == tables[step.table].inputs.size() + tables[step.table].outputs.size());
    return step;
  });
  require(!run.steps.empty());
  return run;
}

// Machine code never serves two major versions.
bool is_ptx(const Variant& variant) { return variant.highest_capability / 10 != variant.lowest_capability / 10; }

bool is_better(const Variant& a, const Variant& b) {
  return is_ptx(a) != is_ptx(b) ? is_ptx(b) : a.lowest_capability > b.lowest_capability;
}

}  // namespace

const Variant& Table::variant_for(int capability) const {
  const Variant* best = nullptr;
  std::string named, oldest;
  for (const Variant& variant : variants) {
    const std::string lowest = "sm_" + std::to_string(variant.lowest_capability);
    if (is_ptx(variant))
      oldest = lowest;
    else
      named += (named.empty() ? "" : ", ") + lowest;
    const bool serves = variant.lowest_capability <= capability && capability <= variant.highest_capability;
    if (serves && (!best || is_better(variant, *best))) best = &variant;
  }
  const std::string here = std::to_string(capability);
  if (!best && !oldest.empty())
    throw Error("the MixQ kernels of this model need " + oldest + " or later, but this GPU is sm_" + here +
                (capability >= kOldestCapability ? ", which has no FP8: quantize with --scheme w8a8 instead" : ""));
  if (!best)
    throw Error("the MixQ kernels were built for " + named + ", but this GPU is sm_" + here +
                ": run `mixq build` again with --arch " + here);
  if (static std::atomic<bool> said; is_ptx(*best) && !named.empty() && !said.exchange(true))
    std::fprintf(stderr, "MixQ: the kernels were built for %s, so this sm_%d runs their PTX, which can be slower\n",
                 named.c_str(), capability);
  return *best;
}

Bundle::Bundle(std::string_view bytes) {
  Reader in(bytes);
  if (in.word() != kVersion) throw Error("the MixQ launch tables are of another version; build them again");
  name = in.text();
  ops = in.list([&] { return Op{in.text(), in.text(), in.below(kMostTensors), in.word() != 0, in.word() != 0}; });
  images = in.list([&] { return in.bytes(); });
  tables = in.list([&] { return read_table(in, images.size()); });
  runs = in.list([&] { return read_run(in, tables); });
  require(in.finished());
}

}  // namespace mixq
