#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "call.h"
#include "tensorflow_api.h"

namespace hvd::tensorflow {

// The TF_DataType of each hvd_dtype.
inline constexpr std::array kDataTypes{10, 6, 5, 3, 9, 4, 17, 22, 23, 19, 14, 1, 2, 8, 18};

template <auto Destroy>
struct DestroyBy {
  void operator()(auto* pointer) const { Destroy(pointer); }
};

using TensorPtr = std::unique_ptr<TF_Tensor, DestroyBy<TF_DeleteTensor>>;
using StatusPtr = std::unique_ptr<TF_Status, DestroyBy<TF_DeleteStatus>>;

// A kernel's inputs and outputs. Errors are exceptions.
class Context {
 public:
  Context(TF_OpKernelContext* context, bool has_gpu)
      : context_(context), has_gpu_(has_gpu), status_(TF_NewStatus()) {}

  [[nodiscard]] TF_OpKernelContext* get() const { return context_; }
  [[nodiscard]] TensorPtr input(int index) const;
  [[nodiscard]] bool is_on_gpu(int input) const;
  [[nodiscard]] TensorPtr allocate(int output, std::span<const int64_t> shape) const;

  // It takes over the input's memory, if nothing else refers to that.
  [[nodiscard]] TensorPtr allocate_like(int index, std::span<const int64_t> shape) const;

  void set_scalar(int32_t value) const;

  // Runs the body, and makes what it throws the kernel's error.
  void guarded(const auto& body) const {
    try {
      body();
    } catch (const std::exception& error) {
      TF_SetStatus(status_.get(), static_cast<TF_Code>(code_of(error)), error.what());
      TF_OpKernelContext_Failure(context_, status_.get());
    }
  }

 private:
  void check() const;

  TF_OpKernelContext* context_;
  bool has_gpu_;
  StatusPtr status_;
};

// One run of a collective's op. It holds the tensors, so it must live until the operation is done.
// One thread at a time uses it.
class Transfer {
 public:
  explicit Transfer(const Context& context);

  void submit(uint32_t flags);
  [[nodiscard]] hvd_handle handle() const { return handle_.get(); }

  // Waits, and gives the outputs that were not known before.
  void finish(const Context& context);

 private:
  void add_tensor(const Context& context, int index);
  void give_rows(const Context& context) const;
  void settle_gpu() const;

  Call call_;
  std::optional<int32_t> gpu_;
  std::vector<TensorPtr> tensors_;
  std::vector<std::vector<int64_t>> shapes_;
  std::vector<hvd_tensor> inputs_;
  std::vector<hvd_tensor> outputs_;
  std::vector<int64_t> splits_;
  horovod::Handle handle_;
};

}  // namespace hvd::tensorflow
