#pragma once

#include <unordered_map>

#include "protocol/negotiator.h"

namespace hvd {

// Turns what many ranks say about an operation into one record, so that the work of those further
// on does not grow with the number of ranks behind this point.
//
// An operation is held until all of its ranks in the merger's scope have announced it or joined.
// Holding changes when a Negotiator learns things, and never what it decides: whatever could make
// the order matter (a join, a leaving, a change of process sets, a rank that is blocked) is passed
// on only behind all that was held. Those are held and merged too, since all that rank 0 passes on
// goes to every host. It is plain logic, which one thread uses at a time.
class Merger {
 public:
  // `agreed` is a negotiator that has applied every message ordered so far. `is_first` marks a
  // host's own merger, which delays `blocked` records longer, since most waits end before anyone
  // needs to know.
  Merger(const Negotiator& agreed, Members scope, bool is_first);

  void add(int sender, std::string_view message);

  // Call after `agreed` has applied a message.
  void settle(std::span<const Decision> decisions);

  // Call periodically. Passes on what has been held since the previous call, so that stalls and
  // deadlocks can be detected.
  void age();

  // What is ready to be passed on. It is a message with no sender of its own.
  std::string take();

 private:
  struct Entry {
    RankSet announced;  // Whether held or passed on, until the operation is decided.
    RankSet blocked;    // Held.
    std::vector<std::pair<std::string, RankSet>> held;  // Announcements, and who made each.
    bool is_old = false;
  };

  // A join, a leave or a change of process sets, and the ranks that sent it.
  struct Change {
    std::string record;
    std::vector<int> senders;
  };

  void announce();
  void join();
  void leave();
  void change_process_sets();
  void set_blocked();
  void hold_change(RankSet& sayers);
  void pass_behind_all();
  const Members& members_in_scope(int process_set);
  bool is_complete(std::string_view key, const Entry& entry);
  void release(Entry& entry);
  void release_all();
  void say(std::span<const int> senders, std::string_view record);

  const Negotiator& agreed_;
  Members scope_;
  bool is_first_;
  RecordReader record_;
  std::unordered_map<Key, Entry, KeyHash, std::equal_to<>> entries_;
  std::map<int, Members> members_;  // In scope, by process set.
  std::vector<Change> changes_;     // Held, in the order of their coming.
  // The ranks that have sent each kind of change, whether it is held or passed on.
  RankSet joined_;
  RankSet left_;
  RankSet changing_sets_;
  bool may_hold_ = false;  // Whether release_all() could find anything.
  bool is_due_ = false;    // Whether the next age() releases all.
  int prompt_ages_ = 0;
  std::string ready_;
  std::vector<int> speakers_;  // The senders of the last record in `ready_`.
};

}  // namespace hvd
