#pragma once

#include "backends/gpu/recipe.h"
#include "backends/gpu/staged_communicator.h"

namespace hvd {

// Queues one batch on a lane: at most one fused copy, one group of NCCL's calls, and one copy back.
// Pieces that lie end to end need no copy. What a rank copies is its own affair, since its calls to
// NCCL are the same either way.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const GpuPeers& peers, Lane& lane, const Watch& watch, NcclHandle& nccl,
                   bool all_have_kernels)
      : peers_(peers), lane_(lane), watch_(watch), nccl_(nccl), has_kernels_(all_have_kernels) {}

  void allreduce(Pieces input, Pieces output, const Reduction& reduction,
                 std::span<const int> contributors) override;
  void reducescatter(std::span<const Pieces> inputs, Pieces output,
                     const Reduction& reduction) override;
  void allgather(Pieces input, std::span<const Pieces> outputs) override;
  void broadcast(Pieces data, int root) override;
  void alltoall(std::span<const Pieces> inputs, std::span<const Pieces> outputs,
                size_t largest_share) override;

 private:
  // Where NCCL is to write. deliver() then brings it to the pieces.
  std::byte* target_for(Pieces output, const Conversion& conversion = {});
  void deliver(std::byte* target, Pieces output, const Conversion& conversion = {});

  // Where NCCL is to read. If that takes a copy, it goes to `room`, unless that is null.
  std::byte* source_for(Pieces input, std::byte* room, const Conversion& conversion = {});

  void launch(std::vector<NcclCall> calls, const NcclArithmetic& arithmetic = {});

  const GpuPeers& peers_;
  Lane& lane_;
  const Watch& watch_;
  NcclHandle& nccl_;
  bool has_kernels_;
};

}  // namespace hvd
