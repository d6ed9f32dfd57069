// The parts of the DLPack ABI (https://dmlc.github.io/dlpack) that we use, under our own names.
#pragma once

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

// What a capsule of this name holds. Every framework version reads and writes this form.
inline constexpr const char* kCapsuleName = "dltensor";
struct ManagedTensor {
  Tensor tensor;
  void* context;
  void (*deleter)(ManagedTensor*);
};

// A tensor class may offer this table, which spares the capsule.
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
