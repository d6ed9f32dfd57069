// The arguments of the two CUDA kernels. Each is passed by value, so it must fit in 4 KiB.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/types.h"

namespace hvd {

inline constexpr uint32_t kThreadsPerBlock = 256;

// How elements travel, where NCCL could not reduce them as they are.
enum class Encoding : uint8_t {
  bytes,    // Unchanged. Sizes count bytes.
  scaled,   // A float, times the factor.
  widened,  // An integer as an int64, whose sum is then divided.
  split,    // A 64-bit integer as two int64s, for its halves, so that their sums cannot overflow.
  ordered,  // A float, times the factor, as an int64 that sorts like it, with NaN at one end.
};

// Packs many tensors with no gaps into one buffer, or unpacks them. `scaled` may work in place.
struct FusedCopy {
  static constexpr const char* kKernel = "hvd_fused_copy";
  static constexpr uint32_t kMostTensors = 192;

  static constexpr uint64_t elements_per_block(Encoding encoding) {
    return uint64_t{kThreadsPerBlock} * (encoding == Encoding::bytes ? 64 : 16);
  }

  std::byte* packed = nullptr;
  double factor = 1;
  int32_t divisor = 1;
  uint32_t tensor_count = 0;
  DType dtype = DType::uint8;  // Not complex.
  Encoding encoding = Encoding::bytes;
  bool unpacks = false;
  bool nan_is_least = false;
  // Tensor i is elements starts[i] to starts[i + 1] of the buffer, and none is empty.
  std::byte* tensors[kMostTensors] = {};
  uint64_t starts[kMostTensors + 1] = {};
  uint32_t first_blocks[kMostTensors + 1] = {};

  [[nodiscard]] uint32_t blocks() const { return first_blocks[tensor_count]; }
};

// Packs one tensor with any strides in row-major order, or unpacks it.
struct StridedCopy {
  static constexpr const char* kKernel = "hvd_strided_copy";
  // Each axis has at least two elements, and a tensor has fewer than 2^63.
  static constexpr uint32_t kMostAxes = 63;
  static constexpr uint64_t kElementsPerBlock = uint64_t{kThreadsPerBlock} * 4;

  std::byte* packed = nullptr;
  std::byte* tensor = nullptr;
  uint64_t count = 0;
  uint32_t element_bytes = 0;
  uint32_t axis_count = 0;
  bool unpacks = false;
  uint64_t sizes[kMostAxes] = {};
  int64_t strides[kMostAxes] = {};  // In elements.

  [[nodiscard]] uint32_t blocks() const {
    return static_cast<uint32_t>(divide_up(count, kElementsPerBlock));
  }
};

static_assert(sizeof(FusedCopy) <= 4096 && sizeof(StridedCopy) <= 4096);

}  // namespace hvd
