// Warnings and timeouts for operations that wait for other ranks. The caller must hold the engine's
// mutex, and be the driving thread.
#pragma once

#include <optional>

#include "base/settings.h"
#include "engine/request_table.h"
#include "host/host.h"

namespace hvd {

// Warns of this rank's operations that have waited long. Returns the reason to end the job, if one
// has waited too long.
std::optional<Outcome> check_stalls(RequestTable& requests, const Negotiator& negotiator,
                                    const Host& host, const Settings& settings);

// The operations that check_stalls() has found pending, and the ranks that they lack.
std::string describe_waits(const RequestTable& requests, const Negotiator& negotiator,
                           const Host& host);

}  // namespace hvd
