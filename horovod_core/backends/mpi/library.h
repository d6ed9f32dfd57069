// Finds the MPI library that this process should use, and the plugin for its ABI.
#pragma once

#include <string>

#include "backends/mpi/mpi_plugin.h"

namespace hvd {

struct MpiLibrary {
  std::string path;
  const MpiPlugin* plugin;
};

// What the launcher shows of the library.
struct MpiHint {
  std::string family;       // "openmpi" or "mpich": only that one is searched for. Empty for both.
  bool is_binding = false;  // Whether a library that is named or loaded must be of that family too.
  bool is_optional = false;  // Whether the job can do without MPI.
};

// The first success holds for the life of the process. One thread at a time calls it.
const MpiLibrary& load_mpi(const MpiHint& hint = {});

}  // namespace hvd
