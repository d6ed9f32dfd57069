#pragma once

#include <atomic>

#include "backends/cuda/driver.h"
#include "base/error.h"

namespace hvd {

// A batch that has been queued on a GPU. Any thread may call the const methods.
class Flight {
 public:
  explicit Flight(std::unique_ptr<Event> end) : end_(std::move(end)) {}

  [[nodiscard]] const Event& end() const { return *end_; }

  // Whether the GPU will touch its tensors no more. Throws if the GPU has failed.
  [[nodiscard]] bool has_landed() const {
    if (landed_.load(std::memory_order_acquire)) return true;
    if (!end_->is_reached()) return false;
    landed_.store(true, std::memory_order_release);
    return true;
  }

  // Why its results are worthless, or null. It is set before the abort lets the GPU move on.
  [[nodiscard]] const Outcome* failure() const {
    return failed_.load(std::memory_order_acquire) ? &cause_ : nullptr;  // Written first.
  }

  void fail(const Outcome& cause) {
    cause_ = cause;
    failed_.store(true, std::memory_order_release);
  }

 private:
  std::unique_ptr<Event> end_;
  mutable std::atomic<bool> landed_{false};
  std::atomic<bool> failed_{false};
  Outcome cause_;
};

}  // namespace hvd
