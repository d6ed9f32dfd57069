#include "bootstrap/mpi_controller.h"

#include <algorithm>

#include "backends/mpi/lifetime.h"
#include "base/error.h"
#include "base/log.h"
#include "bootstrap/interfaces.h"

namespace hvd {
namespace {

constexpr std::string_view kMoreTime =
    "; if starting takes longer, raise --start-timeout (HOROVOD_START_TIMEOUT)";

// MPI that cannot talk to the launcher makes each process a world of its own, and says nothing.
void check_against_launcher(const MpiLibrary& library, const Launch& launch) {
  const int size = library.plugin->place_in(std::nullopt).size;
  const Placement& placement = launch.placement;
  if (size >= std::max({launch.size, placement.rank + 1, placement.local_size})) {
    if (size > 1 || launch.size != 0) return;
    return log(LogLevel::warning, "init: ", launch.evidence, ", as under ", launch.launcher,
               ", and MPI (", library.path, ") finds no other rank; if more were started, set ",
               "HOROVOD_MPI_LIBRARY to that launcher's library");
  }
  const char* const remedy =
      launch.launcher == "srun" ? "give srun the --mpi option for it, such as --mpi=pmix"
      : launch.mpi.is_binding   ? "use the mpirun that belongs to it"
      : launch.by == Launch::By::mpirun || launch.by == Launch::By::scheduler
          ? "set HOROVOD_MPI_LIBRARY to the library that goes with the launcher"
          : "start the job with `horovodrun --mpi` or with mpirun";
  throw LoneMpi(concat("init: ", launch.evidence, ", but MPI (", library.path, ") finds only ",
                       size, size == 1 ? " rank; " : " ranks; ", remedy));
}

}  // namespace

MpiController::MpiController(const hvd_init_options& options, const Settings& settings,
                             const Launch& launch, InterruptCheck interrupted, void (*leave)())
    : library_(load_mpi(launch.mpi)),
      expectation_(launch.why_peers_are_expected()),
      timeout_(settings.start_timeout),
      interrupted_(std::move(interrupted)) {
  const auto address = environment_variable("HOROVOD_BLAME_ADDRESS");
  if (address && launch.by == Launch::By::horovodrun) {
    const StoreTicket ticket{*address, environment_variable("HOROVOD_SECRET_KEY").value_or(""),
                             launch.placement.rank};
    launcher_ = std::make_unique<StoreController>(
        ticket, choose_world({}, launch.placement.rank, launch.size), timeout_, interrupted_);
  }
  // Whoever types mpirun has chosen MPI, and gives it its options. A scheduler's user has not.
  if (launch.by == Launch::By::scheduler) steer_mpi(settings.interfaces, library_.path);
  const MpiPlugin& plugin = *library_.plugin;
  start_mpi(plugin, settings.mpi_threads ? MpiThreads::any : MpiThreads::one_at_a_time, leave,
            deadline("every launched rank to start MPI, as init() does"));
  check_against_launcher(library_, launch);
  const MpiHandle handle =
      options.has_mpi_communicator != 0 ? MpiHandle(options.mpi_communicator) : std::nullopt;
  const MpiPlugin::Place place = plugin.place_in(handle);
  if (place.is_inter) throw_invalid("init: comm is an intercommunicator; merge it first");
  const std::vector<int> world = choose_world(options.world, place.rank, place.size);
  rank_ = static_cast<int>(std::ranges::find(world, place.rank) - world.begin());
  size_ = static_cast<int>(world.size());
  // Which launched ranks a communicator has is known only once they have met.
  if (launcher_) launcher_->set_world(handle ? std::vector<int>() : world);
  {
    // This fires a little after the interruptible waits would, since their error can be caught.
    const Watchdog watchdog(
        timeout_ + 10 * kPollInterval,
        concat("init: timed out waiting for the other ranks of comm to call init()", kMoreTime));
    group_ = plugin.join(handle, world, deadline());
  }
  if (launcher_) {
    std::vector<int> launched;
    launched.reserve(world.size());
    for (const std::string& info : allgather(concat(launch.placement.rank))) {
      launched.push_back(std::stoi(info));
    }
    launcher_->set_world(launched);
  }
  set_mpi_lacks_a_rank(false);
}

void MpiController::check_ranks() {
  if (launcher_) launcher_->check_ranks();
}

void MpiController::report_peer_failure(const Outcome& cause) {
  if (launcher_) launcher_->report_peer_failure(cause);
}

void MpiController::report_own_failure(std::string_view reason) {
  if (launcher_) launcher_->report_own_failure(reason);
}

void MpiController::note_loss() { set_mpi_lacks_a_rank(true); }

// MPI does not say which rank it is waiting for, but horovodrun knows.
WhileWaiting MpiController::deadline(std::string_view waiting_for) const {
  static constexpr Duration kRollCallInterval = 3 * kPollInterval;
  auto start = Clock::now();
  return [this, start, what = std::string(waiting_for), next_call = start, last_look = start,
          reminder = Reminder()]() mutable {
    start += time_suspended(last_look);
    const auto now = Clock::now();
    const bool is_late = now >= start + timeout_;
    if (launcher_ && (is_late || now >= next_call)) {
      next_call = now + kRollCallInterval;
      launcher_->call_roll(is_late);
    }
    if (const auto seconds = reminder.due()) {
      log(LogLevel::warning, "init: after ", *seconds, " s, still waiting for ", what, "; ",
          expectation_);
    }
    Deadline{is_late ? now : Clock::time_point::max(), concat(what, kMoreTime), interrupted_}
        .check();
  };
}

std::vector<std::string> MpiController::allgather(const std::string& info) {
  return group_->allgather(info, deadline());
}

}  // namespace hvd
