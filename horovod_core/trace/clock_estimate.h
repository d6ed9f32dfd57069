#pragma once

#include <optional>

#include "base/waiting.h"

namespace hvd {

// Estimates another process's clock offset, as NTP does. The error is at most half a round trip, so
// the fastest sample is kept until drift could exceed that.
class ClockEstimate {
 public:
  void add(Clock::time_point asked, Clock::time_point theirs, Clock::time_point answered) {
    constexpr int kDriftPerSecond = 10'000;  // As a divisor: 100 parts in a million.
    const Duration trip = answered - asked;
    if (lead_ && trip > trip_ + (answered - time_) / kDriftPerSecond) return;
    trip_ = trip;
    time_ = answered;
    // Within a host it is the same clock, and then there is no error at all.
    lead_ = theirs >= asked && theirs <= answered ? Duration::zero() : theirs - (asked + trip / 2);
  }

  [[nodiscard]] std::optional<Duration> lead() const { return lead_; }

 private:
  std::optional<Duration> lead_;
  Duration trip_{};
  Clock::time_point time_;
};

}  // namespace hvd
