#pragma once

#include <vector>

#include "backends/memory.h"
#include "backends/pieces.h"
#include "engine/operation.h"

namespace hvd {

// Presents one batch's tensors to a back end as contiguous bytes. A tensor is copied only if it is
// strided, or on another GPU.
class Staging {
 public:
  void begin(Memory& memory) { memory_ = &memory; }

  // The tensor's input. `as_it_lies` allows a permuted tensor to travel in the order of its memory.
  Piece input(const LocalTensor& tensor, DType dtype, bool as_it_lies);

  // Where its output goes. `input` is what input() gave, or null if the input is not needed.
  Piece output(const LocalTensor& tensor, DType dtype, bool as_it_lies, std::byte* input);

  // Replaces with copies the pieces that share memory with another tensor's output, as tied weights
  // do. A back end writes one tensor's result before it has read all of the next; and NCCL may
  // round one element differently in two places, so the order of the writes must be the same on all
  // ranks.
  void separate(std::span<Piece> inputs, std::span<Piece> outputs);

  void copy(Piece from, Piece to) { memory_->copy(to.data, from.data, to.size); }

  // Moves the outputs to their places, and frees the copies.
  void finish();

 private:
  struct Scatter {
    std::byte* packed;
    Piece to;
    const Layout* layout;  // Null for a plain copy.
    size_t element_bytes;
    int device;
  };

  struct Extent {
    Piece memory;
    size_t index;
    bool is_written;
  };

  Memory* memory_ = nullptr;
  std::vector<Extent> extents_;  // Kept for its capacity.
  std::vector<Scatter> scatters_;
};

}  // namespace hvd
