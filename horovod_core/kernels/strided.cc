#include "kernels/strided.h"

#include <algorithm>
#include <cstring>
#include <string_view>

namespace hvd {
namespace {

// One dimension of a copy, with steps in bytes.
struct Dimension {
  int64_t size;
  int64_t from_step;
  int64_t to_step;
};

// Copies the last two dimensions in tiles, so that a transpose uses each cache line that it loads.
template <size_t Bytes>
void copy_plane(const std::byte* from, std::byte* to, Dimension rows, Dimension columns) {
  constexpr int64_t kTile = 32;
  if (columns.from_step == Bytes && columns.to_step == Bytes) {
    for (int64_t row = 0; row < rows.size; ++row) {
      std::memcpy(to + row * rows.to_step, from + row * rows.from_step,
                  static_cast<size_t>(columns.size) * Bytes);
    }
    return;
  }
  for (int64_t top = 0; top < rows.size; top += kTile) {
    for (int64_t left = 0; left < columns.size; left += kTile) {
      const int64_t right = std::min(left + kTile, columns.size);
      for (int64_t row = top; row < std::min(top + kTile, rows.size); ++row) {
        for (int64_t column = left; column < right; ++column) {
          std::memcpy(to + row * rows.to_step + column * columns.to_step,
                      from + row * rows.from_step + column * columns.from_step, Bytes);
        }
      }
    }
  }
}

template <size_t Bytes>
void copy(const std::byte* from, std::byte* to, std::span<const Dimension> dimensions) {
  const Dimension outer = dimensions[0];
  if (dimensions.size() == 1) return copy_plane<Bytes>(from, to, {1, 0, 0}, outer);
  if (dimensions.size() == 2) return copy_plane<Bytes>(from, to, outer, dimensions[1]);
  for (int64_t i = 0; i < outer.size; ++i) {
    copy<Bytes>(from + i * outer.from_step, to + i * outer.to_step, dimensions.subspan(1));
  }
}

enum class Direction : uint8_t { pack, unpack };

void copy(const std::byte* from, std::byte* to, std::span<const Layout::Axis> axes,
          size_t element_bytes, Direction direction) {
  std::vector<Dimension> dimensions(axes.size());
  auto packed_step = static_cast<int64_t>(element_bytes);
  for (size_t i = axes.size(); i-- > 0;) {
    const int64_t step = axes[i].stride * static_cast<int64_t>(element_bytes);
    dimensions[i] = direction == Direction::pack ? Dimension{axes[i].size, step, packed_step}
                                                 : Dimension{axes[i].size, packed_step, step};
    packed_step *= axes[i].size;
  }
  if (element_bytes == 1) return copy<1>(from, to, dimensions);
  if (element_bytes == 2) return copy<2>(from, to, dimensions);
  if (element_bytes == 4) return copy<4>(from, to, dimensions);
  if (element_bytes == 8) return copy<8>(from, to, dimensions);
  copy<16>(from, to, dimensions);
}

bool runs_row_major(std::span<const int64_t> shape, const int64_t* strides) {
  int64_t expected = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != expected) {
      return std::find(shape.begin(), shape.end(), 0) != shape.end();
    }
    expected *= shape[i];
  }
  return true;
}

}  // namespace

Layout::Layout(std::span<const int64_t> shape, const int64_t* strides) {
  if (strides == nullptr || runs_row_major(shape, strides)) return;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    if (!axes_.empty() && axes_.back().stride == strides[i] * shape[i]) {
      axes_.back() = {axes_.back().size * shape[i], strides[i]};
    } else {
      axes_.push_back({shape[i], strides[i]});
    }
  }
}

bool Layout::is_dense() const {
  std::vector<Axis> sorted = axes_;
  std::sort(sorted.begin(), sorted.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  int64_t expected = 1;
  for (const Axis& axis : sorted) {
    if (axis.stride != expected) return false;
    expected *= axis.size;
  }
  return true;
}

bool Layout::is_expanded() const {
  return std::any_of(axes_.begin(), axes_.end(), [](Axis axis) { return axis.stride == 0; });
}

std::pair<int64_t, int64_t> Layout::reach() const {
  std::pair<int64_t, int64_t> ends;
  for (const auto& [size, stride] : axes_) {
    (stride < 0 ? ends.first : ends.second) += (size - 1) * stride;
  }
  return ends;
}

uint64_t Layout::fingerprint() const {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(axes_.data()), axes_.size() * sizeof(Axis)});
}

void Layout::pack(const std::byte* tensor, std::byte* packed, size_t element_bytes) const {
  copy(tensor, packed, axes_, element_bytes, Direction::pack);
}

void Layout::unpack(const std::byte* packed, std::byte* tensor, size_t element_bytes) const {
  copy(packed, tensor, axes_, element_bytes, Direction::unpack);
}

}  // namespace hvd
