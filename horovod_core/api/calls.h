// What every function of the C API does: check its pointers, and turn exceptions into statuses.
#pragma once

#include <horovod/horovod.h>

#include <memory>

#include "engine/operation.h"

// A handle is the operation itself, kept alive by `self`, so it needs no allocation of its own.
struct hvd_operation : hvd::Operation {  // NOLINT(readability-identifier-naming): a C name.
  std::shared_ptr<hvd::Operation> self;
};

namespace hvd {

inline thread_local std::string last_error;

template <typename Body>
hvd_status guarded(const Body& body) {
  try {
    body();
    return HVD_OK;
  } catch (const Error& error) {
    last_error = error.what();
    return static_cast<hvd_status>(error.status());
  } catch (const std::exception& error) {
    last_error = error.what();
    return HVD_SYSTEM_ERROR;
  }
}

template <typename T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw_invalid(name, " is NULL");
  return *pointer;
}

template <typename T>
const T& sized(const T* pointer, const char* name) {
  const T& value = required(pointer, name);
  if (value.struct_size != sizeof(T)) {
    throw_invalid(name, ".struct_size is ", value.struct_size, ", not ", sizeof(T),
                  "; start from its defaults, and use headers no newer than the library");
  }
  return value;
}

inline std::shared_ptr<hvd_operation> make_operation() {
  return std::allocate_shared<hvd_operation>(Recycler<hvd_operation>());
}

hvd_handle submit(const hvd_request& request, std::shared_ptr<hvd_operation> operation);

// With no `streams`, the host waits for a GPU too.
Operation& wait_on(hvd_handle handle, std::span<const hvd_stream> streams);

}  // namespace hvd
