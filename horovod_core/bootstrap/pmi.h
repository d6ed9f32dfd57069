// A client of PMI-1, which `srun --mpi=pmi2` and Flux serve on the socket in PMI_FD. It lets ranks
// meet that have no shared folder, and no MPI that speaks PMI.
#pragma once

#include <string>

#include "base/deadline.h"

namespace hvd {

// Returns rank 0's `text`, which has no spaces and at most 900 bytes. Every launched rank must call
// it. This uses up the socket, so a process can call it only once.
std::string broadcast_through_pmi(int socket, int rank, const std::string& text,
                                  const Deadline& deadline);

}  // namespace hvd
