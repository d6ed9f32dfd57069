#include "exchange/plan.h"

#include <unordered_set>

#include "exchange/cutting.h"
#include "kernels/checksum.h"

namespace hvd {
namespace {

// A gradient that no rank has produced for this many exchanges, as after freezing, is dropped from
// the plan. Until then its bucket never fills, and so cannot be sent early.
constexpr int kMostIdleExchanges = 8;

bool is_worn_out(const Bucket::Slot& slot) {
  return !slot.is_due && slot.idle_exchanges + 1 >= kMostIdleExchanges;
}

}  // namespace

Plan::Plan(Link& link, const Adapter& adapter, const std::string& name, std::vector<uint64_t> ids,
           const hvd_request& request, size_t bucket_count, Trial trial)
    : trial_(trial), ids_(std::move(ids)) {
  compare_parameters(link, adapter, name);
  for (const auto& positions : cut_buckets(parameters_, bucket_count, trial.bucket_bytes)) {
    std::vector<Bucket::Slot> slots;
    size_t bytes = 0;
    for (const size_t i : positions) {
      places_[ids_[i]] = {buckets_.size(), slots.size()};
      slots.push_back({.id = ids_[i]});
      bytes += parameters_[i].bytes;
    }
    const auto number = static_cast<int32_t>(buckets_.size());
    buckets_.emplace_back(adapter, number, concat(name, ".bucket.", number), request,
                          std::move(slots), bytes);
  }
}

void Plan::compare_parameters(Link& link, const Adapter& adapter, const std::string& name) {
  std::string own;
  WireWriter writer(own);
  parameters_.resize(ids_.size());
  for (size_t i = 0; i < ids_.size(); ++i) {
    adapter.call<&hvd_adapter::describe>(ids_[i], &parameters_[i]);
    writer.text(std::exchange(parameters_[i].description, nullptr));
  }
  if (link.propose(name + ".parameters", checksum(own))) return;

  const auto all = link.gather(name + ".parameters", own);
  const auto next = [](WireReader& list) { return list.at_end() ? "nothing more" : list.text(); };
  for (const auto& [rank, theirs] : all) {
    WireReader first(all.begin()->second);
    for (WireReader other(theirs); !first.at_end() || !other.at_end();) {
      const std::string_view expected = next(first);
      const std::string_view found = next(other);
      if (found == expected) continue;
      throw Error(Status::mismatch,
                  concat(name, ": rank ", rank, " has ", found, " where rank ", all.begin()->first,
                         " has ", expected, "; build the same model on every rank"));
    }
  }
}

size_t Plan::held_bytes() const {
  size_t bytes = 0;
  for (const Bucket& bucket : buckets_) bytes += bucket.held_bytes();
  return bytes;
}

Bucket::Slot& Plan::slot_of(uint64_t id) {
  const auto [bucket, position] = places_.at(id);
  return buckets_[bucket].slots()[position];
}

Bucket* Plan::arrived(uint64_t id, const hvd_stream* stream) {
  const auto place = places_.find(id);
  if (place == places_.end()) return nullptr;
  Bucket& bucket = buckets_[place->second.bucket];
  return bucket.arrived(place->second.position, stream) ? &bucket : nullptr;
}

std::vector<Sent> Plan::sent(std::span<const hvd_slot> slots) const {
  std::vector<Sent> states;
  states.reserve(buckets_.size());
  for (const Bucket& bucket : buckets_) states.push_back(bucket.is_sent() ? Sent::yes : Sent::no);
  if (std::ranges::count(states, Sent::yes) == 0) return states;
  for (const hvd_slot& slot : slots) {
    const auto place = places_.find(slot.id);
    if (place == places_.end()) continue;
    const auto [bucket, position] = place->second;
    if (states[bucket] == Sent::yes && buckets_[bucket].is_stale(position, slot.version)) {
      states[bucket] = Sent::stale;
    }
  }
  return states;
}

bool Plan::mark_due(std::span<const hvd_slot> slots, std::span<const size_t> due) {
  for (Bucket& bucket : buckets_) {
    for (Bucket::Slot& slot : bucket.slots()) slot.is_due = false;
  }
  if (due.empty()) return true;
  const auto planned = std::ranges::count_if(slots, [this](auto& slot) { return has(slot.id); });
  bool fits = std::cmp_equal(planned, ids_.size());
  for (const size_t i : due) {
    if (has(slots[i].id)) slot_of(slots[i].id).is_due = true;
    fits &= has(slots[i].id);
  }
  return fits && std::ranges::none_of(buckets_, [](Bucket& bucket) {
           return std::ranges::any_of(bucket.slots(), is_worn_out);
         });
}

std::vector<uint64_t> Plan::next_order(std::span<const hvd_slot> slots,
                                       std::span<const size_t> due) {
  std::unordered_set<uint64_t> present;
  for (const hvd_slot& slot : slots) present.insert(slot.id);
  std::vector<uint64_t> order;
  // Reports give the order of arrival only if the plan lacks a gradient.
  if (!std::ranges::all_of(due, [&](size_t i) { return has(slots[i].id); })) {
    for (const size_t i : due) {
      order.push_back(slots[i].id);
      present.erase(slots[i].id);
    }
  }
  std::ranges::copy_if(ids_, std::back_inserter(order), [&](uint64_t id) {
    return present.contains(id) && !is_worn_out(slot_of(id));
  });
  return order;
}

void Plan::record_exchange() {
  for (Bucket& bucket : buckets_) {
    bucket.learn_arrivals();
    for (Bucket::Slot& slot : bucket.slots()) {
      slot.idle_exchanges = slot.is_due ? 0 : slot.idle_exchanges + 1;
    }
  }
}

}  // namespace hvd
