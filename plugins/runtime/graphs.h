// Sends a call's launches to a stream as a few CUDA graphs, which costs the host less than launching each.
//
// A graph is kept for its kernels and for a class of calls, whatever their sizes and addresses: where those differ from
// its last use, its nodes are updated. So shapes that change on every call need only a few graphs.
//
// The launches go in pieces, each longer than the one before. The GPU starts on the first while the host prepares more.
#pragma once

#include <list>

#include "runtime/program.h"

namespace mixq {

// Some launches, one after another, as an executable graph.
class Graph {
 public:
  Graph(const std::vector<Prepared>& launches, int64_t size_class);

  bool serves(const std::vector<Prepared>& launches, int64_t size_class) const;

  // Takes launches of the same kernels. Those that are already on a stream keep their old arguments.
  void update(const std::vector<Prepared>& launches);

  void start(cuda::Handle stream) const;

 private:
  using Owned = std::unique_ptr<void, cuda::Result (*)(cuda::Handle)>;

  std::vector<Prepared> launches_;
  int64_t size_class_;
  std::vector<cuda::Handle> nodes_;
  Owned graph_, executable_;  // An update names its node in the former.
};

// It serves one thread at a time, which must have the kernels' context current, also to destroy it.
class Graphs {
 public:
  // Calls of one `size_class` have most of their launches in common.
  void begin(cuda::Handle stream, int64_t size_class);
  void add(const Prepared& launch);

  // Sends what has been added.
  void flush();

 private:
  cuda::Handle stream_ = nullptr;
  int64_t size_class_ = 0;
  size_t piece_ = 0;
  std::vector<Prepared> waiting_;
  std::vector<std::list<Graph>> kept_;  // by piece, the last used first
};

}  // namespace mixq
