#pragma once

#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "backends/mpi/mpi_plugin.h"
#include "base/error.h"
#include "base/settings.h"
#include "bootstrap/launch.h"
#include "net/socket.h"

namespace hvd {

// Paces the warnings of a rank that waits in init(): the first after a few seconds, since ranks
// start together unless something is wrong, and then ever more seldom.
class Reminder {
 public:
  // How many seconds have passed, if it is time for a warning.
  std::optional<int64_t> due();

 private:
  Clock::time_point start_ = Clock::now();
  Duration next_ = std::chrono::seconds(5);
};

// Gives a rank its number, and carries the ranks' first exchanges. Negotiation and liveness do not
// go through it. Only the thread in init() calls allgather() and check_ranks(); any thread may call
// the rest.
class Controller {
 public:
  virtual ~Controller() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  // Every rank's `info`, by rank. Throws, naming the ranks, if some never bring theirs.
  virtual std::vector<std::string> allgather(const std::string& info) = 0;

  // For other waits in init(): throws, naming the rank, if it is known that one will never come.
  // Only a launcher of ours knows that.
  virtual void check_ranks() {}
  [[nodiscard]] virtual bool has_launcher() const { return false; }

  // These tell the launcher why this rank is failing: because of another rank (only the first
  // report counts), or for a reason of its own. They never throw.
  virtual void report_peer_failure(const Outcome& /*cause*/) {}
  virtual void report_own_failure(std::string_view /*reason*/) {}

  // A rank is dead or frozen, so nothing that needs all of them can end.
  virtual void note_loss() {}

  // The job's key, if it has one. It never goes through allgather(), so an eavesdropper does not
  // learn it.
  [[nodiscard]] virtual std::string key() const { return ""; }

  // The ranks as an MPI communicator, if they met through MPI.
  [[nodiscard]] virtual MpiGroup* mpi() { return nullptr; }
};

// The controller for the way in which this process was started. If that is MPI's, it has
// `leave` called before MPI ends, for the life of the process.
std::unique_ptr<Controller> make_controller(const hvd_init_options& options,
                                            const Settings& settings, const Launch& launch,
                                            InterruptCheck interrupted, void (*leave)());

// Runs a step of init() that needs other ranks. If one of them has exited, the error names that
// rank, and not the connection that broke as a result.
template <typename Step>
auto naming_the_lost(Controller& controller, const Step& step) {
  constexpr int kChecks = 10;  // A launcher hears of an exit well within so many.
  try {
    return step();
  } catch (const std::exception& error) {
    const auto* const ours = dynamic_cast<const Error*>(&error);
    const Status status = ours == nullptr ? Status::system_error : ours->status();
    const bool is_unexplained = status == Status::peer_lost || status == Status::system_error;
    for (int check = 0; is_unexplained && check < kChecks && controller.has_launcher(); ++check) {
      std::this_thread::sleep_for(kPollInterval / 2);
      controller.check_ranks();
    }
    // Without this report, the ranks that still wait for this one would blame it once it exits.
    if (ours != nullptr && ours->outcome().culprit != kNobody)
      controller.report_peer_failure(ours->outcome());
    throw;
  }
}

// The launched ranks that form the world: the `wanted` ones, or all if that is empty.
std::vector<int> choose_world(hvd_rank_list wanted, int rank, int size);

}  // namespace hvd
