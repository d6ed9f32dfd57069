#include "bootstrap/launch.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/process.h"
#include "base/resources.h"
#include "base/settings.h"

namespace hvd {
namespace {

using By = Launch::By;

// The variables that one launcher gives its ranks; "" where it has none.
struct Launcher {
  const char* name;
  By by;
  const char* marker;  // Its presence shows that this launcher may have started the process.
  const char* size;
  const char* rank;
  const char* local_rank = "";
  const char* local_size = "";
  const char* node = "";
  // Scripts copy one launcher's numbers into another's variables, for a library that reads those.
  // They do not set this one.
  const char* proof = "";
  std::array<const char*, 4> job = {"", "", "", ""};  // These name the job, if the first is set.
  const char* mpi_family = "";
  bool is_part_of_mpi = false;  // So that no library of another family can work with it.
};

// Of launchers whose variables came with the same process, the first counts.
// clang-format off
constexpr auto kLaunchers = std::to_array<Launcher>({
    {.name = "horovodrun", .by = By::horovodrun, .marker = "HOROVOD_SIZE", .size = "HOROVOD_SIZE",
     .rank = "HOROVOD_RANK", .local_rank = "HOROVOD_LOCAL_RANK", .local_size = "HOROVOD_LOCAL_SIZE"},
    // Not TORCHELASTIC_RESTART_COUNT in the job's name: each host's agent counts that for itself.
    {.name = "torchrun", .by = By::torchrun, .marker = "WORLD_SIZE", .size = "WORLD_SIZE",
     .rank = "RANK", .local_rank = "LOCAL_RANK", .local_size = "LOCAL_WORLD_SIZE",
     .node = "GROUP_RANK", .proof = "TORCHELASTIC_RUN_ID",
     .job = {"MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", ""}},
    {.name = "Open MPI's mpirun", .by = By::mpirun, .marker = "OMPI_COMM_WORLD_SIZE",
     .size = "OMPI_COMM_WORLD_SIZE", .rank = "OMPI_COMM_WORLD_RANK",
     .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK", .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
     .proof = "PMIX_NAMESPACE", .job = {"PMIX_NAMESPACE", "", "", ""}, .mpi_family = "openmpi",
     .is_part_of_mpi = true},
    // Schedulers set PMI's variables too, but only Hydra sets MPI_LOCALNRANKS.
    {.name = "MPICH's mpiexec", .by = By::mpirun, .marker = "MPI_LOCALNRANKS", .size = "PMI_SIZE",
     .rank = "PMI_RANK", .local_rank = "MPI_LOCALRANKID", .local_size = "MPI_LOCALNRANKS",
     .proof = "MPI_LOCALNRANKS", .mpi_family = "mpich", .is_part_of_mpi = true},
    {.name = "MVAPICH's mpirun", .by = By::mpirun, .marker = "MV2_COMM_WORLD_SIZE",
     .size = "MV2_COMM_WORLD_SIZE", .rank = "MV2_COMM_WORLD_RANK",
     .local_rank = "MV2_COMM_WORLD_LOCAL_RANK", .local_size = "MV2_COMM_WORLD_LOCAL_SIZE",
     .proof = "MV2_COMM_WORLD_SIZE", .mpi_family = "mpich", .is_part_of_mpi = true},
    {.name = "jsrun", .by = By::mpirun, .marker = "JSM_NAMESPACE_RANK", .size = "JSM_NAMESPACE_SIZE",
     .rank = "JSM_NAMESPACE_RANK", .local_rank = "JSM_NAMESPACE_LOCAL_RANK",
     .local_size = "JSM_NAMESPACE_LOCAL_SIZE", .proof = "JSM_NAMESPACE_RANK",
     .mpi_family = "openmpi"},
    {.name = "Flux", .by = By::scheduler, .marker = "FLUX_TASK_RANK", .size = "FLUX_JOB_SIZE",
     .rank = "FLUX_TASK_RANK", .local_rank = "FLUX_TASK_LOCAL_ID", .proof = "FLUX_JOB_ID",
     .job = {"FLUX_JOB_ID", "FLUX_JOB_ID_PATH", "", ""}},
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but is in no step.
    {.name = "srun", .by = By::scheduler, .marker = "SLURM_STEP_NUM_TASKS",
     .size = "SLURM_STEP_NUM_TASKS", .rank = "SLURM_PROCID", .local_rank = "SLURM_LOCALID",
     .node = "SLURM_NODEID", .proof = "SLURM_STEP_ID",
     .job = {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"}},
    {.name = "PALS", .by = By::mpirun, .marker = "PALS_RANKID", .size = "PMI_SIZE",
     .rank = "PALS_RANKID", .local_rank = "PALS_LOCAL_RANKID", .local_size = "PALS_LOCAL_SIZE",
     .node = "PALS_NODEID", .proof = "PALS_APID", .mpi_family = "mpich"},
    {.name = "aprun", .by = By::mpirun, .marker = "ALPS_APP_PE", .size = "", .rank = "ALPS_APP_PE",
     .proof = "ALPS_APP_ID", .mpi_family = "mpich"},
    {.name = "an MPI launcher", .by = By::mpirun, .marker = "PMI_RANK", .size = "PMI_SIZE",
     .rank = "PMI_RANK", .local_rank = "PMI_LOCAL_RANK", .local_size = "PMI_LOCAL_SIZE",
     .mpi_family = "mpich"},
    {.name = "an MPI launcher", .by = By::mpirun, .marker = "PMIX_RANK", .size = "",
     .rank = "PMIX_RANK"},
    {.name = "an MPI launcher", .by = By::mpirun, .marker = "PMI_ID", .size = "", .rank = "PMI_ID",
     .local_rank = "MPI_LOCALRANKID", .local_size = "MPI_LOCALNRANKS", .mpi_family = "mpich"},
});
// clang-format on

constexpr int kMostRanks = 1 << 20;

bool is_set(const char* name) { return environment_variable(name).has_value(); }

std::string value_of(const char* name) { return environment_variable(name).value_or(""); }

int whole_variable(const char* name, int least, int most) {
  const double value = parse_number(value_of(name)).value_or(-1);
  if (value < least || value > most || value != std::floor(value)) {
    throw_invalid(name, " is '", value_of(name), "'; it must be a whole number from ", least,
                  " to ", most, ", and the launcher sets it");
  }
  return static_cast<int>(value);
}

// For a number that a job can do without. Scripts set LOCAL_RANK to -1 to mean that there is none.
int32_t optional_number(const char* name) {
  const double value = parse_number(value_of(name)).value_or(-1);
  return value >= 0 && value <= INT32_MAX ? static_cast<int32_t>(value) : Placement::kUnknown;
}

bool is_srun(const Launcher& launcher) { return launcher.name == std::string_view("srun"); }

// A launcher whose variables this process has.
struct Candidate {
  const Launcher* launcher;
  int32_t size;
  size_t age = 0;  // How many generations of processes have had its variables.

  [[nodiscard]] bool is_proven() const {
    if (launcher->by != By::horovodrun) return is_set(launcher->proof);
    // A size of 1 may have been inherited by all the ranks of another launcher.
    return size != 1 || value_of("HOROVOD_RENDEZVOUS").starts_with('@') ||
           is_set("HOROVOD_BLAME_ADDRESS");
  }

  // Whether these variables are only copies of `outer`'s, or have come through it from outside.
  [[nodiscard]] bool gives_way_to(const Candidate& outer) const {
    // A container or srun can hide which came first. Then several ranks must not each run alone.
    if (age == outer.age && size == 1 && outer.size > 1 && outer.is_proven()) return true;
    if (is_proven()) return false;
    if (launcher->by == By::horovodrun) return outer.size != 1;
    if (!is_set(launcher->rank)) return true;
    if (age < outer.age) return size <= outer.size;
    // Both sets came with the same process, so it is a rank of that mpirun, and torchrun's
    // variables were forwarded.
    const bool is_mpi_job = outer.launcher->by == By::mpirun && outer.size > 1;
    return launcher->by == By::torchrun && (size <= outer.size || is_mpi_job);
  }
};

// The innermost first.
std::vector<Candidate> find_candidates() {
  std::vector<Candidate> found;
  for (const Launcher& launcher : kLaunchers) {
    // A batch script may export a size for steps to come, and is no rank itself.
    const bool is_for_later = is_set("SLURM_JOB_ID") && !is_set(launcher.local_rank);
    const bool lacks_only_rank = launcher.marker == std::string_view(launcher.size) &&
                                 !is_srun(launcher) &&
                                 !(launcher.by == By::torchrun && is_for_later);
    if (is_set(launcher.marker) && (is_set(launcher.rank) || lacks_only_rank)) {
      found.push_back({&launcher, optional_number(launcher.size)});
    }
  }
  if (found.size() < 2) return found;
  for (Candidate& one : found) {
    one.age = generations_sharing(
        std::array{one.launcher->size, one.launcher->rank, one.launcher->proof});
  }
  std::ranges::stable_sort(found, {}, &Candidate::age);
  return found;
}

// Whether someone has typed this command into the shell of `srun --pty`. The step's other tasks are
// shells with no input, which have exited.
bool is_typed_into_srun_shell() {
  if (!is_set("SLURM_PTY_PORT") || value_of("SLURM_PROCID") != "0") return false;
  const pid_t task = optional_number("SLURM_TASK_PID");
  // An interactive shell gives each command a process group of its own, and a script does not.
  if (task == getpid() || task == getpgrp()) return false;
  // A step that is started from that shell inherits SLURM_PTY_PORT, but has no terminal.
  const bool has_terminal =
      static_cast<bool>(FileDescriptor(open("/dev/tty", O_RDONLY | O_CLOEXEC)));
  return has_terminal || task <= 0 || getsid(task) != getsid(0);
}

bool has_pmix_server() {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with("PMIX_SERVER_URI")) return is_set("PMIX_RANK");
  }
  return false;
}

// PMI_FD serves one MPI program, and a wrapper may have closed it; MPI would abort on a dead
// socket. Cray's PMI sets no PMI_FD.
bool has_pmi_server() {
  if (!is_set("PMI_FD")) return is_set("PMI_RANK");
  pollfd socket{optional_number("PMI_FD"), POLLRDHUP, 0};
  struct stat status{};
  return fstat(socket.fd, &status) == 0 && S_ISSOCK(status.st_mode) && poll(&socket, 1, 0) == 0;
}

Launch read(const Launcher& launcher) {
  Launch launch;
  launch.by = launcher.by;
  launch.launcher = launcher.name;
  Placement& placement = launch.placement;
  if (is_set(launcher.size) || launcher.marker == std::string_view(launcher.size)) {
    launch.size = whole_variable(launcher.size, 1, kMostRanks);
    if (launch.size > 1 && !is_set(launcher.rank)) {
      throw_invalid(launcher.size, " is ", launch.size, ", but ", launcher.rank,
                    " is ''; set it to ", "this process's rank, or unset ", launcher.size,
                    " to run alone");
    }
    if (is_set(launcher.rank)) {
      placement.rank = whole_variable(launcher.rank, 0, launch.size - 1);
    }
    launch.evidence = concat(launcher.size, " is ", launch.size);
  } else {
    launch.by = By::mpirun;
    launch.size = 0;
    placement.rank = whole_variable(launcher.rank, 0, kMostRanks);
    launch.evidence = concat(launcher.rank, " is ", placement.rank);
  }
  placement.local_rank = optional_number(launcher.local_rank);
  placement.local_size = optional_number(launcher.local_size);
  placement.node = optional_number(launcher.node);
  launch.one_host = placement.local_size == launch.size;
  for (const char* name : launcher.job) {
    if (*name != '\0' && is_set(launcher.job[0])) {
      launch.job += concat(name, "=", value_of(name), " ");
    }
  }
  launch.mpi = {launcher.mpi_family, launcher.is_part_of_mpi};
  if (launch.by == By::scheduler) {
    launch.has_pmi = has_pmix_server() || has_pmi_server();
    if (is_set("PMI_FD") && has_pmi_server()) launch.pmi_socket = optional_number("PMI_FD");
    launch.one_host = is_srun(launcher)
                          ? optional_number("SLURM_STEP_TASKS_PER_NODE") == launch.size
                          : optional_number("FLUX_JOB_NNODES") == 1;
    // Open MPI aborts the process where it finds neither PMIx nor Flux's library for PMI.
    if (!is_set("PMIX_RANK") && !is_set("FLUX_PMI_LIBRARY_PATH")) launch.mpi.family = "mpich";
  }
  return launch;
}

}  // namespace

std::optional<int> Launch::membership() {
  if (!is_set("HOROVOD_MEMBERSHIP")) return std::nullopt;
  return whole_variable("HOROVOD_MEMBERSHIP", 0, INT32_MAX);
}

Launch Launch::from_environment() {
  const std::vector<Candidate> found = find_candidates();
  if (found.empty()) {
    // A rank with no size is an error, and not a world of one.
    const bool is_rank =
        optional_number("HOROVOD_RANK") > 0 || value_of("HOROVOD_RENDEZVOUS").starts_with('@');
    return is_rank ? read(kLaunchers[0]) : Launch();
  }
  auto inner = found.begin();
  const auto takes_over = [&](const Candidate& outer) { return inner->gives_way_to(outer); };
  while (std::any_of(inner + 1, found.end(), takes_over)) ++inner;
  if (is_srun(*inner->launcher) && is_typed_into_srun_shell()) {
    Launch alone;
    alone.by = By::scheduler;
    return alone;
  }

  Launch launch = read(*inner->launcher);
  if (launch.by != By::horovodrun) return launch;
  // With --mpi, horovodrun starts its ranks through an mpirun.
  const auto mpirun = std::ranges::find_if(
      found, [](const Candidate& one) { return one.launcher->is_part_of_mpi; });
  if (mpirun != found.end()) launch.mpi = {mpirun->launcher->mpi_family, true};
  return launch;
}

std::string Launch::why_peers_are_expected() const {
  if (evidence.empty()) return "MPI says that there are others";
  std::string text = concat("it expects them since ", evidence, ", as under ", launcher);
  if (by != By::scheduler) text += "; if this process is meant to run alone, unset that variable";
  if (const auto controller = environment_variable("HOROVOD_CONTROLLER");
      by != By::horovodrun && controller) {
    text += concat("; HOROVOD_CONTROLLER is ", *controller, " here, and must be so on every rank");
  }
  return text;
}

std::string Launch::how_to_meet() const {
  const char* const easiest = launcher == "srun"
                                  ? "give srun --mpi=pmi2, or set MASTER_ADDR to rank 0's host"
                              : by == By::scheduler ? "set MASTER_ADDR to rank 0's host"
                                                    : "start the job with horovodrun";
  return concat(easiest, ", or set HOROVOD_RENDEZVOUS_DIR to a folder that all hosts share and no ",
                "other job uses, or set HOROVOD_RENDEZVOUS to HOST:PORT on rank 0's host and ",
                "HOROVOD_SECRET_KEY to a long random text");
}

}  // namespace hvd
