#include "base/waiting.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

namespace hvd {

Duration from_seconds(double seconds) {
  constexpr double kYear = 365.0 * 24 * 3600;
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(std::min(seconds, kYear)));
}

void FutexEvent::wake_all() {
  // Release: whoever reads the new ticket also sees the condition.
  generation_.fetch_add(1, std::memory_order_release);
  syscall(SYS_futex, &generation_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void FutexEvent::sleep(uint32_t ticket, Duration timeout) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout);
  const timespec limit{seconds.count(), std::chrono::nanoseconds(timeout - seconds).count()};
  syscall(SYS_futex, &generation_, FUTEX_WAIT, ticket, timeout == kForever ? nullptr : &limit,
          nullptr, 0);
}

}  // namespace hvd
