#include "protocol/topology.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"

namespace hvd {

Topology::Topology(int rank, const std::vector<Location>& locations) : rank_(rank) {
  std::map<std::pair<std::string, std::string>, size_t> hosts;
  for (const Location& location : locations) {
    const auto [host, is_new] = hosts.try_emplace({location.name, location.identity}, hosts.size());
    if (is_new) {
      names_.push_back(location.name);
      ranks_.emplace_back();
    }
    ranks_[host->second].push_back(size());
    host_of_.push_back(host->second);
  }
}

hvd_place Topology::place() const {
  const auto local =
      static_cast<size_t>(std::ranges::find(neighbours(), rank_) - neighbours().begin());
  hvd_place place{.rank = rank_,
                  .size = size(),
                  .local_rank = static_cast<int>(local),
                  .local_size = static_cast<int>(neighbours().size()),
                  .cross_rank = 0,
                  .cross_size = 0,
                  .is_homogeneous = 1};
  for (const std::vector<int>& ranks : ranks_) {
    if (ranks.size() != neighbours().size()) place.is_homogeneous = 0;
    if (ranks.size() <= local) continue;
    ++place.cross_size;
    if (ranks[local] < rank_) ++place.cross_rank;
  }
  return place;
}

std::string Topology::describe(std::span<const int> ranks) const {
  constexpr size_t kMostNamed = 4;
  std::set<size_t> hosts;
  for (const int rank : ranks) hosts.insert(host_of(rank));
  std::vector<std::string> names;
  for (const size_t host : hosts) {
    if (names.size() < kMostNamed) names.push_back(names_[host]);
  }
  return concat(
      describe_ranks(ranks), " on ", join(names),
      hosts.size() > kMostNamed ? concat(" and ", hosts.size() - kMostNamed, " more") : "");
}

}  // namespace hvd
