// The C interface through which Python uses the core (launch/core.py). A function returns null, or a failure's message.
#include <cstring>

#include "runtime/program.h"

namespace mixq {
namespace {

// A copy of a bundle, of which the first table is used.
struct Opened {
  Opened(const char* bytes, size_t size)
      : words(size / sizeof(int64_t) + 1),
        kernels(std::string_view(static_cast<const char*>(std::memcpy(words.data(), bytes, size)), size)),
        table(kernels.bundle.tables.at(0)) {}

  std::vector<int64_t> words;
  Kernels kernels;
  const Table& table;
  std::optional<Program> program;
};

// The words are their own count, and each input's rank and dimensions. For a run the workspace, the stream, which
// inputs are settled, and the addresses follow.
void unpack(const Table& table, const int64_t* words, bool for_run, Call& call) {
  const int64_t *next = words + 1, *end = words + words[0];
  auto take = [&](size_t count) {
    if (count > size_t(end - next)) throw Error("a call of a " + table.op + " lacks some of its tensors");
    return (next += count) - count;
  };
  for (size_t i = 0; i < table.inputs.size(); i++) {
    const size_t rank = *take(1);
    call.shapes[i] = Shape::of(take(rank), rank);
  }
  if (!for_run) return;
  call.workspace = *take(1), call.stream = reinterpret_cast<void*>(*take(1)), call.settled = Settled(*take(1));
  for (size_t i = 0; i < table.inputs.size() + table.outputs.size(); i++) call.addresses[i] = *take(1);
}

template <typename Work>
const char* guarded(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    return (message = error.what()).c_str();
  }
}

}  // namespace

MIXQ_EXPORT const char* mixq_open(const char* bytes, size_t size, void** handle) {
  return guarded([&] { *handle = new Opened(bytes, size); });
}

MIXQ_EXPORT const char* mixq_close(void* handle) {
  return guarded([&] { delete static_cast<Opened*>(handle); });
}

MIXQ_EXPORT const char* mixq_load(void* handle) {
  Opened& opened = *static_cast<Opened*>(handle);
  return guarded([&] { opened.program.emplace(opened.kernels, opened.table, std::nullopt); });
}

MIXQ_EXPORT const char* mixq_measure(void* handle, const int64_t* words, int64_t* workspace_bytes) {
  const Opened& opened = *static_cast<Opened*>(handle);
  return guarded([&] {
    Call call{};
    unpack(opened.table, words, false, call);
    *workspace_bytes = Sizes(opened.table, call).workspace_bytes();
  });
}

MIXQ_EXPORT const char* mixq_run(void* handle, const int64_t* words) {
  const Opened& opened = *static_cast<Opened*>(handle);
  return guarded([&] {
    Call call{};
    unpack(opened.table, words, true, call);
    opened.program.value().run(call, Sizes(opened.table, call));
  });
}

}  // namespace mixq
