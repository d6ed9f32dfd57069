#include "tensors.h"

#include <algorithm>
#include <memory>
#include <numeric>

namespace hvd::python {
namespace {

using enum dlpack::TypeCode;

std::optional<int32_t> find_dtype(dlpack::DataType exported) {
  const auto* const found =
      std::ranges::find(dlpack::kDataTypes, exported, &dlpack::TypePair::theirs);
  if (found == dlpack::kDataTypes.end()) return std::nullopt;
  return found->ours;
}

dlpack::DataType type_to_export(int32_t dtype) {
  const auto* const found = std::ranges::find(dlpack::kDataTypes, dtype, &dlpack::TypePair::ours);
  if (dtype != HVD_BOOL && found != dlpack::kDataTypes.end()) return found->theirs;
  const hvd_dtype_traits& traits = *hvd_traits_of(dtype);
  // PyTorch 2.1 has no wider unsigned types.
  return {traits.bytes == 1 ? unsigned_integer : signed_integer,
          static_cast<uint8_t>(traits.bytes * 8), 1};
}

hvd_tensor view_of(const dlpack::Tensor& tensor, int32_t dtype) {
  // A view of a storage that has been freed may still have its offset.
  auto* const base = static_cast<std::byte*>(tensor.data);
  return {.data = base == nullptr ? nullptr : base + tensor.byte_offset,
          .shape = tensor.shape,
          .strides = tensor.strides,
          .ndim = tensor.ndim,
          .dtype = dtype,
          .device_type = tensor.device_type == dlpack::kCudaHost ? HVD_CPU : tensor.device_type,
          .device_index = tensor.device_index,
          .stream = nullptr};
}

hvd_tensor view_of_bytes(char* data, int64_t size, std::vector<nb::object>& owners) {
  // The view points to its shape, so store that in a bytes object, which is suitably aligned.
  const nb::bytes shape(&size, sizeof(size));
  owners.push_back(shape);
  return {data,   static_cast<const int64_t*>(shape.data()), nullptr, 1, HVD_UINT8, HVD_CPU, 0,
          nullptr};
}

struct OwnedTensor {
  dlpack::ManagedTensor managed{};
  std::unique_ptr<void, decltype(&hvd_free)> data{nullptr, hvd_free};
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // DLPack requires them from 1.2 on.
};

}  // namespace

TensorReader::TensorReader(nb::object tensor_class, nb::object to_capsule,
                           nb::object current_stream, std::optional<nb::dict> dtypes)
    : tensor_class_(std::move(tensor_class)),
      to_capsule_(std::move(to_capsule)),
      current_stream_(std::move(current_stream)),
      dtypes_(std::move(dtypes)) {
  const nb::object table = nb::getattr(tensor_class_, dlpack::kExchangeAttribute, nb::none());
  if (PyCapsule_IsValid(table.ptr(), dlpack::kExchangeCapsuleName) == 0) return;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(table.ptr(), dlpack::kExchangeCapsuleName));
  while (api != nullptr && api->major_version != dlpack::kMajorVersion) api = api->older;
  if (api != nullptr && api->view_of_object != nullptr) exchange_ = api;
}

void* stream_from(const nb::object& current_stream, int32_t device_index) {
  const nb::object stream = current_stream(device_index);
  uintptr_t address = 0;
  if (!nb::try_cast(stream, address)) raise_type_error("a stream", "an int", stream);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python holds a pointer.
  return reinterpret_cast<void*>(address);
}

hvd_tensor TensorReader::read(nb::handle object, std::vector<nb::object>& owners) const {
  hvd_tensor view = read_memory(object, owners);
  if (view.device_type == HVD_CUDA) view.stream = stream_from(current_stream_, view.device_index);
  return view;
}

hvd_tensor TensorReader::read_memory(nb::handle object, std::vector<nb::object>& owners) const {
  PyObject* const pointer = object.ptr();
  if (exchange_ != nullptr && is_tensor(object)) {
    dlpack::Tensor tensor{};
    if (exchange_->view_of_object(pointer, &tensor) == 0) {
      // PyTorch exports its integers of 1 to 7 bits as int8 and uint8.
      const auto dtype = tensor.dtype.bits > 8 ? find_dtype(tensor.dtype) : std::nullopt;
      return view_of(tensor, dtype ? *dtype : dtype_of(object, tensor.dtype));
    }
    PyErr_Clear();
  } else if (PyBytes_Check(pointer)) {
    return view_of_bytes(PyBytes_AsString(pointer), PyBytes_Size(pointer), owners);
  } else if (PyByteArray_Check(pointer)) {
    return view_of_bytes(PyByteArray_AsString(pointer), PyByteArray_Size(pointer), owners);
  }

  nb::object capsule = to_capsule_(object);
  const auto* const managed = static_cast<const dlpack::ManagedTensor*>(
      PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  if (managed == nullptr) throw nb::python_error();
  owners.push_back(std::move(capsule));
  return view_of(managed->tensor, dtype_of(object, managed->tensor.dtype));
}

int32_t TensorReader::dtype_of(nb::handle object, dlpack::DataType exported) const {
  static PyObject* const kAttribute = PyUnicode_InternFromString("dtype");
  if (!dtypes_) {
    if (const auto dtype = find_dtype(exported)) return *dtype;
  } else if (PyObject* const number =
                 PyDict_GetItem(dtypes_->ptr(), nb::getattr(object, kAttribute).ptr())) {
    const hvd_dtype_traits* const traits = hvd_traits_of(nb::cast<int32_t>(nb::handle(number)));
    if (traits != nullptr && traits->bytes * 8 == exported.bits * exported.lanes) {
      return traits->dtype;
    }
  }
  const std::string message = "the tensor's dtype is " + text_of(nb::getattr(object, kAttribute)) +
                              ", which horovod-ng does not know; view it as an integer type";
  throw nb::value_error(message.c_str());
}

size_t element_bytes(const hvd_tensor& tensor) {
  return static_cast<size_t>(hvd_traits_of(tensor.dtype)->bytes);
}

nb::object capsule_of(const hvd_tensor& output) {
  auto owned = std::make_unique<OwnedTensor>();
  owned->data.reset(output.data);
  owned->shape.assign(output.shape, output.shape + output.ndim);
  owned->strides.resize(owned->shape.size());
  std::exclusive_scan(
      owned->shape.rbegin(), owned->shape.rend(), owned->strides.rbegin(), int64_t{1},
      [](int64_t stride, int64_t size) { return stride * std::max<int64_t>(size, 1); });
  owned->managed = {
      .tensor = {output.data, output.device_type, output.device_index, output.ndim,
                 type_to_export(output.dtype), owned->shape.data(), owned->strides.data(), 0},
      .context = owned.get(),
      .deleter = [](dlpack::ManagedTensor* self) {
        std::unique_ptr<OwnedTensor>(static_cast<OwnedTensor*>(self->context)).reset();
      }};
  // A consumer that takes the tensor renames the capsule, and calls the deleter itself later.
  PyObject* const capsule =
      PyCapsule_New(&owned->managed, dlpack::kCapsuleName, [](PyObject* self) {
        if (PyCapsule_IsValid(self, dlpack::kCapsuleName) == 0) return;
        auto* const managed =
            static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(self, dlpack::kCapsuleName));
        managed->deleter(managed);
      });
  if (capsule == nullptr) throw nb::python_error();
  static_cast<void>(owned.release());  // NOLINT(bugprone-unused-return-value): the capsule's now.
  return nb::steal(capsule);
}

}  // namespace hvd::python
