// Copies between a tensor with any strides and row-major memory with no gaps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace hvd {

// Where a tensor's elements lie, with neighbouring dimensions merged where they run on.
class Layout {
 public:
  Layout() = default;  // Row-major with no gaps.

  // `strides` is in elements; null means row-major.
  Layout(std::span<const int64_t> shape, const int64_t* strides);

  [[nodiscard]] bool is_row_major() const { return axes_.empty(); }

  // Whether the elements fill one block of memory, in whatever order.
  [[nodiscard]] bool is_dense() const;

  // Whether a dimension has stride 0, so that several elements share one address.
  [[nodiscard]] bool is_expanded() const;

  // Equal for two tensors of one shape that order their elements alike.
  [[nodiscard]] uint64_t fingerprint() const;

  bool operator==(const Layout&) const = default;

  // Neither is for row-major tensors, which need no copy.
  void pack(const std::byte* tensor, std::byte* packed, size_t element_bytes) const;
  void unpack(const std::byte* packed, std::byte* tensor, size_t element_bytes) const;

  struct Axis {
    int64_t size;
    int64_t stride;
    bool operator==(const Axis&) const = default;
  };

  // Outermost first. A row-major tensor has none.
  [[nodiscard]] std::span<const Axis> axes() const { return axes_; }

  // The offsets, in elements, of the lowest and the highest. Not for row-major tensors.
  [[nodiscard]] std::pair<int64_t, int64_t> reach() const;

 private:
  std::vector<Axis> axes_;
};

}  // namespace hvd
