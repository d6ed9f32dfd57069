// Sixteen-byte vectors, which every x86-64 and AArch64 CPU has.
#include <algorithm>

#include "kernels/vector_reduce.h"

namespace hvd {
namespace {

struct Portable {
  static constexpr size_t kBytes = 16;
  static constexpr bool kConvertsHalf = false;
  using Mask = Vector<uint64_t, kBytes>;
  static bool any(Mask mask) { return (mask[0] | mask[1]) != 0; }
};

// Calls `visit` with the format of `dtype` and with each run of elements that fits one vector.
template <typename Visit>
void for_each_vector(DType dtype, size_t count, const Visit& visit) {
  const auto loop = [&]<typename Format>(Format format) {
    constexpr size_t kLanes = Format::kBytes / Format::kElementBytes;
    for (size_t at = 0; at < count; at += kLanes) visit(format, at, std::min(kLanes, count - at));
  };
  if (dtype == DType::float16) return loop(Float16Format<Portable>());
  if (dtype == DType::bfloat16) return loop(BFloat16Format<Portable>());
  if (dtype == DType::float32) return loop(PlainFormat<Portable, float>());
  loop(PlainFormat<Portable, double>());
}

}  // namespace

void reduce_portable(const Reduction& reduction, const Operands& operands) {
  vector_reduce<Portable>(reduction, operands);
}

void widen(DType dtype, const std::byte* values, std::span<double> wide) {
  for_each_vector(dtype, wide.size(), [&]<typename Format>(Format, size_t at, size_t lanes) {
    std::byte padded[Format::kBytes] = {};
    std::memcpy(padded, values + at * Format::kElementBytes, lanes * Format::kElementBytes);
    const auto loaded = Format::load(padded);
    for (size_t i = 0; i < lanes; ++i) wide[at + i] = loaded[i];
  });
}

void narrow(DType dtype, std::span<const double> wide, std::byte* values) {
  for_each_vector(dtype, wide.size(), [&]<typename Format>(Format, size_t at, size_t lanes) {
    typename Format::Values rounded{};
    for (size_t i = 0; i < lanes; ++i) {
      rounded[i] = static_cast<typename Format::Scalar>(wide[at + i]);
    }
    std::byte padded[Format::kBytes];
    Format::store(padded, rounded);
    std::memcpy(values + at * Format::kElementBytes, padded, lanes * Format::kElementBytes);
  });
}

}  // namespace hvd
