// How a process set's ranks agree, at their first GPU operation, on whether to use NCCL.
#pragma once

#include "backends/gpu/staged_communicator.h"
#include "backends/nccl/nccl_plugin.h"
#include "base/settings.h"

namespace hvd {

// The same on every member, but for the handles themselves.
struct Route {
  std::vector<std::unique_ptr<NcclHandle>> nccl;  // One for each stream that it may use, or none.
  std::string why_no_nccl;
  std::string why_no_kernels;  // Empty if every member has them.
  bool is_final = true;        // False if a member has yet to show which GPU is its own.
};

struct OwnGpu {
  Gpu* gpu = nullptr;  // Null on a rank that joined before it used any.
  std::string why_no_kernels;
};

// Every member calls it together. `members` are their ranks in the world.
Route find_route(const GpuPeers& peers, std::span<const int> members, const OwnGpu& own,
                 const Settings& settings, const Watch& watch);

}  // namespace hvd
