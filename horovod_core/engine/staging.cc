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

void Staging::separate(std::span<Piece> inputs, Pieces outputs) {
  if (inputs.size() < 2) return;
  extents_.clear();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].data == nullptr || inputs[i].size == 0) continue;
    const bool in_place = inputs[i].data == outputs[i].data;
    extents_.push_back({inputs[i], &inputs[i], in_place});
    if (!in_place) extents_.push_back({outputs[i], nullptr, true});
  }
  std::ranges::sort(extents_, std::less(), [](const Extent& extent) { return extent.memory.data; });

  // Each run of extents that overlap one another.
  for (auto first = extents_.begin(), last = first; first != extents_.end(); first = last) {
    std::byte* end = first->memory.data + first->memory.size;
    bool is_written = false;
    for (; last != extents_.end() && std::less()(last->memory.data, end); ++last) {
      end = std::max(end, last->memory.data + last->memory.size, std::less());
      is_written |= last->is_written;
    }
    if (!is_written || last - first == 1) continue;
    for (const Extent& extent : std::span(first, last)) {
      if (extent.input == nullptr) continue;
      extent.input->data = buffers_.emplace_back(allocate_buffer(extent.memory.size)).get();
      std::memcpy(extent.input->data, extent.memory.data, extent.memory.size);
    }
  }
}

void Staging::finish() {
  for (const auto& [tensor, packed, element_bytes] : scatters_) {
    tensor->output_layout.unpack(packed, tensor->output, element_bytes);
  }
  scatters_.clear();
  buffers_.clear();
}

}  // namespace hvd
