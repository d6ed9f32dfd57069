#pragma once

#include "backends/backend.h"
#include "backends/gpu/lane.h"

namespace hvd {

// The ranks of a process set, as the GPU back end sees them.
struct GpuPeers {
  Communicator& on_host;
  int position;
  std::vector<size_t> hosts;  // By position.

  [[nodiscard]] size_t size() const { return hosts.size(); }
};

// Copies a GPU's data to pinned memory, and has the back end for host memory do the work. Unlike
// NCCL, it waits for the GPU. It lasts for one batch.
class StagedCommunicator final : public Communicator {
 public:
  // A rank that has joined may have no lane.
  StagedCommunicator(const GpuPeers& peers, Lane* lane, const Watch& watch)
      : peers_(peers), lane_(lane), watch_(watch) {}

  // Also takes Adasum, which first averages within each host, as Horovod's does on GPUs.
  void allreduce(Pieces input, Pieces output, const Reduction& reduction,
                 std::span<const int> contributors) override;
  void reducescatter(std::span<const Pieces> inputs, Pieces output,
                     const Reduction& reduction) override;
  void allgather(Pieces input, std::span<const Pieces> outputs) override;
  void broadcast(Pieces data, int root) override;
  void alltoall(std::span<const Pieces> inputs, std::span<const Pieces> outputs,
                size_t largest_share) override;

 private:
  using Lists = std::span<const Pieces>;

  // Calls work(inputs, outputs) with mirrors of both. `in_place` makes those the same.
  template <typename Work>
  void through_host(Lists inputs, Lists outputs, bool in_place, const Work& work);

  const GpuPeers& peers_;
  Lane* lane_;
  const Watch& watch_;
};

}  // namespace hvd
