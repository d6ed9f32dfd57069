#include "engine/stall.h"

#include "trace/log.h"

namespace hvd {
namespace {

// Another thread of a blocked rank may yet submit what is missing, so it is given a moment.
constexpr Duration kDeadlockGrace = std::chrono::seconds(3);

}  // namespace

std::optional<Outcome> check_stalls(const Ledger& ledger, const Negotiator& negotiator, int rank,
                                    const Settings& settings, Clock::time_point now) {
  std::optional<Outcome> verdict;
  std::string first_warning;
  int warnings = 0;
  ledger.for_each_pending([&](Operation& operation) {
    // A rank that has joined is meant to wait for as long as the others have work.
    if (operation.collective == Collective::join) return;
    const Duration waited = now - *(operation.noticed = operation.noticed.value_or(now));

    if (settings.stall_warning != kForever && operation.declared_blocked &&
        !operation.reported_deadlock && waited >= kDeadlockGrace) {
      const std::string deadlock = negotiator.describe_deadlock(rank);
      operation.reported_deadlock = !deadlock.empty();
      if (operation.reported_deadlock) {
        log(LogLevel::warning, "the ranks appear to be deadlocked: ", deadlock,
            "; make the same calls, with the same names, on every rank");
      }
    }

    const bool warn = waited / settings.stall_warning > operation.stall_warnings;
    const bool give_up = waited >= settings.stall_shutdown && !verdict;
    if (!warn && !give_up) return;
    const std::vector<int> missing = negotiator.missing(operation.key);
    if (missing.empty()) return;
    const std::string text = concat("rank ", rank, " has waited ",
                                    std::chrono::round<std::chrono::seconds>(waited).count(),
                                    " s for ", describe_ranks(missing), " to submit ",
                                    describe(operation.collective, operation.key));
    if (warn) ++operation.stall_warnings;
    if (warn && warnings++ == 0) first_warning = text;
    if (give_up) {
      verdict = {Status::timed_out, text + ", the limit of HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"};
    }
  });
  if (warnings > 0) {
    log(LogLevel::warning, first_warning,
        warnings > 1 ? concat(" (and likewise for ", warnings - 1, " more operations)") : "");
  }
  return verdict;
}

}  // namespace hvd
