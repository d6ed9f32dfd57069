// Reductions that round and overflow as NCCL's do.
#pragma once

#include <nccl.h>

#include <cmath>
#include <cstring>
#include <span>
#include <type_traits>

#include "device.h"

namespace stand_in {

inline constexpr int kPreMulSum = -1;

struct Arithmetic {
  ncclDataType_t type = ncclInt8;
  int op = ncclSum;     // A built-in one, or kPreMulSum.
  uint64_t scalar = 0;  // The bits of kPreMulSum's factor.
};

template <typename Visit>
void with_type(ncclDataType_t type, const Visit& visit) {
  // clang-format off
  switch (type) {
    case ncclInt8: return visit(int8_t{});
    case ncclUint8: return visit(uint8_t{});
    case ncclInt32: return visit(int32_t{});
    case ncclUint32: return visit(uint32_t{});
    case ncclInt64: return visit(int64_t{});
    case ncclUint64: return visit(uint64_t{});
    case ncclFloat16: return visit(__half{});
    case ncclBfloat16: return visit(__nv_bfloat16{});
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    default: throw Misuse{"the data type is not valid", ncclInvalidArgument};
  }
  // clang-format on
}

inline size_t size_of(ncclDataType_t type) {
  size_t bytes = 0;
  with_type(type, [&](auto element) { bytes = sizeof(element); });
  return bytes;
}

// Integers wrap around, and floats are rounded to T after every step.
template <typename T>
void reduce_as(const Arithmetic& how, std::span<std::byte* const> terms, size_t count) {
  constexpr bool kIsInteger = std::is_integral_v<T>;
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
  using Wide = std::conditional_t<kIsInteger, uint64_t, Real>;
  const auto wide = [](T value) { return static_cast<Wide>(value); };  // NOLINT(*-signed-char-*)
  const auto fold = [&](std::byte* into, const std::byte* other, auto combine) {
    for (size_t i = 0, end = count; i < end; ++i) {
      T& result = reinterpret_cast<T*>(into)[i];
      result = static_cast<T>(combine(result, reinterpret_cast<const T*>(other)[i]));
    }
  };
  const auto extreme = [&](bool least) {
    return [=](T a, T b) {
      if constexpr (kIsInteger) {
        return (a < b) == least ? a : b;
      } else {
        return least ? std::fmin(wide(a), wide(b)) : std::fmax(wide(a), wide(b));
      }
    };
  };
  if (how.op == kPreMulSum || (how.op == ncclAvg && !kIsInteger)) {
    auto factor = static_cast<T>(Real{1} / static_cast<Real>(terms.size()));
    if (how.op == kPreMulSum) std::memcpy(static_cast<void*>(&factor), &how.scalar, sizeof(T));
    for (std::byte* term : terms) fold(term, term, [=](T a, T) { return wide(a) * wide(factor); });
  }
  for (const std::byte* term : terms.subspan(1)) {
    if (how.op == ncclMin || how.op == ncclMax) {
      fold(terms[0], term, extreme(how.op == ncclMin));
    } else if (how.op == ncclProd) {
      fold(terms[0], term, [=](T a, T b) { return wide(a) * wide(b); });
    } else {
      fold(terms[0], term, [=](T a, T b) { return wide(a) + wide(b); });
    }
  }
  if constexpr (kIsInteger) {
    const auto ranks = static_cast<std::common_type_t<T, int>>(terms.size());
    if (how.op == ncclAvg) fold(terms[0], terms[0], [=](T a, T) { return a / ranks; });
  }
}

// Folds the terms, in order, into the first. It may change the others.
inline void reduce(const Arithmetic& how, std::span<std::byte* const> terms, size_t bytes) {
  with_type(how.type, [&](auto element) {
    reduce_as<decltype(element)>(how, terms, bytes / sizeof(element));
  });
}

}  // namespace stand_in
