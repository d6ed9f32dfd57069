#include "kernels/reduce.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <random>

#include "base/error.h"

namespace hvd {
namespace {

class Reduce : public testing::TestWithParam<std::string_view> {
 protected:
  template <typename T>
  static std::vector<T> run(const Reduction& reduction, const std::vector<std::vector<T>>& inputs,
                            std::string_view kernels = GetParam()) {
    std::vector<const std::byte*> sources;
    sources.reserve(inputs.size());
    for (const auto& input : inputs) sources.push_back(std::as_bytes(std::span(input)).data());
    std::vector<T> first(inputs[0].size());
    std::vector<T> second(first.size());
    CpuKernels(kernels).reduce(
        reduction, {sources.data(), sources.size(), std::as_writable_bytes(std::span(first)).data(),
                    std::as_writable_bytes(std::span(second)).data(),
                    first.size() * sizeof(T) / size_of(reduction.dtype)});
    EXPECT_TRUE(
        std::ranges::equal(std::as_bytes(std::span(first)), std::as_bytes(std::span(second))));
    return first;
  }
};

// The value of a 16-bit float with this many bits of mantissa, from the definition.
double decode(uint16_t bits, int mantissa_bits) {
  const int top_exponent = (1 << (15 - mantissa_bits)) - 1;
  const int exponent = (bits & 0x7fff) >> mantissa_bits;
  const int mantissa = bits & ((1 << mantissa_bits) - 1);
  double size = std::ldexp(mantissa + (exponent > 0 ? 1 << mantissa_bits : 0),
                           std::max(exponent, 1) - top_exponent / 2 - mantissa_bits);
  if (exponent == top_exponent) size = mantissa == 0 ? INFINITY : NAN;
  return bits >= 0x8000 ? -size : size;
}

// The nearest such float, ties to even.
double round_to(double value, int mantissa_bits) {
  const int bias = (1 << (14 - mantissa_bits)) - 1;
  if (!std::isfinite(value) || value == 0) return value;
  const double unit = std::ldexp(1, std::max(std::ilogb(value), 1 - bias) - mantissa_bits);
  const double rounded = std::nearbyint(value / unit) * unit;
  return std::abs(rounded) >= std::ldexp(1, bias + 1) ? rounded * INFINITY : rounded;
}

TEST_P(Reduce, EverySixteenBitValueIsAddedInFloatAndRoundedOnce) {
  for (const auto& [dtype, mantissa] : {std::pair(DType::float16, 10), {DType::bfloat16, 7}}) {
    for (const unsigned distance : {0U, 1U, 777U, 3000U, 0x8001U}) {
      std::vector<std::vector<uint16_t>> inputs(3);
      for (unsigned bits = 0; bits <= 0xffff; ++bits) {
        for (unsigned i = 0; i < 3; ++i) inputs[i].push_back((bits + i * distance) & 0xffff);
      }
      const auto sums = run({.dtype = dtype}, inputs);
      for (size_t i = 0; i < sums.size(); ++i) {
        float sum = 0;
        for (const auto& input : inputs) sum += static_cast<float>(decode(input[i], mantissa));
        const double actual = decode(sums[i], mantissa);
        ASSERT_TRUE(std::isnan(sum) ? std::isnan(actual) : actual == round_to(sum, mantissa))
            << name_of(dtype) << " " << i << " " << distance;
      }
    }
  }
}

TEST_P(Reduce, EveryLengthIsSummedInOrder) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (size_t length = 0; length < 150; ++length) {
    std::vector<std::vector<float>> inputs(3, std::vector<float>(length));
    for (auto& input : inputs) std::ranges::generate(input, [&] { return normal(random); });
    const auto averages = run({DType::float32, ReduceOp::average, 3, 2, 0.25}, inputs);
    for (size_t i = 0; i < length; ++i) {
      ASSERT_EQ(averages[i], (inputs[0][i] + inputs[1][i] + inputs[2][i]) * 2 / 3 / 4);
    }
  }
}

TEST_P(Reduce, GivesThePortableKernelsBits) {
  std::mt19937 random(2);
  std::vector<std::vector<uint8_t>> inputs(3, std::vector<uint8_t>(size_t{16} * 77));
  // With bit 6 clear in every byte no float is a NaN, whose payload the CPU may choose.
  for (auto& input : inputs) std::ranges::generate(input, [&] { return random() & 0xbf; });
  for (auto dtype = DType::int8; dtype <= DType::float64;
       dtype = DType(static_cast<int>(dtype) + 1)) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max, ReduceOp::product}) {
      for (const Reduction reduction : {Reduction{dtype, op}, {dtype, op, 3, 0.7, -1.3}}) {
        EXPECT_EQ(run(reduction, inputs), run(reduction, inputs, "portable")) << name_of(dtype);
      }
    }
  }
}

TEST_P(Reduce, AnAverageThatFitsDoesNotOverflowOrDisturbItsNeighbours) {
  const std::vector<double> doubles = {1.5e308, 5e-324, -HUGE_VAL, 1};
  EXPECT_EQ(run<double>({DType::float64, ReduceOp::average, 2}, {doubles, doubles}), doubles);
  const std::vector<int64_t> longs = {INT64_MAX, INT64_MIN, -1};
  EXPECT_EQ(run<int64_t>({DType::int64, ReduceOp::average, 3}, {longs, longs, longs}), longs);
}

TEST_P(Reduce, IntegersWrapAndTruncate) {
  using Bytes = std::vector<int8_t>;
  EXPECT_EQ(run<int8_t>({DType::int8}, {{127, -128}, {1, -1}}), (Bytes{-128, 127}));
  EXPECT_EQ(run<int8_t>({DType::int8, ReduceOp::average, 2}, {{3, -3}, {0, 0}}), (Bytes{1, -1}));
  EXPECT_EQ(run<int8_t>({DType::int8, ReduceOp::min}, {{-1, 5}, {1, -9}}), (Bytes{-1, -9}));
  EXPECT_EQ(run<int8_t>({DType::int8, ReduceOp::sum, 1, 0.7}, {{10, -5}}), (Bytes{7, -3}));
}

TEST_P(Reduce, BoolsAndComplexNumbers) {
  using Bools = std::vector<uint8_t>;
  const std::vector<Bools> bools = {{0, 0, 1, 1}, {0, 1, 0, 1}};
  EXPECT_EQ(run({DType::boolean, ReduceOp::sum}, bools), (Bools{0, 1, 1, 1}));
  EXPECT_EQ(run({DType::boolean, ReduceOp::product}, bools), (Bools{0, 0, 0, 1}));
  using Complex = std::complex<float>;
  const std::vector<std::vector<Complex>> numbers = {{Complex(1, 2)}, {Complex(3, 4)}};
  EXPECT_EQ(run({DType::complex64, ReduceOp::product}, numbers)[0], Complex(-5, 10));
  EXPECT_EQ(run({DType::complex64, ReduceOp::average, 2}, numbers)[0], Complex(2, 3));
}

INSTANTIATE_TEST_SUITE_P(ThisCpu, Reduce, testing::ValuesIn(CpuKernels::available()),
                         [](const auto& test) { return std::string(test.param); });

TEST(CpuKernels, RefusesWhatTheCpuLacks) {
  EXPECT_THROW(CpuKernels("sve9"), Error);
  EXPECT_EQ(CpuKernels("auto").name(), CpuKernels::available().back());
}

}  // namespace
}  // namespace hvd
