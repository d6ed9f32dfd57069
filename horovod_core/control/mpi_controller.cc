#include "control/mpi_controller.h"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <thread>

#include "base/error.h"
#include "base/signals.h"
#include "trace/log.h"

namespace hvd {
namespace {

using Threads = MpiPlugin::Threads;

constexpr std::string_view kMoreTime =
    "; if starting takes longer, raise --start-timeout (HOROVOD_START_TIMEOUT)";

// The process in which we started MPI, if we did. Its forked children must leave MPI alone.
pid_t starter = 0;

// Some of MPI's calls wait for other ranks and cannot be left. While one of these exists, such a
// wait gets a warning, and at the timeout the process ends, which makes mpirun end the job.
class Watchdog {
 public:
  Watchdog(std::string waiting_for, Duration timeout) {
    const SignalsBlocked blocked;
    thread_ = std::thread([ended = ended_.get_future(), what = std::move(waiting_for), timeout] {
      const auto deadline = Clock::now() + timeout;
      if (ended.wait_for(std::min(timeout, kSilentWait)) == std::future_status::ready) return;
      if (timeout > kSilentWait) log(LogLevel::warning, "init: still waiting for ", what);
      if (ended.wait_until(deadline) == std::future_status::ready) return;
      log(LogLevel::fatal, "init: timed out waiting for ", what, kMoreTime);
      _exit(1);
    });
  }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() {
    ended_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> ended_;
  std::thread thread_;
};

// MPI that cannot talk to the launcher makes each process a world of its own, and says nothing.
void check_against_launcher(const MpiLibrary& library, const Launch& launch) {
  const int size = library.plugin->place_in(std::nullopt).size;
  if (size >= launch.size && size > launch.rank) return;
  const char* const remedy =
      launch.by == Launch::By::srun ? "give srun the --mpi option for it, such as --mpi=pmix"
      : launch.mpi_family.empty()   ? "start the job with `horovodrun --mpi` or with mpirun"
                                    : "use the mpirun that belongs to it";
  throw_invalid("init: ", launch.evidence, ", but MPI (", library.path, ") finds only ", size,
                size == 1 ? " rank; " : " ranks; ", remedy);
}

}  // namespace

MpiController::MpiController(const hvd_init_options& options, const Settings& settings,
                             const Launch& launch, InterruptCheck interrupted)
    : library_(load_mpi(launch.mpi_family)),
      timeout_(settings.start_timeout),
      interrupted_(std::move(interrupted)) {
  const MpiPlugin& plugin = *library_.plugin;
  {
    const Watchdog watchdog("every launched rank to start MPI, as init() does", timeout_);
    const Threads wanted = settings.mpi_threads ? Threads::any : Threads::one_at_a_time;
    if (plugin.start(wanted)) starter = getpid();
  }
  check_against_launcher(library_, launch);
  if (plugin.threads() == Threads::one ||
      (plugin.threads() != Threads::any && settings.mpi_threads)) {
    log(LogLevel::warning, "MPI was started without MPI_THREAD_MULTIPLE, and any thread may call ",
        "it for a collective; make no MPI call of your own while one is pending");
  }
  const MpiHandle handle =
      options.has_mpi_communicator != 0 ? MpiHandle(options.mpi_communicator) : std::nullopt;
  const MpiPlugin::Place place = plugin.place_in(handle);
  const std::vector<int> world = choose_world(options.world, place.rank, place.size);
  rank_ = static_cast<int>(std::ranges::find(world, place.rank) - world.begin());
  size_ = static_cast<int>(world.size());
  {
    // A little later than the waits that can end by themselves, with an error that can be caught.
    const Watchdog watchdog("the other ranks of comm to call init()",
                            timeout_ + 10 * kPatrolInterval);
    group_ = plugin.join(handle, world, patience());
  }
  const auto address = environment_variable("HOROVOD_BLAME_ADDRESS");
  if (address && launch.by == Launch::By::horovodrun) {
    std::vector<int> launched;
    launched.reserve(world.size());
    for (const std::string& card : group_->allgather(concat(launch.rank), patience())) {
      launched.push_back(std::stoi(card));
    }
    const StoreTicket ticket{*address, environment_variable("HOROVOD_SECRET_KEY").value_or(""),
                             launch.rank};
    launcher_ = std::make_unique<StoreController>(ticket, launched, timeout_, interrupted_);
  }
}

void MpiController::blame(int culprit) {
  if (launcher_) launcher_->blame(culprit);
}

WhileWaiting MpiController::patience() const {
  const Patience patience{Clock::now() + timeout_,
                          concat("the other ranks to call init()", kMoreTime), interrupted_};
  return [patience] { patience.check(); };
}

std::vector<std::string> MpiController::allgather(const std::string& card) {
  return group_->allgather(card, patience());
}

bool MpiController::allows_threads() { return load_mpi("").plugin->threads() == Threads::any; }

void MpiController::finish() {
  if (starter == getpid()) load_mpi("").plugin->finish();
}

}  // namespace hvd
