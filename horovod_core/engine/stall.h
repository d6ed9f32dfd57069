#pragma once

#include <optional>

#include "base/settings.h"
#include "engine/ledger.h"

namespace hvd {

// Warns of this rank's operations that have long waited for other ranks. Returns the reason to end
// the job, if one has waited past the shutdown time. Needs the engine's mutex and the drive.
std::optional<Outcome> check_stalls(const Ledger& ledger, const Negotiator& negotiator, int rank,
                                    const Settings& settings, Clock::time_point now);

}  // namespace hvd
