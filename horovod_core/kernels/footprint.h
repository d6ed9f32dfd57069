// Whether two tensors share memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/strided.h"

namespace hvd {

// The memory that a tensor occupies. It refers to the layout's axes, so the layout must outlive it.
struct Footprint {
  Footprint(const void* data, size_t bytes, size_t element_size, const Layout& layout);

  uintptr_t begin;  // Its lowest byte,
  uintptr_t end;    // and the one after its highest.
  size_t element_bytes;
  std::span<const Layout::Axis> axes;
};

// Never false for tensors that share a byte. It is false for those that only interleave, as a
// matrix's columns do, unless their strides are unusual.
bool overlap(const Footprint& a, const Footprint& b);

// The positions of the footprints that overlap another, in ascending order.
std::vector<size_t> find_overlapping(std::span<const Footprint> footprints);

}  // namespace hvd
