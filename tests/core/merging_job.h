// The mergers of a job, wired as Relay wires them, with no threads or sockets between them.
#pragma once

#include <chrono>
#include <ctime>
#include <deque>

#include "negotiation.h"
#include "protocol/merger.h"

namespace hvd {

enum class Numbering : uint8_t { by_host, round_robin };

// What rank 0 has handled. What it says goes to each host, and is counted once.
struct Traffic {
  size_t messages_in = 0;
  size_t bytes_in = 0;
  size_t messages_out = 0;
  size_t bytes_out = 0;
  std::chrono::nanoseconds cpu_time{};  // In the job's merger and the negotiator.
};

// What a host has to say is delayed until hear(). One negotiator stands for those of all relays,
// which are fed the same messages.
class MergingJob {
 public:
  MergingJob(int hosts, int ranks_each, Numbering numbering = Numbering::by_host)
      : agreed_({first_ranks(hosts * ranks_each)}),
        root_(agreed_, first_ranks(hosts * ranks_each), false) {
    std::vector<Members> scopes(static_cast<size_t>(hosts));
    for (int rank = 0; rank < hosts * ranks_each; ++rank) {
      const int host = numbering == Numbering::by_host ? rank / ranks_each : rank % hosts;
      scopes[host_of_.emplace_back(host)].push_back(rank);
    }
    for (Members& scope : scopes) hosts_.emplace_back(agreed_, std::move(scope), true);
  }

  void say(int rank, std::string_view message) { hosts_[host_of(rank)].add(rank, message); }

  // The most traffic that a message can cause: none other is there to share its way.
  void say_alone(int rank, std::string_view message) {
    say(rank, message);
    hear(host_of(rank));
  }

  void age() {
    for (Merger& host : hosts_) host.age();
    at_root([&] { root_.age(); });
    deliver();
  }

  // Returns whether the host had anything to say.
  bool hear(size_t host) {
    const std::string up = hosts_[host].take();
    if (up.empty()) return false;
    ++traffic.messages_in;
    traffic.bytes_in += up.size();
    at_root([&] { root_.add(kNobody, up); });
    deliver();
    return true;
  }

  void hear_all() {
    for (bool any = true; std::exchange(any, false);) {
      for (size_t host = 0; host < hosts_.size(); ++host) any |= hear(host);
    }
  }

  void wait_long() {
    for (int tick = 0; tick < 4; ++tick) {
      age();
      hear_all();
    }
  }

  [[nodiscard]] int size() const { return agreed_.world_size(); }
  [[nodiscard]] const Negotiator& agreed() const { return agreed_; }

  std::vector<Decision> decisions;
  Traffic traffic;

 private:
  static std::chrono::nanoseconds thread_time() {
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
  }

  template <typename Work>
  void at_root(const Work& work) {
    const auto start = thread_time();
    work();
    traffic.cpu_time += thread_time() - start;
  }

  void deliver() {
    for (std::string down = root_.take(); !down.empty(); down = root_.take()) {
      ++traffic.messages_out;
      traffic.bytes_out += down.size();
      std::vector<Decision> made;
      at_root([&] {
        agreed_.apply(kNobody, down, made);
        root_.settle(made);
      });
      for (Merger& host : hosts_) host.settle(made);
      std::ranges::move(made, std::back_inserter(decisions));
    }
  }

  [[nodiscard]] size_t host_of(int rank) const { return host_of_[static_cast<size_t>(rank)]; }

  std::vector<size_t> host_of_;
  Negotiator agreed_;
  Merger root_;
  std::deque<Merger> hosts_;
};

inline std::string blocked_on(const Key& key) {
  std::string message;
  write_blocked(message, key, true);
  return message;
}

}  // namespace hvd
