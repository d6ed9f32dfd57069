#pragma once

#include <horovod/horovod.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/waiting.h"

namespace hvd {

// Every HOROVOD_* variable that users set.
std::span<const hvd_setting> setting_table();

// Empty if the variable is unset or is the empty string.
std::optional<std::string> environment_variable(const char* name);

// The value that `text` gives `variable`; without text, the environment's or else the default.
double parse_setting(std::string_view variable, std::optional<std::string> text = std::nullopt);

// The settings that the core itself acts on.
struct Settings {
  // Also checks the rest of the table, sets up the log, and warns of misspelt variables.
  static Settings from_environment();

  size_t fusion_threshold;
  size_t shm_chunk_bytes;
  std::string cpu_kernels;
  Duration start_timeout;
  Duration stall_warning;   // kForever if there is none.
  Duration stall_shutdown;  // Likewise.
};

}  // namespace hvd
