#include "base/deadline.h"

#include <algorithm>

#include "base/error.h"

namespace hvd {

Duration time_suspended(Clock::time_point& last_look) {
  constexpr Duration kLongestGap = 5 * kPollInterval / 2;
  const auto now = Clock::now();
  return std::max(now - std::exchange(last_look, now) - kLongestGap, Duration::zero());
}

void Deadline::check() const {
  if (interrupted && interrupted()) {
    throw Error(Status::interrupted, concat("interrupted, waiting for ", waiting_for));
  }
  const Duration suspension = time_suspended(last_check);
  expiry += std::min(suspension, Clock::time_point::max() - expiry);
  if (Clock::now() >= expiry) {
    throw Error(Status::timed_out, concat("timed out waiting for ", waiting_for));
  }
}

}  // namespace hvd
