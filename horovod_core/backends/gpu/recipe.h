#pragma once

#include <optional>

#include "backends/gpu/lane.h"
#include "backends/nccl/nccl_plugin.h"
#include "kernels/reduce.h"

namespace hvd {

// A reduction as NCCL's arithmetic between two conversions.
struct Recipe {
  Conversion before;
  NcclArithmetic arithmetic;
  Conversion after;

  // How many of NCCL's elements this many bytes of a tensor become.
  [[nodiscard]] size_t count(size_t bytes) const {
    return before.packed_bytes(bytes) / size_of(arithmetic.dtype);
  }
};

// Empty if the host must do it. Plain logic, so ranks that agree on the arguments agree on this.
std::optional<Recipe> recipe_for(const Reduction& reduction, bool all_contribute, bool has_kernels);

}  // namespace hvd
