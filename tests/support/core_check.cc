// Runs calls through the core's C interface, for the sanitizers to watch: core_check BUNDLE CALLS.
//
// CALLS has one call after another, in the form of launch/core.py. Then the same calls go to copies of the bundle that
// are cut short or have a wrong word. Each must either work or fail with a message.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

extern "C" {
const char* mixq_open(const char*, size_t, void**);
const char* mixq_load(void*);
const char* mixq_run(void*, const int64_t*);
const char* mixq_close(void*);
}

std::string read(const char* path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Returns how many of the calls succeeded.
int run(const std::string& bundle, const std::vector<int64_t>& calls) {
  void* handle;
  if (mixq_open(bundle.data(), bundle.size(), &handle)) return 0;
  int count = 0;
  if (!mixq_load(handle))
    for (size_t at = 0; at < calls.size(); at += calls[at]) count += !mixq_run(handle, &calls[at]);
  mixq_close(handle);
  return count;
}

int main(int, char** paths) {
  const std::string bundle = read(paths[1]), packed = read(paths[2]);
  std::vector<int64_t> calls(packed.size() / 8);
  std::memcpy(calls.data(), packed.data(), packed.size());
  int cut = 0, survived = 0;
  for (size_t at = 0; at < bundle.size(); at += 8) {
    if (at % 64 == 0) cut += run(bundle.substr(0, at + at / 64 % 8), calls);
    const int64_t wrong[] = {-1, 0, 1, 7, 600, INT64_MAX, INT64_MIN};
    std::string damaged = bundle;
    std::memcpy(&damaged[at], &wrong[at / 8 % std::size(wrong)], 8);
    survived += run(damaged, calls) > 0;
  }
  std::printf("%d %d %d\n", run(bundle, calls), cut, survived);
}
