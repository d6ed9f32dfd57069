#pragma once

#include <map>

#include "bootstrap/controller.h"
#include "bootstrap/rendezvous_store.h"

namespace hvd {

// How the ranks find rank 0: at a fixed address, or else through a store or on its host.
struct Rendezvous {
  std::string address;
  std::string key;  // May be empty with a store, whose entry has a secret.
  std::unique_ptr<RendezvousStore> store;
  std::string first_host;  // Its names or addresses, with commas, for ranks that lack the store.
  std::string job;
  bool one_host;

  [[nodiscard]] std::string describe() const {
    if (!store) return address;
    return store->describe() + (first_host.empty() ? "" : " or a port on " + first_host);
  }
};

// Under any launcher but ours and MPI's, rank 0 accepts a connection from each rank, and serves
// allgather() itself.
class PeerController final : public Controller {
 public:
  // `world` lists launched ranks; a rank's position in it is its rank.
  PeerController(const Rendezvous& rendezvous, const std::vector<int>& world, const Launch& launch,
                 const Settings& settings, InterruptCheck interrupted);

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  std::vector<std::string> allgather(const std::string& info) override;
  [[nodiscard]] std::string key() const override { return key_; }

 private:
  void admit_all(const Rendezvous& rendezvous, const std::string& entry, const Settings& settings);
  void call_first(const Rendezvous& rendezvous, const std::string& entry, const Settings& settings);
  // `details` gives what the warnings say in place of `waiting_for`.
  [[nodiscard]] Deadline deadline(std::string waiting_for, Duration extra = {},
                                  std::function<std::string()> details = nullptr) const;
  [[nodiscard]] std::vector<int> missing_ranks() const;
  void tell_all(const Frame& answer);

  int rank_;
  int size_;
  std::string expectation_;  // Why there should be other ranks.
  std::string advice_;       // For ranks that do not find one another.
  Duration timeout_;
  InterruptCheck interrupted_;
  std::string key_;
  std::map<int, Socket> peers_;  // Rank 0 has all the others; they have only rank 0.
};

}  // namespace hvd
