#include "exchange/agreement.h"

#include <algorithm>

namespace hvd {
namespace {

template <typename... Parts>
[[noreturn]] void throw_out_of_step(std::string_view name, const Parts&... parts) {
  throw Error(Status::mismatch, concat(name, ": ", parts...));
}

void check_in_step(const std::map<int, Report>& reports, std::string_view name) {
  const auto& [first_rank, first] = *reports.begin();
  std::map<Progress, int> by_progress;
  for (const auto& [rank, report] : reports) {
    if (report.slots.size() != first.slots.size()) {
      throw_out_of_step(name, "rank ", rank, "'s optimizer has ", report.slots.size(),
                        " parameters, rank ", first_rank, "'s has ", first.slots.size(),
                        "; build the same optimizers, in the same order, on every rank");
    }
    if (report.steps != first.steps || report.buckets.size() != first.buckets.size()) {
      throw_out_of_step(name, "the ranks are on different steps: rank ", rank, " has taken ",
                        report.steps, ", rank ", first_rank, " has taken ", first.steps,
                        "; call step() on all ranks or on none");
    }
    by_progress.emplace(report.progress, rank);
  }
  if (by_progress.contains(Progress::ready) && by_progress.contains(Progress::restarted)) {
    throw_out_of_step(
        name, "the ranks are on different steps: rank ", by_progress[Progress::restarted],
        " has dropped a batch's gradients and begun another, which rank ",
        by_progress[Progress::ready], " has not; skip a batch on all ranks or on none");
  }
}

Agreement combine(std::span<const Report* const> reports) {
  const Report& first = *reports[0];
  Agreement agreement;
  agreement.buckets = first.buckets;
  for (const Report* report : reports) {
    for (size_t i = 0; i < first.buckets.size(); ++i) {
      const Sent theirs = report->buckets[i];
      if (theirs == Sent::stale || agreement.buckets[i] == Sent::no) agreement.buckets[i] = theirs;
    }
  }

  // The first rank on which each dense slot arrived, and its place there.
  std::vector<std::pair<size_t, uint32_t>> arrivals(first.slots.size(), {reports.size(), 0});
  for (size_t i = 0; i < first.slots.size(); ++i) {
    bool is_local = false;
    bool differs = false;
    std::optional<int> sparse_dims;  // -1 unless all that have a gradient give the same.
    for (size_t rank = reports.size(); rank-- > 0;) {
      const Report::Slot& slot = reports[rank]->slots[i];
      is_local |= slot.state == HVD_GRADIENT_LOCAL;
      differs |= slot.state != first.slots[i].state || slot.checksum != first.slots[i].checksum;
      if (slot.arrival != 0) arrivals[i] = {rank, slot.arrival};
      if (slot.state == HVD_GRADIENT_ABSENT) continue;
      sparse_dims =
          sparse_dims.value_or(slot.sparse_dims) == slot.sparse_dims ? slot.sparse_dims : -1;
    }
    // A result that the ranks have edited differently is averaged, so the replicas cannot drift.
    if (!is_local && !differs) continue;
    agreement.has_diverged |= !is_local;
    if (sparse_dims.value_or(-1) < 0) {
      agreement.dense.push_back(i);
    } else {
      agreement.sparse.emplace(i, *sparse_dims);
    }
  }
  std::ranges::sort(agreement.dense, {}, [&](size_t i) { return std::pair(arrivals[i], i); });
  return agreement;
}

}  // namespace

void Report::write(WireWriter& writer) const {
  writer.value(steps);
  writer.value(progress);
  writer.values(slots);
  writer.values(buckets);
}

Report Report::read(WireReader& reader) {
  Report report;
  report.steps = reader.value<uint64_t>();
  report.progress = reader.value<Progress>();
  reader.values(report.slots);
  reader.values(report.buckets);
  return report;
}

Agreement agree(const Report& report) {
  const Report* const only = &report;
  return combine({&only, 1});
}

Agreement agree(const std::map<int, Report>& reports, std::string_view name) {
  check_in_step(reports, name);
  std::vector<const Report*> all;
  all.reserve(reports.size());
  for (const auto& [rank, report] : reports) all.push_back(&report);
  return combine(all);
}

}  // namespace hvd
