#pragma once

#include <sched.h>

#include <string>
#include <utility>
#include <vector>

#include "base/settings.h"
#include "bootstrap/launch.h"

namespace hvd {

// The settings that must be equal on every rank: each one's name, and its value on this rank. An
// empty value means unset, and takes the other ranks'.
using SharedSettings = std::vector<std::pair<std::string, std::string>>;

// What a rank tells the others first.
struct RankInfo {
  static RankInfo of_this_rank(const Settings& settings, const SharedSettings& shared,
                               const Placement& placement = {});

  // Throws if it is malformed, or from another version.
  static RankInfo decode(std::string_view bytes);
  [[nodiscard]] std::string encode() const;

  std::string host_name;
  std::string label;  // For messages, in which "localhost" would not say which machine it is.
  std::string machine;
  std::string beacon;  // The name of a Unix socket, which only its network namespace reaches.
  Placement placement;
  cpu_set_t cores{};
  std::vector<std::string> shared;
};

}  // namespace hvd
