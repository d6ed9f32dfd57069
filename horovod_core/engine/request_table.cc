#include "engine/request_table.h"

#include <algorithm>

#include "engine/request.h"

namespace hvd {
namespace {

// FNV-1a. Unlike std::hash, it is the same in every build.
uint64_t stable_hash(std::span<const int> values) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const int value : values) hash = (hash ^ static_cast<uint64_t>(value)) * 0x100000001b3;
  return hash;
}

std::string_view values_to_carry(const hvd_request& request, const Operation& operation,
                                 size_t ranks) {
  if (operation.collective != Collective::allreduce || request.op == HVD_ADASUM ||
      operation.tensors.size() != 1 || operation.gpu)
    return "";
  const LocalTensor& tensor = operation.tensors[0];
  if (tensor.input_bytes > kMostCarriedBytes / ranks || !tensor.input_layout.is_row_major() ||
      !tensor.output_layout.is_row_major())
    return "";
  return {reinterpret_cast<const char*>(tensor.input), tensor.input_bytes};
}

}  // namespace

RequestTable::RequestTable(int rank, const std::vector<Members>& process_sets, bool carries_values)
    : rank_(rank), carries_values_(carries_values) {
  for (const Members& members : process_sets) {
    process_sets_.emplace(static_cast<int>(process_sets_.size()), ProcessSet{members});
  }
}

const Members& RequestTable::members_of(int process_set) const {
  const auto found = process_sets_.find(process_set);
  if (found == process_sets_.end()) {
    throw_invalid("there is no process set ", process_set, "; add it with add_process_set() first");
  }
  return found->second.members;
}

RequestTable::ProcessSet& RequestTable::own_process_set(int id) {
  const Members& members = members_of(id);
  if (members.empty()) {
    throw_invalid("process set ", id,
                  " has ranks that this elastic job lacks at present; make the ",
                  "set from size(), inside the function that elastic.run wraps");
  }
  if (!std::binary_search(members.begin(), members.end(), rank_)) {
    throw_invalid("rank ", rank_, " is not in process set ", id, ", which has ",
                  describe_ranks(members), "; call it only where process_set.included()");
  }
  return process_sets_.at(id);
}

void RequestTable::submit(const hvd_request& request, const std::shared_ptr<Operation>& operation) {
  const Collective collective = operation->collective;
  ProcessSet* set = nullptr;
  try {
    // The others no longer wait for this rank, so its request could meet the wrong one of theirs.
    if (has_joined_) throw_invalid("this rank has called join(), which has not yet completed");
    set = &own_process_set(request.process_set);
    read_request(request, set->members, *operation, announcement_);
  } catch (const Error& error) {
    refuse(request, error);
  }

  if (operation->is_speculative && memory_.writes_input_of(*operation)) {
    throw Error(Status::declined, "a pending operation is to write the input");
  }
  announcement_.is_entangled = is_entangled(*operation);
  // Carrying values reads the input now, so no earlier operation may still be due to write it.
  const bool is_alone = (request.flags & HVD_WAIT_FOLLOWS) != 0 && pending_count() == 0;
  announcement_.values =
      carries_values_ && is_alone ? values_to_carry(request, *operation, set->members.size()) : "";

  if (request.name != nullptr && collective != Collective::join) {
    operation->key = make_key(request.process_set, request.name);
  } else if (collective == Collective::join) {
    operation->key = make_key(request.process_set, Series::join, 0);
    has_joined_ = true;
  } else if (collective == Collective::barrier) {
    operation->key = make_key(request.process_set, Series::barrier, set->next_barrier++);
  } else {
    operation->key = make_key(request.process_set, Series::unnamed, set->next_unnamed++);
  }
  enter(operation);
}

void RequestTable::submit_set_change(Collective collective, std::span<const int> argument,
                                     uint16_t flags, const std::shared_ptr<Operation>& operation) {
  const std::vector<int64_t> words(argument.begin(), argument.end());
  announcement_ = {};
  announcement_.signature.params.collective = operation->collective = collective;
  announcement_.signature.add_tensor({DType::int32, HVD_CPU, words});
  announcement_.signature.params.flags = flags;
  // Non-members do not see a private set being added, so its key is a hash of its members, not a
  // counter.
  const uint64_t number = flags == kPrivate ? stable_hash(argument) : next_set_change_++;
  operation->key = make_key(HVD_GLOBAL_PROCESS_SET, Series::set_change, number);
  enter(operation);
}

