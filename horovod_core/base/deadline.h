// Time limits that do not run while the process is suspended, as by Ctrl-Z or a scheduler.
#pragma once

#include <functional>
#include <string>

#include "base/waiting.h"

namespace hvd {

// A waiting thread calls this now and then. True ends the wait with Status::interrupted.
using InterruptCheck = std::function<bool()>;

// For a thread that reads the clock every kPollInterval: how much of the time since `last_look` the
// process has spent suspended, judged by the gap. Sets `last_look` to now.
Duration time_suspended(Clock::time_point& last_look);

struct Deadline {
  mutable Clock::time_point expiry;
  std::string waiting_for;  // Follows "timed out waiting for".
  InterruptCheck interrupted;
  mutable Clock::time_point last_check = Clock::now();

  // Throws if the deadline has passed, or the wait is interrupted.
  void check() const;
};

}  // namespace hvd
