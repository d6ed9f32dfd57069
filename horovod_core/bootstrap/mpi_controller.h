#pragma once

#include "backends/mpi/library.h"
#include "bootstrap/controller.h"
#include "bootstrap/launch.h"
#include "bootstrap/store_controller.h"

namespace hvd {

// MPI has started, but could not talk to the launcher, and has made this process a world of its
// own.
class LoneMpi : public Error {
 public:
  explicit LoneMpi(const std::string& message) : Error(Status::invalid_argument, message) {}
};

// The ranks meet through MPI, which this starts unless the program already has.
class MpiController final : public Controller {
 public:
  MpiController(const hvd_init_options& options, const Settings& settings, const Launch& launch,
                InterruptCheck interrupted, void (*leave)());

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  std::vector<std::string> allgather(const std::string& info) override;
  void check_ranks() override;
  [[nodiscard]] bool has_launcher() const override { return launcher_ != nullptr; }
  void report_peer_failure(const Outcome& cause) override;
  void report_own_failure(std::string_view reason) override;
  void note_loss() override;
  [[nodiscard]] MpiGroup* mpi() override { return group_.get(); }

  [[nodiscard]] const std::string& library() const { return library_.path; }

 private:
  [[nodiscard]] WhileWaiting deadline(
      std::string_view waiting_for = "the other ranks to call init()") const;

  const MpiLibrary& library_;
  std::string expectation_;  // Why there should be other ranks.
  Duration timeout_;
  InterruptCheck interrupted_;
  int rank_ = 0;
  int size_ = 0;
  std::unique_ptr<MpiGroup> group_;
  std::unique_ptr<StoreController>
      launcher_;  // Under horovodrun, which knows which ranks have exited.
};

}  // namespace hvd
