// What a back end does: move bytes between the ranks of a process set.
//
// By the time it is called the ranks have agreed on the operation and are all making the same call.
// Strides, fusion, result sizes and Adasum are handled above it. Ranks are counted by their
// position in the set. Only the thread that is driving the engine calls a back end.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/pieces.h"
#include "kernels/reduce.h"

namespace hvd {

enum class AllreduceAlgorithm : uint8_t { flat, hierarchical };

// Each call returns with its outputs written, or throws and never touches them again. On a GPU, it
// returns with that work queued.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Reduces the inputs of the `contributors`, in that order. Each output piece has the size of its
  // input piece, and may be the same memory.
  virtual void allreduce(Pieces input, Pieces output, const Reduction& reduction,
                         std::span<const int> contributors) = 0;

  // An allreduce by a given algorithm, whatever the settings say. The autotuner uses it. A back
  // end that has one level has no choice to make.
  virtual void allreduce_by(AllreduceAlgorithm /*algorithm*/, Pieces input, Pieces output,
                            const Reduction& reduction, std::span<const int> contributors) {
    allreduce(input, output, reduction, contributors);
  }

  // `output` is the reduction of every rank's inputs[this rank], and is cut into pieces like it.
  virtual void reducescatter(std::span<const Pieces> inputs, Pieces output,
                             const Reduction& reduction) = 0;

  // outputs[r] gets rank r's input.
  virtual void allgather(Pieces input, std::span<const Pieces> outputs) = 0;

  // Read on the root, written on the others.
  virtual void broadcast(Pieces data, int root) = 0;

  // outputs[r] gets rank r's inputs[this rank]. `largest_share` is the size of the largest input
  // on any rank.
  virtual void alltoall(std::span<const Pieces> inputs, std::span<const Pieces> outputs,
                        size_t largest_share) = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Called on the members of a new process set. `members` are ranks of the world, ascending.
  virtual std::unique_ptr<Communicator> connect(int process_set, std::span<const int> members) = 0;
};

}  // namespace hvd
