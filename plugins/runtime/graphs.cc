#include "runtime/graphs.h"

#include <cstring>

namespace mixq {
namespace {

using cuda::check;
using cuda::driver;

// The host updates a piece while the GPU runs the one before, so they grow slowly. Later pieces have the last length.
constexpr size_t kPieceLengths[] = {6, 10, 16, 24, 32, 48, 64, 96, 128};
constexpr size_t kShortestGraph = 3;  // Fewer launches are sent faster one by one.
constexpr size_t kMostGraphsOfPiece = 64;

// A launch in the form of a graph's node.
struct KernelNode : cuda::KernelNode {
  explicit KernelNode(const Prepared& launch) : cuda::KernelNode{}, argument(const_cast<char*>(launch.argument)) {
    function = launch.function, arguments = &argument, shared_bytes = launch.launch->shared_bytes;
    grid[0] = launch.across, grid[1] = launch.down, block[0] = launch.launch->threads;
    grid[2] = block[1] = block[2] = 1;
  }
  KernelNode(const KernelNode&) = delete;

  void* argument;
};

bool same_sizes_and_addresses(const Prepared& a, const Prepared& b) {
  return a.across == b.across && a.down == b.down && !std::memcmp(a.argument, b.argument, a.launch->argument_bytes);
}

}  // namespace

// It is built node by node. A capture would fail whenever another thread waits for the whole GPU.
Graph::Graph(const std::vector<Prepared>& launches, int64_t size_class)
    : launches_(launches),
      size_class_(size_class),
      graph_(nullptr, driver().cuGraphDestroy),
      executable_(nullptr, driver().cuGraphExecDestroy) {
  const cuda::Driver& cu = driver();
  const char* action = "making a CUDA graph";
  cuda::Handle made = nullptr;
  check(cu.cuGraphCreate(&made, 0), action);
  graph_.reset(made);
  for (const Prepared& launch : launches) {
    const KernelNode node(launch);
    check(cu.cuGraphAddKernelNode_v2(&made, graph_.get(), nullptr, 0, &node), action);
    const cuda::LaunchAttribute cluster{cuda::kClusterDimension, {launch.cluster, 1, 1}};
    if (launch.cluster > 1) check(cu.cuGraphKernelNodeSetAttribute(made, cluster.id, cluster.value), action);
    const cuda::Edge& edge = launch.overlaps ? cuda::kOverlappingEdge : cuda::kWaitingEdge;
    if (!nodes_.empty()) check(cu.cuGraphAddDependencies_v2(graph_.get(), &nodes_.back(), &made, &edge, 1), action);
    nodes_.push_back(made);
  }
  check(cu.cuGraphInstantiateWithFlags(&made, graph_.get(), 0), action);
  executable_.reset(made);
}

bool Graph::serves(const std::vector<Prepared>& launches, int64_t size_class) const {
  return size_class == size_class_ && std::equal(launches.begin(), launches.end(), launches_.begin(), launches_.end(),
                                                 [](const Prepared& a, const Prepared& b) {
                                                   return a.launch == b.launch && a.cluster == b.cluster;
                                                 });
}

void Graph::update(const std::vector<Prepared>& launches) {
  for (size_t i = 0; i < launches.size(); i++) {
    if (same_sizes_and_addresses(launches[i], launches_[i])) continue;
    const KernelNode node(launches[i]);
    check(driver().cuGraphExecKernelNodeSetParams_v2(executable_.get(), nodes_[i], &node), "updating a CUDA graph");
    launches_[i] = launches[i];
  }
}

void Graph::start(cuda::Handle stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launching a CUDA graph");
}

void Graphs::begin(cuda::Handle stream, int64_t size_class) {
  stream_ = stream, size_class_ = size_class, piece_ = 0;
  waiting_.clear();
}

void Graphs::add(const Prepared& launch) {
  if (launch.launch->zeroed_words > 0) flush();  // Words are cleared between graphs, so that those hold only kernels.
  waiting_.push_back(launch);
  if (waiting_.size() == kPieceLengths[std::min(piece_, std::size(kPieceLengths) - 1)]) flush();
}

void Graphs::flush() {
  if (waiting_.size() < kShortestGraph) {
    for (const Prepared& launch : waiting_) launch.start(stream_);
    return waiting_.clear();
  }
  if (piece_ == kept_.size()) kept_.emplace_back();
  std::list<Graph>& graphs = kept_[piece_++];
  const auto found =
      std::find_if(graphs.begin(), graphs.end(), [&](auto& graph) { return graph.serves(waiting_, size_class_); });
  if (found == graphs.end()) {
    if (graphs.size() == kMostGraphsOfPiece) graphs.pop_back();
    graphs.emplace_front(waiting_, size_class_);
  } else {
    graphs.splice(graphs.begin(), graphs, found);
    found->update(waiting_);
  }
  waiting_.front().clear_words(stream_);
  graphs.front().start(stream_);
  waiting_.clear();
}

}  // namespace mixq
