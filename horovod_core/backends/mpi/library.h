// Finds the MPI library that this process should use, and the plugin for its ABI.
#pragma once

#include <string>

#include "backends/mpi/mpi_plugin.h"

namespace hvd {

struct MpiLibrary {
  std::string path;
  const MpiPlugin* plugin;
};

// `family` is "openmpi" or "mpich" if the launcher shows which it must be, and else empty. The
// first success holds for the life of the process. One thread at a time calls it.
const MpiLibrary& load_mpi(std::string_view family);

}  // namespace hvd
