// The parts of the DLPack ABI (https://dmlc.github.io/dlpack) that we use, under our own names.
// A test compares them with the real header.
#pragma once

#include <horovod/horovod.h>

#include <array>
#include <cstdint>

namespace hvd::dlpack {

enum class TypeCode : uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  floating = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
};

struct DataType {
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  bool operator==(const DataType&) const = default;
};

struct TypePair {
  DataType theirs;
  hvd_dtype ours;
};

// Every hvd_dtype but the opaque ones.
inline constexpr auto kDataTypes = std::to_array<TypePair>({
    {{TypeCode::boolean, 8, 1}, HVD_BOOL},
    {{TypeCode::signed_integer, 8, 1}, HVD_INT8},
    {{TypeCode::signed_integer, 16, 1}, HVD_INT16},
    {{TypeCode::signed_integer, 32, 1}, HVD_INT32},
    {{TypeCode::signed_integer, 64, 1}, HVD_INT64},
    {{TypeCode::unsigned_integer, 8, 1}, HVD_UINT8},
    {{TypeCode::unsigned_integer, 16, 1}, HVD_UINT16},
    {{TypeCode::unsigned_integer, 32, 1}, HVD_UINT32},
    {{TypeCode::unsigned_integer, 64, 1}, HVD_UINT64},
    {{TypeCode::floating, 16, 1}, HVD_FLOAT16},
    {{TypeCode::bfloat, 16, 1}, HVD_BFLOAT16},
    {{TypeCode::floating, 32, 1}, HVD_FLOAT32},
    {{TypeCode::floating, 64, 1}, HVD_FLOAT64},
    {{TypeCode::complex, 64, 1}, HVD_COMPLEX64},
    {{TypeCode::complex, 128, 1}, HVD_COMPLEX128},
});

// The device type of pinned host memory. HVD_CPU and HVD_CUDA have DLPack's values too.
inline constexpr int32_t kCudaHost = 3;

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t ndim;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

// A capsule of this name holds a ManagedTensor. Every framework version reads and writes this form.
inline constexpr const char* kCapsuleName = "dltensor";
struct ManagedTensor {
  Tensor tensor;
  void* context;
  void (*deleter)(ManagedTensor*);
};

// A tensor class may offer this table of functions, which describes a tensor without a capsule.
inline constexpr const char* kExchangeAttribute = "__dlpack_c_exchange_api__";
inline constexpr const char* kExchangeCapsuleName = "dlpack_exchange_api";
inline constexpr uint32_t kMajorVersion = 1;
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeApi* older;
  void* unused[3];
  int (*view_of_object)(void* object, Tensor* view);  // May be null.
};

}  // namespace hvd::dlpack
