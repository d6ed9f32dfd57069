#pragma once

#include "base/log.h"
#include "base/settings.h"
#include "host/host.h"

namespace hvd {

// Times a wait of this rank's from now on. One thread at a time uses it.
class StallWatch {
 public:
  explicit StallWatch(const Host& host) : since_(host.running_time()) {}

  // Warns at each multiple of the warning time, and fails the job `delay` after the shutdown time.
  // `describe(seconds)` gives the text that follows this rank's name.
  template <typename Describe>
  void check(Host& host, const Settings& settings, Duration delay, const Describe& describe) {
    const Duration waited = host.running_time() - since_;
    const bool gives_up = waited - delay >= settings.stall_shutdown;
    if (!gives_up && waited / settings.stall_warning <= warnings_) return;
    ++warnings_;
    const Topology& topology = host.topology();
    const std::string text =
        concat(topology.describe(topology.rank()), " ", describe(whole_seconds(waited)));
    if (!gives_up) return log(LogLevel::warning, text);
    host.fail({Status::timed_out, text + " (the limit is HOROVOD_STALL_SHUTDOWN_TIME_SECONDS)"});
  }

 private:
  Duration since_;
  int warnings_ = 0;
};

}  // namespace hvd
