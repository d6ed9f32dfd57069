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

  // Moves the outputs to their places, and frees the copies.
  void finish();

 private:
  struct Scatter {
    const LocalTensor* tensor;
    const std::byte* packed;
    size_t element_bytes;
  };

  std::vector<Buffer> buffers_;
  std::vector<Scatter> scatters_;
};

}  // namespace hvd
