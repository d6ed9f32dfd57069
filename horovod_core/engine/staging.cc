#include "engine/staging.h"

namespace hvd {

Piece Staging::input(const LocalTensor& tensor, DType dtype, bool as_it_lies) {
  if (tensor.input_layout.is_row_major() || (as_it_lies && tensor.is_permuted)) {
    return {tensor.input, tensor.input_bytes};
  }
  const bool output_can_hold_it = tensor.output != nullptr && tensor.output != tensor.input &&
                                  tensor.output_layout.is_row_major();
  std::byte* const packed = output_can_hold_it
                                ? tensor.output
                                : buffers_.emplace_back(allocate_buffer(tensor.input_bytes)).get();
  tensor.input_layout.pack(tensor.input, packed, size_of(dtype));
  return {packed, tensor.input_bytes};
}

Piece Staging::output(const LocalTensor& tensor, DType dtype, bool as_it_lies, std::byte* input) {
  if (tensor.output_layout.is_row_major() || (as_it_lies && tensor.is_permuted)) {
    return {tensor.output, tensor.input_bytes};
  }
  const bool input_is_a_copy = input != nullptr && input != tensor.input;
  std::byte* const packed =
      input_is_a_copy ? input : buffers_.emplace_back(allocate_buffer(tensor.input_bytes)).get();
  scatters_.push_back({&tensor, packed, size_of(dtype)});
  return {packed, tensor.input_bytes};
}

void Staging::finish() {
  for (const auto& [tensor, packed, element_bytes] : scatters_) {
    tensor->output_layout.unpack(packed, tensor->output, element_bytes);
  }
  scatters_.clear();
  buffers_.clear();
}

}  // namespace hvd
