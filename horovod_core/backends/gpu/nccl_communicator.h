#pragma once

#include "backends/gpu/nccl_plan.h"
#include "backends/gpu/staged_communicator.h"

namespace hvd {

// Queues one batch on a stream: at most one fused copy in, one NCCL group, and one copy out.
// Contiguous pieces need no copy. Each rank decides for itself whether to copy, since its NCCL
// calls are the same either way.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const GpuPeers& peers, CommStream& comm_stream, const Watch& watch,
                   NcclHandle& nccl, bool all_have_kernels)
      : peers_(peers),
        comm_stream_(comm_stream),
        watch_(watch),
        nccl_(nccl),
        has_kernels_(all_have_kernels) {}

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
  CommStream& comm_stream_;
  const Watch& watch_;
  NcclHandle& nccl_;
  bool has_kernels_;
};

}  // namespace hvd
