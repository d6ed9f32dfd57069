// Tells NCCL and MPI which network interfaces to use. Each reads variables as it starts, and a
// value that the user has given, in the environment or in the library's own files, always stands.
#pragma once

#include <span>
#include <string>

#include "protocol/topology.h"

namespace hvd {

// NCCL gets the `named` interfaces, or else those that lead to the other hosts; left to itself, it
// takes the first that it finds. init() calls this, since a script may use NCCL before we do.
void steer_nccl(std::span<const std::string> named, const Topology& topology,
                std::span<const std::string> address_toward);

// MPI gets the `named` interfaces, or else all but bridges such as docker0. Those have one address
// on every host, and MPI would take it for a way to its peer, and hang.
void steer_mpi(std::span<const std::string> named, const std::string& library_path);

}  // namespace hvd
