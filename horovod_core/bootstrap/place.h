// A rank's local and cross numbers as scripts see them.
#pragma once

#include <span>
#include <string>

#include "bootstrap/launch.h"
#include "protocol/topology.h"

namespace hvd {

struct NodeFacts {
  Placement placement;
  std::string machine;
};

// Scripts choose their GPU by the local rank, and only the launcher knows which ranks it has given
// the same GPUs: containers can share those and no memory, or the reverse. So its numbers count,
// and `topology` supplies only those that it leaves out.
hvd_place launchers_place(const Topology& topology, std::span<const NodeFacts> ranks);

}  // namespace hvd
