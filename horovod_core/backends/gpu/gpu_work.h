#pragma once

#include <atomic>

#include "backends/cuda/driver.h"
#include "base/error.h"

namespace hvd {

// A batch that has been queued on a GPU. Any thread may call the const methods.
class GpuWork {
 public:
  explicit GpuWork(std::unique_ptr<Event> end) : end_(std::move(end)) {}

  [[nodiscard]] const Event& end() const { return *end_; }

  // Whether the GPU has finished with the tensors. Throws if the GPU has failed.
  [[nodiscard]] bool is_complete() const {
    if (is_complete_.load(std::memory_order_acquire)) return true;
    if (!end_->is_reached()) return false;
    is_complete_.store(true, std::memory_order_release);
    return true;
  }

  // Why the results are invalid, or null. It is set before the abort lets the GPU continue.
  [[nodiscard]] const Outcome* failure() const {
    return failed_.load(std::memory_order_acquire) ? &cause_ : nullptr;  // Written first.
  }

  void fail(const Outcome& cause) {
    cause_ = cause;
    failed_.store(true, std::memory_order_release);
  }

 private:
  std::unique_ptr<Event> end_;
  mutable std::atomic<bool> is_complete_{false};
  std::atomic<bool> failed_{false};
  Outcome cause_;
};

}  // namespace hvd
