// The first meeting of the ranks, through whichever controller started them.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/settings.h"
#include "control/card.h"
#include "control/controller.h"
#include "control/topology.h"

namespace hvd {

// Connections for control messages, by the rank at the other end. They form a tree: rank 0 is above
// the other hosts' leaders, and each leader above its neighbours. Any between two other leaders
// carries nothing, and only shows if that path breaks. A job on one host has none.
using Links = std::map<int, Socket>;

struct Introduction {
  Topology topology;
  hvd_place place;                            // As scripts see it, which is as the launcher has it.
  std::map<std::string, std::string> agreed;  // The terms to which some rank has given a value.
  FileDescriptor host_memory;  // An empty memory file, shared by the ranks of this host.
  bool cores_are_shared;       // Whether this machine has more ranks than they may use cores.
  Links links;
  Links timeline_links;                     // The same tree, also within one host.
  std::vector<std::string> address_toward;  // By host: this one's, on a path to it that works.
  uint64_t world;                           // A random number, the same on all its ranks.
};

// Throws on every rank if they give a term different values.
Introduction introduce(Controller& controller, const Terms& terms, const Settings& settings,
                       const InterruptCheck& interrupted, const Launch& launch = {});

}  // namespace hvd
