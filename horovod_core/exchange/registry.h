#pragma once

#include <list>
#include <mutex>

#include "exchange/exchange.h"

namespace hvd {

// This process's exchanges, and how the ranks match them. Any thread may call it.
//
// A pass may reach different optimizers on different ranks. So at its end the main threads meet
// under one name, and reduce whatever is due on any rank. Other threads could meet in any order, so
// each of their optimizers has a meeting of its own, once the ranks have agreed on its number.
class Registry {
 public:
  using LinkTo = std::function<std::unique_ptr<Link>(int process_set)>;
  static constexpr uint64_t kMainThread = 0;

  void add(Exchange& exchange, uint64_t identity, uint64_t thread);
  void remove(const Exchange& exchange);
  void configure(Exchange& exchange, const hvd_exchange_options& options);

  // Notes which thread uses the exchange, and whether for a pass or to end a step.
  enum class Use : uint8_t { pass, end_of_step };
  void claim(Exchange& exchange, uint64_t thread, Use use);
  [[nodiscard]] std::optional<int> number_of(const Exchange& exchange, uint64_t epoch);

  // Brings the exchange and the link up to date. Returns whether the exchange has a number.
  bool prepare(Link& link, Exchange& exchange);

  void end_pass(const LinkTo& link_to, std::span<Exchange* const> reached);
  void synchronize(Link& link, Exchange& exchange);

 private:
  struct Member {
    Exchange* exchange;
    uint64_t identity;
    uint64_t ordinal;  // Among those that have had this identity.
    uint64_t creator;
    uint64_t thread;  // That last used it.
    int process_set;
    uint64_t last_use = 0;
    bool is_mid_step = false;
    int missed_passes = 0;  // Its thread's passes since its last step, before one reached it.
    uint64_t epoch = 0;     // In which `number` holds.
    int number = -1;
  };

  // An exchange that has no number yet is matched by its identity and its age: how many with that
  // identity were created after it. Extra ones that only one rank created earlier do not matter.
  struct Key {
    uint64_t number;  // kUnnumbered sorts last.
    uint64_t identity;
    uint64_t age;
    auto operator<=>(const Key&) const = default;
  };
  static constexpr uint64_t kUnnumbered = UINT64_MAX;
  using Held = std::map<Key, Exchange*>;

  enum class Purpose : uint8_t { reduce, number };
  struct Request;

  Member& member_of(const Exchange& exchange);
  Held held_in(int process_set, uint64_t epoch);
  void give_number(const Exchange* exchange, uint64_t epoch);
  void end_pass_in(Link& link, std::span<Exchange* const> reached);
  void meet(Link& link, std::span<Exchange* const> due, const std::string& name, uint32_t flags,
            Purpose purpose);
  bool try_to_meet(Link& link, std::span<Exchange* const> due, const std::string& name,
                   uint32_t flags, Request own);
  std::vector<Exchange*> match(const std::map<int, Request>& requests, const Request& own,
                               const Held& held, uint64_t epoch);

  std::mutex mutex_;  // Held briefly, for the members and the counters.
  std::list<Member> members_;
  std::map<uint64_t, uint64_t> created_;              // By identity.
  std::map<int, std::pair<uint64_t, int>> numbered_;  // By process set: in which epoch, how many.
  uint64_t uses_ = 0;
  // By process set: held throughout a meeting under a shared name. A signal handler may re-enter.
  std::map<int, std::recursive_mutex> turns_;
};

}  // namespace hvd
