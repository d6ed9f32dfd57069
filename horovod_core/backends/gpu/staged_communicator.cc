#include "backends/gpu/staged_communicator.h"

#include "backends/adasum.h"

namespace hvd {
namespace {

// Copies of lists of pieces, packed one after another in host memory.
class Mirror {
 public:
  Mirror(std::span<const Pieces> lists, std::byte* memory) {
    for (const Pieces list : lists) {
      std::vector<Piece>& pieces = pieces_.emplace_back();
      for (const auto& [data, size] : list) {
        pieces.push_back({data == nullptr ? nullptr : memory, size});
        if (data != nullptr) memory += size;
      }
    }
    lists_.assign(pieces_.begin(), pieces_.end());
  }

  [[nodiscard]] std::span<const Pieces> lists() const { return lists_; }

 private:
  std::vector<std::vector<Piece>> pieces_;
  std::vector<Pieces> lists_;
};

size_t size_of_all(std::span<const Pieces> lists) {
  size_t total = 0;
  for (const Pieces list : lists) total += is_absent(list) ? 0 : total_size(list);
  return total;
}

void copy_all(CommStream& comm_stream, std::span<const Pieces> from, std::span<const Pieces> to) {
  for (size_t list = 0; list < from.size(); ++list) {
    for (size_t i = 0; i < from[list].size(); ++i) {
      const Piece source = from[list][i];
      if (source.data != nullptr) comm_stream.copy(to[list][i].data, source.data, source.size);
    }
  }
}

}  // namespace

template <typename Work>
void StagedCommunicator::through_host(Lists inputs, Lists outputs, bool in_place,
                                      const Work& work) {
  if (comm_stream_ == nullptr) return work(inputs, outputs);
  const size_t offset = in_place ? 0 : round_up(size_of_all(inputs), kCacheLine);
  std::byte* const memory = comm_stream_->pinned(offset + size_of_all(outputs));
  const Mirror host_inputs(inputs, memory);
  const Mirror host_outputs(outputs, memory + offset);
  copy_all(*comm_stream_, inputs, host_inputs.lists());
  comm_stream_->finish(watch_);
  work(host_inputs.lists(), host_outputs.lists());
  copy_all(*comm_stream_, host_outputs.lists(), outputs);
}

void StagedCommunicator::allreduce(Pieces input, Pieces output, const Reduction& reduction,
                                   std::span<const int> contributors) {
  through_host({&input, 1}, {&output, 1}, true, [&](Lists from, Lists to) {
    if (reduction.op != ReduceOp::adasum) {
      return peers_.on_host.allreduce(from[0], to[0], reduction, contributors);
    }
    adasum(peers_.on_host, peers_.position, peers_.hosts, from[0], to[0], reduction);
  });
}

void StagedCommunicator::reducescatter(Lists inputs, Pieces output, const Reduction& reduction) {
  through_host(inputs, {&output, 1}, false,
               [&](Lists from, Lists to) { peers_.on_host.reducescatter(from, to[0], reduction); });
}

void StagedCommunicator::allgather(Pieces input, Lists outputs) {
  through_host({&input, 1}, outputs, false,
               [&](Lists from, Lists to) { peers_.on_host.allgather(from[0], to); });
}

void StagedCommunicator::broadcast(Pieces data, int root) {
  const bool sends = root == peers_.position;
  const Lists all(&data, 1);
  through_host(sends ? all : Lists(), sends ? Lists() : all, false, [&](Lists from, Lists to) {
    peers_.on_host.broadcast(sends ? from[0] : to[0], root);
  });
}

void StagedCommunicator::alltoall(Lists inputs, Lists outputs, size_t largest_share) {
  through_host(inputs, outputs, false,
               [&](Lists from, Lists to) { peers_.on_host.alltoall(from, to, largest_share); });
}

}  // namespace hvd
