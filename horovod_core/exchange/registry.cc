#include "exchange/registry.h"

#include <algorithm>
#include <set>

#include "kernels/checksum.h"

namespace hvd {
namespace {

// Another rank's thread may not have created its optimizer yet. With Link::pause(), about 10 s.
constexpr int kAttemptsToMatch = 1000;

constexpr int kMostMissedPasses = 1 << 20;  // So that the count cannot overflow.

constexpr const char* kEndOfPass = "optimizer.backward";

}  // namespace

struct Registry::Request {
  Purpose purpose = Purpose::reduce;
  bool can_retry = false;
  std::vector<Key> wanted{};
  std::vector<Report> reports{};  // Of those, if they are to be reduced.
  std::vector<Key> held{};        // Left empty in a proposal.

  [[nodiscard]] std::string write() const {
    std::string bytes;
    WireWriter writer(bytes);
    writer.value(purpose);
    writer.value<uint8_t>(can_retry ? 1 : 0);
    writer.values(wanted);
    writer.values(held);
    for (const Report& report : reports) report.write(writer);
    return bytes;
  }

  static Request read(std::string_view bytes) {
    WireReader reader(bytes);
    Request request{reader.value<Purpose>(), reader.value<uint8_t>() != 0};
    reader.values(request.wanted);
    reader.values(request.held);
    while (!reader.at_end()) request.reports.push_back(Report::read(reader));
    return request;
  }
};

// ---- The members ----

void Registry::add(Exchange& exchange, uint64_t identity, uint64_t thread) {
  const std::lock_guard lock(mutex_);
  members_.push_back(
      {&exchange, identity, ++created_[identity], thread, thread, exchange.options.process_set});
}

void Registry::remove(const Exchange& exchange) {
  const std::lock_guard lock(mutex_);
  members_.remove_if([&](const Member& member) { return member.exchange == &exchange; });
}

Registry::Member& Registry::member_of(const Exchange& exchange) {
  return *std::ranges::find(members_, &exchange, &Member::exchange);
}

void Registry::configure(Exchange& exchange, const hvd_exchange_options& options) {
  const std::lock_guard lock(mutex_);
  Member& member = member_of(exchange);
  if (std::exchange(member.process_set, options.process_set) != options.process_set) {
    member.number = -1;
  }
  exchange.options = options;
}

void Registry::claim(Exchange& exchange, uint64_t thread, Use use) {
  const std::lock_guard lock(mutex_);
  Member& own = member_of(exchange);
  const auto is_racing_twin = [&](const Member& other) {
    return other.identity == own.identity && other.creator != own.creator &&
           other.thread != thread && own.thread == thread && own.number >= 0 && other.number >= 0 &&
           other.last_use > own.last_use && own.creator != kMainThread &&
           other.creator != kMainThread;
  };
  if (std::ranges::any_of(members_, is_racing_twin)) {
    throw_invalid("two threads have each created an optimizer with the same parameters' names and ",
                  "shapes, so the ranks cannot tell which is which; give them different names, or ",
                  "create both on one thread");
  }
  own.is_mid_step = use == Use::pass && exchange.options.is_deferred == 0;
  if (own.is_mid_step && own.thread == thread) exchange.count_passes(own.missed_passes);
  own.missed_passes = 0;
  own.thread = thread;
  own.last_use = ++uses_;
}

std::optional<int> Registry::number_of(const Exchange& exchange, uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  const Member& member = member_of(exchange);
  return member.epoch == epoch && member.number >= 0 ? std::optional(member.number) : std::nullopt;
}

bool Registry::prepare(Link& link, Exchange& exchange) {
  exchange.follow_epoch(link);
  const auto number = number_of(exchange, link.epoch());
  if (number) exchange.set_name(concat("optimizer.", *number));
  const std::lock_guard lock(mutex_);
  const uint64_t thread = member_of(exchange).thread;
  link.is_patient = (!number && thread != kMainThread) ||
                    std::ranges::any_of(members_, [&](auto& one) { return one.thread != thread; });
  return number.has_value();
}

Registry::Held Registry::held_in(int process_set, uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  Held held;
  for (const Member& member : members_) {
    if (member.process_set != process_set) continue;
    const Key key =
        member.epoch == epoch && member.number >= 0
            ? Key{static_cast<uint64_t>(member.number), 0, 0}
            : Key{kUnnumbered, member.identity, created_[member.identity] - member.ordinal};
    held[key] = member.exchange;
  }
  return held;
}

void Registry::give_number(const Exchange* exchange, uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  const auto member = std::ranges::find(members_, exchange, &Member::exchange);
  if (member == members_.end() || (member->epoch == epoch && member->number >= 0)) return;
  auto& [since, count] = numbered_[member->process_set];
  if (std::exchange(since, epoch) != epoch) count = 0;
  member->epoch = epoch;
  member->number = count++;
}

// ---- Meetings ----

// Numbers the exchanges that any rank wants and all have, and returns them in one order.
std::vector<Exchange*> Registry::match(const std::map<int, Request>& requests, const Request& own,
                                       const Held& held, uint64_t epoch) {
  std::set<Key> wanted;
  for (const auto& [rank, request] : requests)
    wanted.insert(request.wanted.begin(), request.wanted.end());
  std::set<uint64_t> unmatched;  // Identities.
  std::erase_if(wanted, [&](const Key& key) {
    const bool is_lacking = std::ranges::any_of(requests, [&](const auto& entry) {
      return !std::ranges::binary_search(entry.second.held, key);
    });
    if (is_lacking && key.number == kUnnumbered) unmatched.insert(key.identity);
    return is_lacking;  // If it has a number, then some rank has already freed it.
  });
  const auto is_unmatched = [&](const Key& key) {
    return key.number == kUnnumbered && unmatched.contains(key.identity);
  };
  std::vector<Exchange*> matched;
  for (const Key& key : wanted) {
    if (!is_unmatched(key)) matched.push_back(held.at(key));
  }

  // A rank has since created an optimizer of its own, so its ages are off; or the models differ.
  // The rest are matched in their order of creation, which needs as many on every rank.
  const auto retries = [&](const auto& entry) {
    return entry.second.can_retry || entry.second.purpose != own.purpose;
  };
  if (!unmatched.empty() && std::ranges::none_of(requests, retries)) {
    for (const auto& [rank, request] : requests) {
      if (std::ranges::count_if(request.wanted, is_unmatched) !=
          std::ranges::count_if(own.wanted, is_unmatched)) {
        throw Error(Status::mismatch,
                    "a rank uses a new distributed optimizer that another rank does not have; make "
                    "the same ones on every rank");
      }
    }
    const std::lock_guard lock(mutex_);
    for (const Member& member : members_) {
      for (const Key& key : own.wanted) {
        if (is_unmatched(key) && held.at(key) == member.exchange)
          matched.push_back(member.exchange);
      }
    }
  }
  for (const Exchange* exchange : matched) give_number(exchange, epoch);
  return matched;
}

// Returns false if it must be tried again, because another thread came to it on some rank.
bool Registry::try_to_meet(Link& link, std::span<Exchange* const> due, const std::string& name,
                           uint32_t flags, Request own) {
  const uint64_t epoch = link.epoch();
  const Held held = held_in(due[0]->options.process_set, epoch);
  std::vector<Exchange*> ours;
  std::vector<Exchange::Round> rounds;
  for (const auto& [key, exchange] : held) {
    if (std::ranges::count(due, exchange) == 0) continue;
    if (own.purpose == Purpose::number && key.number != kUnnumbered) return true;
    own.wanted.push_back(key);
    ours.push_back(exchange);
    if (own.purpose == Purpose::number) continue;
    own.reports.push_back(rounds.emplace_back(exchange->begin_round()).report);
  }

  const uint64_t digest = checksum(own.write());
  if (const auto active = rounds.empty() ? link.propose(name, digest, flags)
                                         : ours[0]->propose(link, rounds[0], name, digest, flags)) {
    for (const Exchange* exchange : ours) give_number(exchange, epoch);
    for (size_t i = 0; i < rounds.size(); ++i) {
      prepare(link, *ours[i]);
      ours[i]->finish_round(link, rounds[i], *active);
    }
    return true;
  }

  for (const auto& [key, exchange] : held) own.held.push_back(key);
  std::map<int, Request> requests;
  for (const auto& [rank, bytes] : link.gather(name, own.write())) {
    requests[rank] = Request::read(bytes);
  }
  const std::vector<Exchange*> matched = match(requests, own, held, epoch);
  bool want_the_same = true;
  for (const auto& [rank, request] : requests) {
    if (request.purpose == Purpose::number) {
      if (own.purpose != Purpose::number) return false;
      if (number_of(*ours[0], epoch)) return true;
      if (own.can_retry || (flags & HVD_YIELDING) == 0) return false;
      throw Error(Status::withdrawn, "another rank does not have this optimizer yet");
    }
    want_the_same &= request.wanted == own.wanted;
  }
  for (size_t i = 0; i < matched.size(); ++i) {
    prepare(link, *matched[i]);
    if (!matched[i]->has_gradients()) continue;
    if (!want_the_same) {
      matched[i]->run_round(link, matched[i]->name(), 0);
      continue;
    }
    std::map<int, Report> reports;
    for (const auto& [rank, request] : requests) reports[rank] = request.reports.at(i);
    matched[i]->finish_round(link, rounds[i], reports);
  }
  return true;
}

void Registry::meet(Link& link, std::span<Exchange* const> due, const std::string& name,
                    uint32_t flags, Purpose purpose) {
  std::unique_lock lock(mutex_);
  std::recursive_mutex& turn = turns_[due[0]->options.process_set];
  const bool is_aside = member_of(*due[0]).thread != kMainThread;
  lock.unlock();
  for (int attempt = 0;; ++attempt) {
    if (attempt > 0) link.pause();
    const std::lock_guard our_turn(turn);
    const bool can_retry = is_aside && attempt < kAttemptsToMatch;
    if (try_to_meet(link, due, name, flags, {purpose, can_retry})) return;
  }
}

// A rank that has skipped its backward pass never comes to these meetings. Once it blocks on
// something else, the engine sees the deadlock and withdraws the yielding request.
void Registry::end_pass_in(Link& link, std::span<Exchange* const> reached) {
  std::unique_lock lock(mutex_);
  const Member first = member_of(*reached[0]);
  std::vector<Exchange*> concerned;
  for (Member& member : members_) {
    if (member.process_set != first.process_set || member.thread != first.thread) continue;
    // Any other may be passing to another thread at this moment, and must not be touched.
    if (member.is_mid_step) {
      concerned.push_back(member.exchange);
    } else {
      member.missed_passes = std::min(member.missed_passes + 1, kMostMissedPasses);
    }
  }
  lock.unlock();

  std::vector<Exchange*> due;
  for (Exchange* exchange : concerned) {
    exchange->count_passes(1);
    if (!exchange->is_due()) continue;
    prepare(link, *exchange);
    due.push_back(exchange);
  }
  const auto close_all = [&] { std::ranges::for_each(concerned, &Exchange::close_pass); };
  try {
    if (first.thread == kMainThread && !due.empty()) {
      meet(link, std::exchange(due, {}), kEndOfPass, HVD_YIELDING, Purpose::reduce);
    }
    for (Exchange* exchange : due) {
      if (!prepare(link, *exchange))
        meet(link, {&exchange, 1}, kEndOfPass, HVD_YIELDING, Purpose::number);
      prepare(link, *exchange);
      exchange->run_round(link, exchange->name() + ".backward", HVD_YIELDING);
    }
  } catch (...) {
    close_all();
    throw;
  }
  close_all();
}

void Registry::end_pass(const LinkTo& link_to, std::span<Exchange* const> reached) {
  // In one order on every rank, whichever process set's gradients came first.
  std::map<int, std::vector<Exchange*>> by_process_set;
  for (Exchange* exchange : reached)
    by_process_set[exchange->options.process_set].push_back(exchange);
  std::optional<Outcome> withdrawal;
  for (const auto& [process_set, exchanges] : by_process_set) {
    try {
      end_pass_in(*link_to(process_set), exchanges);
    } catch (const Error& error) {
      if (error.status() != Status::withdrawn) throw;
      withdrawal = error.outcome();
    }
  }
  if (withdrawal) throw Error(*withdrawal);
}

void Registry::synchronize(Link& link, Exchange& exchange) {
  if (!prepare(link, exchange)) {
    Exchange* const only = &exchange;
    try {
      // On another rank, another thread may have its turn at the end of a pass.
      meet(link, {&only, 1}, kEndOfPass, HVD_YIELDING, Purpose::number);
    } catch (const Error& error) {
      if (error.status() != Status::withdrawn) throw;
      // A step cannot give way, so it waits under a name that does not yield.
      meet(link, {&only, 1}, "optimizer.first_step", 0, Purpose::number);
    }
    prepare(link, exchange);
  }
  exchange.synchronize(link);
}

}  // namespace hvd
