// The collectives, on top of any transport. Data goes in chunks, several of which are under way at
// once, so that the link stays busy while a rank copies and adds.
#pragma once

#include <functional>

#include "backends/backend.h"
#include "backends/network/network.h"

namespace hvd {

// The data of an allreduce, made and used one chunk at a time. The order of the calls depends on
// nothing but `count`, so they may be collectives of some other group of ranks.
struct Chunks {
  size_t count;
  size_t largest;  // In bytes.
  // Writes the next chunk, and returns its size, which is the same on every rank.
  std::function<size_t(std::byte* chunk)> fill;
  // Takes the next result.
  std::function<void(std::byte* chunk, size_t size)> drain;
};

class NetworkCommunicator final : public Communicator {
 public:
  // `members` are ranks of the world, in any order; `rank` is one of them.
  NetworkCommunicator(Network& network, CpuKernels kernels, size_t chunk_bytes,
                      std::vector<int> members, int rank);

  // The size of chunk that suits this many ranks.
  static size_t chunk_for(size_t chunk_bytes, size_t ranks);

  void allreduce(Pieces input, Pieces output, const Reduction& reduction,
                 std::span<const int> contributors) override;
  void reducescatter(std::span<const Pieces> inputs, Pieces output,
                     const Reduction& reduction) override;
  void allgather(Pieces input, std::span<const Pieces> outputs) override;
  void broadcast(Pieces data, int root) override;
  void alltoall(std::span<const Pieces> inputs, std::span<const Pieces> outputs,
                size_t largest_share) override;

  void allreduce(const Chunks& chunks, const Reduction& reduction,
                 std::span<const int> contributors);
  [[nodiscard]] std::span<const int> everyone() const { return everyone_; }

  // Like alltoall, but leaves out this rank's own share. A single input goes to every rank.
  void exchange(std::span<const Pieces> inputs, std::span<const Pieces> outputs);

 private:
  struct Slot;

  template <typename First, typename Second, typename Third>
  void pipeline(size_t count, size_t slot_bytes, const First& first, const Second& second,
                const Third& third);
  template <typename Visit>
  void for_each_peer(const Visit& visit) const;
  [[nodiscard]] size_t share_for(std::span<const Pieces> inputs,
                                 std::span<const Pieces> outputs) const;
  void reduce(const Reduction& reduction, std::byte* output, size_t bytes) const;

  Network& network_;
  CpuKernels kernels_;
  std::vector<int> members_;
  size_t me_;
  size_t size_;
  size_t chunk_;
  std::vector<int> everyone_;
  std::vector<const std::byte*> sources_;
};

// Every byte goes through the transport, also between the ranks of one host. Sums are taken in rank
// order, so they have the same bits as through shared memory.
class NetworkBackend final : public Backend {
 public:
  NetworkBackend(std::unique_ptr<Transport> transport, Host& host, CpuKernels kernels,
                 size_t chunk_bytes);

  std::unique_ptr<Communicator> connect(int process_set, std::span<const int> members) override;

  // This sends nothing, and is cheap.
  NetworkCommunicator among(std::vector<int> members);

  [[nodiscard]] size_t chunk_bytes() const { return chunk_bytes_; }

 private:
  Network network_;
  int rank_;
  CpuKernels kernels_;
  size_t chunk_bytes_;
};

}  // namespace hvd
