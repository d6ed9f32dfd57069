#pragma once

#include <vector>

#include "backends/pieces.h"
#include "engine/operation.h"

namespace hvd {

// Presents one batch's tensors to a back end as plain runs of bytes, through copies where their
// strides make that necessary.
class Staging {
 public:
  // The tensor's input. `as_it_lies` allows a permuted tensor to travel in the order of its memory.
  Piece input(const LocalTensor& tensor, DType dtype, bool as_it_lies);

  // Where its output goes. `input` is what input() gave, or null if the input is not needed.
  Piece output(const LocalTensor& tensor, DType dtype, bool as_it_lies, std::byte* input);

  // Replaces with copies the inputs that share memory with another tensor's output, as tied weights
  // do. A back end writes one tensor's result before it has read all of the next.
  void separate(std::span<Piece> inputs, Pieces outputs);

  // Moves the outputs to their places, and frees the copies.
  void finish();

 private:
  struct Scatter {
    const LocalTensor* tensor;
    const std::byte* packed;
    size_t element_bytes;
  };

  struct Extent {
    Piece memory;
    Piece* input;  // Null if it is only written.
    bool is_written;
  };

  std::vector<Extent> extents_;  // Kept for its capacity.
  std::vector<Buffer> buffers_;
  std::vector<Scatter> scatters_;
};

}  // namespace hvd
