// The ranks compare the state of their gradients, and agree on which to reduce.
#pragma once

#include <horovod/exchange.h>

#include <map>
#include <vector>

#include "base/wire.h"

namespace hvd {

// What has become of the last exchange's result.
enum class Progress : uint8_t {
  none,       // There has been none since the last step, or it was dropped.
  ready,      // It is waiting for the step.
  restarted,  // It was dropped without a step, and another backward pass has run.
};

enum class Sent : uint8_t {
  no,
  yes,
  stale,  // A gradient in it may have changed since.
};

// One rank's state in an exchange. Slots are in the adapter's order.
struct Report {
  struct Slot {
    uint64_t checksum = 0;
    uint32_t arrival = 0;  // Counted from 1. All are 0 if the plan has every one that arrived.
    int16_t sparse_dims = -1;
    uint16_t state = HVD_GRADIENT_ABSENT;
  };
  static_assert(sizeof(Slot) == 16, "it is sent as it is, so it must have no padding");

  uint64_t steps = 0;
  Progress progress = Progress::none;
  std::vector<Slot> slots;
  std::vector<Sent> buckets;

  void write(WireWriter& writer) const;
  static Report read(WireReader& reader);
};

struct Agreement {
  std::vector<size_t> dense;     // The slots to reduce: first those that arrived, in that order.
  std::map<size_t, int> sparse;  // With their sparse dimensions.
  std::vector<Sent> buckets;
  bool has_diverged = false;  // Some are due only because the ranks' results differ.
};

// What the ranks agree on if every one of them has this report.
Agreement agree(const Report& report);

// `reports` are by rank. Throws Status::mismatch if the ranks are out of step.
Agreement agree(const std::map<int, Report>& reports, std::string_view name);

}  // namespace hvd
