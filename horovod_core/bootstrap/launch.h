// What the environment says about how this process was started.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backends/mpi/library.h"

namespace hvd {

// Where the launcher has put a rank. A number that it does not give is kUnknown.
struct Placement {
  static constexpr int32_t kUnknown = -1;

  int32_t rank = 0;
  int32_t local_rank = kUnknown;
  int32_t local_size = kUnknown;
  int32_t node = kUnknown;
};

struct Launch {
  // `mpirun` stands for every launcher that only starts MPI jobs, and `scheduler` for srun and
  // Flux, which start any program and may offer MPI beside it.
  enum class By : uint8_t { nobody, horovodrun, torchrun, mpirun, scheduler };

  // Where launchers are nested, as mpirun within srun, this is the innermost.
  static Launch from_environment();

  // In an elastic job, the number that the launcher has given this set of ranks; or 0 for a worker
  // that has yet to join one, and is a world by itself meanwhile.
  static std::optional<int> membership();

  // For a rank that waits: the variable that promises other ranks, and how to run alone.
  [[nodiscard]] std::string why_peers_are_expected() const;

  // The ways in which the user could let the ranks find one another.
  [[nodiscard]] std::string how_to_meet() const;

  By by = By::nobody;
  std::string launcher;  // Its name, for messages.
  Placement placement;
  int size = 1;           // 0 if only MPI knows.
  std::string evidence;   // "WORLD_SIZE is 4".
  std::string job;        // Tells this job from others. No secret; empty if there is nothing.
  bool one_host = false;  // Known to be so.
  bool has_pmi = false;   // A scheduler serves PMI or PMIx, through which MPI could start.
  std::optional<int> pmi_socket;  // If that is PMI-1, and no program has used it up.
  MpiHint mpi;
};

}  // namespace hvd
