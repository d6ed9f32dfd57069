#include "base/log.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <ctime>

namespace hvd {
namespace {

// Relaxed throughout: a message may be judged by the old setting or by the new.
std::atomic<LogLevel> least_level{LogLevel::warning};
std::atomic<bool> time_is_hidden{false};

std::string timestamp() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%F %T ", &local)};
}

}  // namespace

void configure_log(LogLevel level, bool hide_time) {
  least_level.store(level, std::memory_order_relaxed);
  time_is_hidden.store(hide_time, std::memory_order_relaxed);
}

bool log_enabled(LogLevel level) { return level >= least_level.load(std::memory_order_relaxed); }

void write_log(LogLevel level, std::string_view message) {
  constexpr std::array<const char*, 6> kNames = {"trace",   "debug", "info",
                                                 "warning", "error", "fatal"};
  const std::string line =
      concat("[", time_is_hidden.load(std::memory_order_relaxed) ? "" : timestamp(), "horovod ",
             kNames.at(static_cast<size_t>(level)), "] ", message, "\n");
  // One write, so that threads' lines do not mix. If it fails there is nowhere to say so.
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

}  // namespace hvd
