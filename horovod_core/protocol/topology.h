#pragma once

#include <horovod/horovod.h>

#include <span>
#include <string>
#include <vector>

namespace hvd {

// Which ranks are on which host. Hosts are numbered in the order of their first ranks, which are
// called their leaders; a host's ranks need not be consecutive.
class Topology {
 public:
  struct Location {
    std::string name;
    std::string identity;  // Ranks are on one host if both of these are equal.
  };

  Topology(int rank, const std::vector<Location>& locations);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(host_of_.size()); }
  [[nodiscard]] size_t host_count() const { return ranks_.size(); }
  [[nodiscard]] size_t host_of(int rank) const { return host_of_.at(static_cast<size_t>(rank)); }
  [[nodiscard]] size_t own_host() const { return host_of(rank_); }

  // In ascending order.
  [[nodiscard]] const std::vector<int>& ranks_on(size_t host) const { return ranks_.at(host); }
  [[nodiscard]] const std::vector<int>& neighbours() const { return ranks_on(own_host()); }
  [[nodiscard]] int leader_of(size_t host) const { return ranks_on(host).front(); }
  [[nodiscard]] bool leads() const { return leader_of(own_host()) == rank_; }

  [[nodiscard]] hvd_place place() const;

  [[nodiscard]] const std::string& name_of(size_t host) const { return names_.at(host); }

  // "rank 2 on node7", and "ranks 2-3, 8 on node7, node9". The ranks are in ascending order.
  [[nodiscard]] std::string describe(int rank) const { return describe({&rank, 1}); }
  [[nodiscard]] std::string describe(std::span<const int> ranks) const;

 private:
  int rank_;
  std::vector<size_t> host_of_;
  std::vector<std::string> names_;
  std::vector<std::vector<int>> ranks_;
};

}  // namespace hvd
