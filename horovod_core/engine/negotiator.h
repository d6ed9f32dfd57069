#pragma once

#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/decision.h"
#include "engine/messages.h"

namespace hvd {

using Members = std::vector<int>;  // Ranks of the world, ascending.

std::string describe_leaving(int rank);

// Decides which operations are ready, and which have failed.
//
// It is plain logic: the decisions depend on nothing but the messages and their order. Every rank
// feeds one the same messages, so all reach the same decisions, and none need be sent. One thread
// uses it at a time.
class Negotiator {
 public:
  // process_sets[0] is the world, and the others get the following ids.
  explicit Negotiator(const std::vector<Members>& process_sets);

  // Appends what the message decides. Throws only if it is malformed.
  void apply(int sender, std::string_view message, std::vector<Decision>& decisions);

  [[nodiscard]] bool has_left(int rank) const { return left_.contains(rank); }
  [[nodiscard]] int first_to_leave() const { return leavers_.at(0); }
  [[nodiscard]] bool all_take_part() const { return left_.empty() && joined_.empty(); }
  [[nodiscard]] const std::map<int, Members>& process_sets() const { return process_sets_; }
  [[nodiscard]] int world_size() const { return static_cast<int>(process_sets_.at(0).size()); }

  // The ranks that a pending operation still waits for.
  [[nodiscard]] std::vector<int> missing(std::string_view key) const;

  // Who waits for what, if `rank` is blocked on ranks that are all blocked in turn. Else empty.
  [[nodiscard]] std::string describe_deadlock(int rank) const;

 private:
  struct Entry {
    uint64_t order = 0;
    const Members* members = nullptr;
    Signature signature;  // The first sender's.
    uint64_t layout = 0;
    bool same_layout = true;
    int last_sender = 0;
    RankSet senders;
    RankSet blocked;
    std::vector<std::vector<int64_t>> rows;
    std::vector<std::pair<int, Signature>> dissenters;
  };
  using Entries = std::unordered_map<Key, Entry, KeyHash, std::equal_to<>,
                                     Recycler<std::pair<const Key, Entry>>>;
  using Pending = Entries::value_type;

  void announce();
  void record(Entry& entry, int sender);
  void set_blocked(int sender, std::string_view key, bool blocked);

  void decide_if_possible(Pending& pending);
  void decide_all_possible();
  void decide_complete(Pending& pending);
  void add_process_set(Pending& pending);
  void remove_process_set(Pending& pending);
  Decision& close(Pending& pending);
  void fail(Pending& pending, Status status, const std::string& reason, int culprit = kNobody);

  [[nodiscard]] std::vector<int> missing(const Entry& entry) const;
  [[nodiscard]] std::vector<const Pending*> deadlocked() const;
  void end_deadlock();

  std::map<int, Members> process_sets_;
  int next_process_set_;
  Entries entries_;
  std::map<Key, Pending*, std::less<>> awaited_;  // The entries on which some rank is blocked.
  uint64_t next_order_ = 0;
  RankSet joined_;
  RankSet left_;
  std::vector<int> leavers_;  // The same ranks, in order of leaving.

  // Valid during apply().
  RecordReader record_;
  std::vector<Decision>* decisions_ = nullptr;
};

}  // namespace hvd
