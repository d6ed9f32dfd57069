#pragma once

#include <sched.h>

#include <string>
#include <utility>
#include <vector>

#include "base/settings.h"
#include "control/launch.h"

namespace hvd {

// Things that must be the same on every rank: each one's name, and its value here. An empty value
// leaves it to the other ranks.
using Terms = std::vector<std::pair<std::string, std::string>>;

// What a rank tells the others first.
struct Card {
  static Card of_this_rank(const Settings& settings, const Terms& terms,
                           const Placement& placement = {});

  // Throws if it is malformed, or from another version.
  static Card decode(std::string_view bytes);
  [[nodiscard]] std::string encode() const;

  std::string host_name;
  std::string label;  // For messages, in which "localhost" would not say which machine it is.
  std::string machine;
  std::string beacon;  // The name of a Unix socket, which only its network namespace reaches.
  Placement placement;
  cpu_set_t cores{};
  std::vector<std::string> terms;
};

}  // namespace hvd
