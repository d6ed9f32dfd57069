#pragma once

#include <map>

#include "control/controller.h"
#include "control/noticeboard.h"

namespace hvd {

inline constexpr std::string_view kHowToMeet =
    "start the job with horovodrun, or set HOROVOD_RENDEZVOUS_DIR to a folder that all hosts share "
    "and no other job uses, or set HOROVOD_RENDEZVOUS to HOST:PORT on rank 0's host and "
    "HOROVOD_SECRET_KEY to a long random text";

// How the ranks find the first: at a fixed address, or else by its notice on a board, or on its
// host.
struct Rendezvous {
  std::string address;
  std::string key;  // With a board it may be empty, since a notice has a key too.
  std::unique_ptr<Noticeboard> board;
  std::string first_host;  // From MASTER_ADDR, for ranks that do not all see the board.
  std::string job;
  bool one_host;

  [[nodiscard]] std::string describe() const {
    if (!board) return address;
    return board->describe() + (first_host.empty() ? "" : " or MASTER_ADDR, " + first_host);
  }
};

// Under a launcher that serves no store for us, the world's first rank stands in for one.
class PeerController final : public Controller {
 public:
  // `world` lists launched ranks; a rank's position in it is its rank.
  PeerController(const Rendezvous& rendezvous, const std::vector<int>& world, const Launch& launch,
                 const Settings& settings, InterruptCheck interrupted);

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  std::vector<std::string> allgather(const std::string& card) override;
  [[nodiscard]] std::string key() const override { return key_; }

 private:
  void admit_all(const Rendezvous& rendezvous, const std::string& notice, const Settings& settings);
  void call_first(const Rendezvous& rendezvous, const std::string& notice,
                  const Settings& settings);
  // `details` gives what the warnings say in place of `waiting_for`.
  [[nodiscard]] Patience patience(std::string waiting_for, Duration extra = {},
                                  std::function<std::string()> details = nullptr) const;
  [[nodiscard]] std::vector<int> missing_ranks() const;
  void tell_all(const Frame& answer);

  int rank_;
  int size_;
  std::string expectation_;  // Why there should be other ranks.
  Duration timeout_;
  InterruptCheck interrupted_;
  std::string key_;
  std::map<int, Socket> peers_;  // The first rank has all the others, and they have only it.
};

}  // namespace hvd
