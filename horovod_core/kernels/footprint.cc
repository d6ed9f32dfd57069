#include "kernels/footprint.h"

#include <algorithm>
#include <numeric>

namespace hvd {
namespace {

uint64_t step_of(const Footprint& tensor, const Layout::Axis& axis) {
  return static_cast<uint64_t>(std::abs(axis.stride)) * tensor.element_bytes;
}

// Splits a tensor's axes at `least_step`. The outer ones' steps go into `period`, as a common
// divisor. Returns how many bytes the inner ones span.
uint64_t inner_span(const Footprint& tensor, uint64_t least_step, uint64_t& period) {
  if (tensor.axes.empty()) return tensor.end - tensor.begin;
  uint64_t span = tensor.element_bytes;
  for (const Layout::Axis& axis : tensor.axes) {
    const uint64_t step = step_of(tensor, axis);
    if (step >= least_step) {
      period = std::gcd(period, step);
    } else {
      span += static_cast<uint64_t>(axis.size - 1) * step;
    }
  }
  return span;
}

// Whether both repeat with one period, and take different parts of it.
bool interleave(const Footprint& a, const Footprint& b, uint64_t least_step) {
  uint64_t period = 0;
  const uint64_t span_a = inner_span(a, least_step, period);
  const uint64_t span_b = inner_span(b, least_step, period);
  if (period == 0) return false;
  const uint64_t distance = (b.begin % period + period - a.begin % period) % period;
  return span_a <= distance && distance + span_b <= period;
}

}  // namespace

Footprint::Footprint(const void* data, size_t bytes, size_t element_size, const Layout& layout)
    : begin(reinterpret_cast<uintptr_t>(data)),
      end(begin + bytes),
      element_bytes(element_size),
      axes(layout.axes()) {
  if (layout.is_row_major() || bytes == 0) return;
  const auto [lowest, highest] = layout.reach();
  begin += static_cast<uintptr_t>(lowest) * element_bytes;
  end = begin + static_cast<uintptr_t>(highest - lowest + 1) * element_bytes;
}

bool overlap(const Footprint& a, const Footprint& b) {
  if (std::max(a.begin, b.begin) >= std::min(a.end, b.end)) return false;
  for (const Footprint* tensor : {&a, &b}) {
    for (const Layout::Axis& axis : tensor->axes) {
      if (interleave(a, b, step_of(*tensor, axis))) return false;
    }
  }
  return true;
}

std::vector<size_t> find_overlapping(std::span<const Footprint> footprints) {
  std::vector<size_t> order(footprints.size());
  std::iota(order.begin(), order.end(), size_t{0});
  std::ranges::sort(order, {}, [&](size_t i) { return footprints[i].begin; });
  std::vector<bool> overlaps(order.size());
  for (auto first = order.begin(); first != order.end(); ++first) {
    const Footprint& lower = footprints[*first];
    for (auto next = first + 1; next != order.end() && footprints[*next].begin < lower.end;
         ++next) {
      if (overlap(lower, footprints[*next])) overlaps[*first] = overlaps[*next] = true;
    }
  }
  std::erase_if(order, [&](size_t i) { return !overlaps[i]; });
  std::ranges::sort(order);
  return order;
}

}  // namespace hvd
