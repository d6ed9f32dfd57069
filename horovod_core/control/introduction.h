// The first meeting of the ranks, through whichever controller started them.
#pragma once

#include <horovod/horovod.h>

#include <string>
#include <utility>
#include <vector>

#include "base/resources.h"
#include "control/controller.h"

namespace hvd {

// Things that must be the same on every rank: each one's name, and its value here.
using Terms = std::vector<std::pair<std::string, std::string>>;

struct Introduction {
  hvd_place place;
  FileDescriptor host_memory;  // An empty memory file, shared by the ranks of this host.
  int host_cores;              // How many cores those ranks may use between them.
};

// Throws on every rank if their terms differ.
Introduction introduce(Controller& controller, const Terms& terms, Duration timeout,
                       const InterruptCheck& interrupted);

}  // namespace hvd