void RequestTable::enter(const std::shared_ptr<Operation>& operation) {
  if (!operations_.emplace(operation->key, operation).second) {
    throw_invalid(describe(operation->collective, operation->key),
                  ": this name is in use by an earlier operation; synchronize() that one first, ",
                  "or give this one another name");
  }
  operation->predecessors = predecessors_of(*operation);
  for (Operation* earlier : operation->predecessors) earlier->successors.push_back(operation.get());
  write_announcement(operation->predecessors.empty() ? outbox_ : operation->announcement,
                     operation->key, announcement_);
}

std::vector<Operation*> RequestTable::predecessors_of(Operation& operation) {
  if (!operation.tensors.empty() && !operation.is_speculative) return memory_.add(operation);
  std::vector<Operation*> unannounced;
  // After a join, the others no longer wait for this rank's announcements.
  if (operation.collective == Collective::join) {
    for_each_pending([&](Operation& other) {
      if (!other.predecessors.empty()) unannounced.push_back(&other);
    });
  }
  return unannounced;
}

bool RequestTable::release_successors(Operation& operation) {
  const size_t before = outbox_.size();
  memory_.remove(operation);
  for (Operation* next : std::exchange(operation.successors, {})) {
    std::erase(next->predecessors, &operation);
    if (next->predecessors.empty()) outbox_ += std::exchange(next->announcement, {});
  }
  return outbox_.size() > before;
}

void RequestTable::declare_blocked(Operation& operation, bool blocked) {
  if (operation.is_done()) return;
  Operation* announced = &operation;
  while (!announced->predecessors.empty()) announced = announced->predecessors.front();
  if (std::exchange(announced->declared_blocked, blocked) == blocked) return;
  write_blocked(outbox_, announced->key, blocked);
}

void RequestTable::take_outbox(std::string& message) {
  message.swap(outbox_);
  outbox_.clear();
}

Operation& RequestTable::find(std::string_view key) const { return *operations_.at(key); }

bool RequestTable::settle(Decision& decision, Operation* operation) {
  if (operation == nullptr) return false;
  const bool has_released = release_successors(*operation);
  if (operation->collective == Collective::join) has_joined_ = false;
  const bool ok = decision.outcome.status == Status::ok;
  if (ok && operation->collective == Collective::add_process_set) {
    const auto ranks = decision.signature.tensors()[0].shape;
    process_sets_[decision.value].members.assign(ranks.begin(), ranks.end());
  } else if (ok && operation->collective == Collective::remove_process_set) {
    process_sets_.erase(decision.value);
  } else if (ok && operation->collective == Collective::join) {
    // The ranks that joined early have missed some numbers.
    ++joins_;
    for (auto& [id, set] : process_sets_) set.next_unnamed = set.next_barrier = 0;
    next_set_change_ = 0;
  }
  if (!ok) operation->outcome = std::move(decision.outcome);
  operation->value = decision.value;
  operation->senders = static_cast<int>(decision.senders.size());
  operation->mark_done();
  // A number is never used twice, so it need not be kept for a script that never waits.
  if (series_of(operation->key) == Series::named) {
    done_.push_back(operation);
  } else {
    operations_.erase(operations_.find(operation->key));
  }
  return has_released;
}

void RequestTable::fail_all(const Outcome& cause) {
  memory_.clear();
  for_each_pending([&](Operation& operation) {
    operation.outcome = cause;
    operation.outcome.message =
        concat(describe(operation.collective, operation.key), ": ", cause.message);
    done_.push_back(&operation);
    operation.mark_done();
  });
  outbox_.clear();
}

void RequestTable::free_names() {
  // Usually all are done, and then none need be looked up.
  if (!done_.empty() && done_.size() == operations_.size() &&
      done_.size() * 8 >= operations_.bucket_count()) {
    operations_.clear();
    done_.clear();
  }
  // By position, since erasing by key would go on reading a key that it has just destroyed.
  for (const Operation* operation : done_) operations_.erase(operations_.find(operation->key));
  done_.clear();
}

}  // namespace hvd
