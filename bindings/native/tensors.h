// Tensors are passed by DLPack, so this module links to no framework.
#pragma once

#include <optional>
#include <vector>

#include "dlpack.h"
#include "errors.h"

namespace hvd::python {

// Reads one framework's tensors. Python knows it as `Bridge`. Used under the GIL.
class TensorReader {
 public:
  // `to_capsule(tensor)` gives a DLPack capsule. It is called where `tensor_class` has no exchange
  // table or the table fails, so it is also the place to raise a good error.
  // `current_stream(device_index)` gives a cudaStream_t, as an int.
  // `dtypes` is None, or a dict from `tensor.dtype` to a hvd_dtype. DLPack lacks some types, so
  // with this dict a capsule may hold any type of the same size.
  TensorReader(nb::object tensor_class, nb::object to_capsule, nb::object current_stream,
               std::optional<nb::dict> dtypes);

  // bytes and bytearray are read as uint8. What must outlive the view is added to `owners`.
  hvd_tensor read(nb::handle object, std::vector<nb::object>& owners) const;

  [[nodiscard]] const nb::object& current_stream() const { return current_stream_; }

  [[nodiscard]] bool is_tensor(nb::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_class_.ptr()));
  }

 private:
  hvd_tensor read_memory(nb::handle object, std::vector<nb::object>& owners) const;
  [[nodiscard]] int32_t dtype_of(nb::handle object, dlpack::DataType exported) const;

  nb::object tensor_class_;
  nb::object to_capsule_;
  nb::object current_stream_;
  std::optional<nb::dict> dtypes_;
  const dlpack::ExchangeApi* exchange_ = nullptr;
};

void* stream_from(const nb::object& current_stream, int32_t device_index);

size_t element_bytes(const hvd_tensor& tensor);

// A capsule that owns what hvd_take_output() gave. A tensor of bool or of an opaque type comes as
// integers of its size, which every version of DLPack has.
nb::object capsule_of(const hvd_tensor& output);

}  // namespace hvd::python
