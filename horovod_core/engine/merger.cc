#include "engine/merger.h"

#include <algorithm>

namespace hvd {
namespace {

// A script whose ranks have needed a withdrawal may need one at every step, and would wait for
// records to age each time. So for this many ages afterwards, blocked ranks are reported at once.
constexpr int kPromptAges = 200;

}  // namespace

Merger::Merger(const Negotiator& agreed, Members scope, bool is_first)
    : agreed_(agreed),
      scope_(std::move(scope)),
      is_first_(is_first),
      record_(agreed.world_size()) {}

void Merger::add(int sender, std::string_view message) {
  for (record_.start(sender, message); record_.next();) {
    const RecordType type = record_.type();
    if (type == RecordType::announce &&
        record_.announcement().signature.call.collective < Collective::join) {
      announce();
    } else if (is_first_ && prompt_ages_ == 0 &&
               (type == RecordType::blocked || type == RecordType::unblocked)) {
      set_blocked();
    } else {
      release_all();
      say(record_.senders(), record_.bytes());
    }
  }
}

void Merger::announce() {
  auto found = entries_.find(record_.key());
  if (found == entries_.end()) found = entries_.try_emplace(Key(record_.key())).first;
  Entry& entry = found->second;
  if (entry.held.empty() || entry.held.back().first != record_.bytes()) {
    entry.held.emplace_back(record_.bytes(), RankSet());
  }
  for (const int sender : record_.senders()) {
    entry.announced.insert(sender);
    entry.held.back().second.insert(sender);
  }
  may_hold_ = true;
  // A rank that has joined or left would be waited for in vain.
  if (!agreed_.all_take_part() ||
      entry.announced.size() >= members_in_scope(process_set_of(record_.key()))) {
    release(entry);
  }
}

void Merger::set_blocked() {
  // The operation may have been decided while this record was on its way.
  const auto found = entries_.find(record_.key());
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  for (const int sender : record_.senders()) {
    if (record_.type() == RecordType::unblocked) {
      entry.blocked.erase(sender);
    } else if (entry.announced.contains(sender)) {
      entry.blocked.insert(sender);
      may_hold_ = true;
    }
  }
  if (record_.type() == RecordType::unblocked) say(record_.senders(), record_.bytes());
}

size_t Merger::members_in_scope(int process_set) {
  const auto set = agreed_.process_sets().find(process_set);
  if (set == agreed_.process_sets().end()) return 0;
  const auto [count, is_new] = counts_.try_emplace(process_set);
  if (is_new) {
    count->second = static_cast<size_t>(std::ranges::count_if(
        scope_, [&](int rank) { return std::ranges::binary_search(set->second, rank); }));
  }
  return count->second;
}

void Merger::release(Entry& entry) {
  for (const auto& [record, senders] : entry.held) say(senders.to_vector(), record);
  entry.held.clear();
}

// Announcements first. A rank that seemed blocked before it had announced all that it has would
// make a deadlock appear where there is none.
void Merger::release_all() {
  if (!std::exchange(may_hold_, false)) return;
  for (auto& [key, entry] : entries_) release(entry);
  for (auto& [key, entry] : entries_) {
    entry.is_old = false;
    if (entry.blocked.empty()) continue;
    std::string record;
    write_blocked(record, key, true);
    say(std::exchange(entry.blocked, {}).to_vector(), record);
  }
}

void Merger::settle(std::span<const Decision> decisions) {
  for (const Decision& decision : decisions) {
    if (decision.signature.call.collective == Collective::remove_process_set) {
      counts_.erase(decision.value);
    }
    if (decision.outcome.status == Status::withdrawn) prompt_ages_ = kPromptAges;
    const auto found = entries_.find(decision.key);
    if (found == entries_.end()) continue;
    found->second.announced.erase(decision.senders);
    found->second.blocked.erase(decision.senders);
    if (found->second.announced.empty()) entries_.erase(found);
  }
  if (!agreed_.all_take_part()) release_all();
}

void Merger::age() {
  if (prompt_ages_ > 0) --prompt_ages_;
  if (!may_hold_) return;
  for (auto& [key, entry] : entries_) {
    const bool holds = !entry.held.empty() || !entry.blocked.empty();
    if (std::exchange(entry.is_old, holds) && holds) return release_all();
  }
}

void Merger::say(std::span<const int> senders, std::string_view record) {
  if (!std::ranges::equal(senders, speakers_)) {
    speakers_.assign(senders.begin(), senders.end());
    write_senders(ready_, senders);
  }
  ready_ += record;
}

std::string Merger::take() {
  speakers_.clear();
  return std::exchange(ready_, {});
}

}  // namespace hvd
