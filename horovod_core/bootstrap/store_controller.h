#pragma once

#include <mutex>

#include "bootstrap/controller.h"

namespace hvd {

// What the launcher gives a rank to reach the store with.
struct StoreTicket {
  std::string address;
  std::string key;
  int launched_rank;
};

// A client of the rendezvous store that horovodrun serves. The store's module has the protocol.
class StoreController final : public Controller {
 public:
  // `world` lists launched ranks; a rank's position in it is its rank.
  StoreController(const StoreTicket& ticket, std::vector<int> world, Duration timeout,
                  InterruptCheck interrupted);

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(world_.size()); }
  std::vector<std::string> allgather(const std::string& info) override;
  void check_ranks() override;
  [[nodiscard]] bool has_launcher() const override { return true; }
  void report_peer_failure(const Outcome& cause) override;
  void report_own_failure(std::string_view reason) override;
  [[nodiscard]] std::string key() const override { return key_; }

  // For ranks that meet in another way. call_roll() throws if one of the world has exited; and once
  // it `is_late`, if one has not called init().
  void set_world(std::vector<int> world) { world_ = std::move(world); }
  void call_roll(bool is_late);

 private:
  void tell(const Frame& frame);
  [[nodiscard]] std::string members() const;
  std::vector<std::string> ask(const std::vector<std::string>& request);

  std::vector<int> world_;
  int rank_;
  std::string key_;
  Duration timeout_;
  InterruptCheck interrupted_;
  Socket store_;
  Clock::time_point next_check_;
  std::mutex telling_;
  std::once_flag reported_;
};

}  // namespace hvd
