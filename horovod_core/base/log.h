// Messages on standard error. Any thread may log.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/text.h"

namespace hvd {

// In the order of HOROVOD_LOG_LEVEL's choices.
enum class LogLevel : uint8_t { trace, debug, info, warning, error, fatal };

void configure_log(LogLevel level, bool hide_time);
bool log_enabled(LogLevel level);
void write_log(LogLevel level, std::string_view message);

template <typename... Parts>
void log(LogLevel level, const Parts&... parts) {
  if (log_enabled(level)) write_log(level, concat(parts...));
}

}  // namespace hvd
