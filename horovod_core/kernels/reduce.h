// Element-wise reduction on the CPU. Every instruction set gives the same bits.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "base/types.h"

namespace hvd {

// result = op(prescale * x for each source, in order) / divisor * postscale
//
// 16-bit floats are combined in 32 bits and rounded once. Integers wrap, and truncate after each
// scale. A sum that the divisor or the postscale brings back into range does not overflow.
struct Reduction {
  DType dtype = DType::float32;
  ReduceOp op = ReduceOp::sum;  // Not Adasum. Average is a sum: the divisor does the rest.
  int divisor = 1;
  double prescale = 1;
  double postscale = 1;
};

constexpr bool is_scaled(const Reduction& reduction) {
  return reduction.divisor != 1 || reduction.prescale != 1 || reduction.postscale != 1;
}

// The memory of one call. Either output may be one of the sources.
struct Operands {
  const std::byte* const* sources;
  size_t source_count;
  std::byte* output;
  std::byte* second_output;  // Gets the same values, if not null.
  size_t count;              // Of elements.
};

class CpuKernels {
 public:
  // `name` is "auto" or one of available(). Throws if this CPU lacks the instructions.
  explicit CpuKernels(std::string_view name);

  // From the slowest to the fastest. Each name is a C string too.
  static std::vector<std::string_view> available();

  [[nodiscard]] std::string_view name() const { return name_; }
  void reduce(Reduction reduction, Operands operands) const;

 private:
  std::string_view name_;
  void (*vector_reduce_)(const Reduction&, const Operands&) = nullptr;
};

// Conversions between a real floating-point type and double, for Adasum.
void widen(DType dtype, const std::byte* values, std::span<double> wide);
void narrow(DType dtype, std::span<const double> wide, std::byte* values);

// The same loops, compiled for each instruction set. Real types; integers without scales.
void reduce_portable(const Reduction& reduction, const Operands& operands);
void reduce_avx2(const Reduction& reduction, const Operands& operands);
void reduce_avx512(const Reduction& reduction, const Operands& operands);

}  // namespace hvd
