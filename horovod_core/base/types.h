#pragma once

#include <horovod/horovod.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace hvd {

// The values of these three are the C API's.
enum class DType : uint8_t {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
};
enum class ReduceOp : uint8_t { average, sum, adasum, min, max, product };
enum class Collective : uint8_t {
  allreduce,
  allgather,
  broadcast,
  alltoall,
  reducescatter,
  barrier,
  join,
  add_process_set,
  remove_process_set,
};

static_assert(static_cast<int>(DType::complex128) == HVD_COMPLEX128);
static_assert(static_cast<int>(ReduceOp::product) == HVD_PRODUCT);
static_assert(static_cast<int>(Collective::join) == HVD_JOIN);

inline constexpr std::array<std::string_view, 15> kDTypeNames = {
    "bool",   "int8",    "int16",    "int32",   "int64",   "uint8",     "uint16",    "uint32",
    "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};
inline constexpr std::array<uint8_t, 15> kDTypeSizes = {1, 1, 2, 4, 8, 1, 2, 4,
                                                        8, 2, 2, 4, 8, 8, 16};
inline constexpr std::array<std::string_view, 6> kReduceOpNames = {"Average", "Sum", "Adasum",
                                                                   "Min",     "Max", "Product"};
inline constexpr std::array<std::string_view, 9> kCollectiveNames = {
    "allreduce", "allgather", "broadcast",       "alltoall",          "reducescatter",
    "barrier",   "join",      "add_process_set", "remove_process_set"};

constexpr size_t size_of(DType dtype) { return kDTypeSizes[static_cast<size_t>(dtype)]; }
constexpr std::string_view name_of(DType dtype) { return kDTypeNames[static_cast<size_t>(dtype)]; }
constexpr std::string_view name_of(ReduceOp op) { return kReduceOpNames[static_cast<size_t>(op)]; }
constexpr std::string_view name_of(Collective collective) {
  return kCollectiveNames[static_cast<size_t>(collective)];
}

constexpr bool is_integral(DType dtype) { return dtype < DType::float16; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::complex64; }

// The type of a complex number's two parts. Any other type is its own.
constexpr DType real_part_of(DType dtype) {
  if (dtype == DType::complex64) return DType::float32;
  return dtype == DType::complex128 ? DType::float64 : dtype;
}

constexpr bool reduces(Collective collective) {
  return collective == Collective::allreduce || collective == Collective::reducescatter;
}
constexpr bool moves_data(Collective collective) { return collective < Collective::barrier; }

// Whether the first dimension may differ between ranks.
constexpr bool is_ragged(Collective collective) {
  return collective == Collective::allgather || collective == Collective::alltoall;
}

// Whether the result has the input's shape, and so goes into the caller's memory.
constexpr bool keeps_shape(Collective collective) {
  return collective == Collective::allreduce || collective == Collective::broadcast;
}

// Two lines of 64 bytes, which x86 prefetches as a pair; one line on some Arm cores.
inline constexpr size_t kCacheLine = 128;

// The widest element. Data is only ever cut at multiples of it.
inline constexpr size_t kElementUnit = 16;

constexpr size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
constexpr size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

}  // namespace hvd
