#include "bootstrap/place.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace hvd {

hvd_place launchers_place(const Topology& topology, std::span<const NodeFacts> ranks) {
  constexpr int32_t kUnknown = Placement::kUnknown;
  std::vector<int32_t> local_ranks;
  std::vector<int32_t> seen_on_host(topology.host_count());
  bool nodes_span_hosts = false;  // As where each rank has a container with a name of its own.
  for (int rank = 0; rank < topology.size(); ++rank) {
    const size_t host = topology.host_of(rank);
    const int32_t given = ranks[static_cast<size_t>(rank)].placement.local_rank;
    local_ranks.push_back(given == kUnknown ? seen_on_host[host] : given);
    ++seen_on_host[host];
    nodes_span_hosts |= std::cmp_greater_equal(given, topology.ranks_on(host).size());
  }

  const auto node_of = [&](size_t rank) {
    if (ranks[rank].placement.node != kUnknown) return concat("node ", ranks[rank].placement.node);
    return nodes_span_hosts ? ranks[rank].machine
                            : concat(topology.host_of(static_cast<int>(rank)));
  };
  std::map<std::string, int32_t> node_sizes;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    int32_t& size = node_sizes[node_of(rank)];
    size = std::max(size, local_ranks[rank] + 1);
  }
  const auto local_size_of = [&](size_t rank) {
    const int32_t given = ranks[rank].placement.local_size;
    return given > local_ranks[rank] ? given : node_sizes.at(node_of(rank));
  };

  const auto me = static_cast<size_t>(topology.rank());
  hvd_place place{.rank = topology.rank(),
                  .size = topology.size(),
                  .local_rank = local_ranks[me],
                  .local_size = local_size_of(me),
                  .cross_rank = 0,
                  .cross_size = 0,
                  .is_homogeneous = 1};
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (local_size_of(rank) != place.local_size) place.is_homogeneous = 0;
    if (local_ranks[rank] != place.local_rank) continue;
    ++place.cross_size;
    if (rank < me) ++place.cross_rank;
  }
  return place;
}

}  // namespace hvd
