// Waiting without a tick: spin for microseconds, then sleep on a futex.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace hvd {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;

inline constexpr Duration kForever = Duration::max();

// How often a waiting thread looks for dead peers and for signals: too short for a person to
// notice, and long enough to cost no measurable CPU time.
inline constexpr Duration kPollInterval = std::chrono::milliseconds(100);

// The shortest time without a heartbeat that can mean a frozen rank. A busy machine can delay any
// thread for a good part of this.
inline constexpr Duration kShortestSilence = std::chrono::seconds(1);

// A stall ends the job this much late, so that a missed heartbeat, which names the cause, is
// reported first.
inline constexpr Duration kReportDelay = 3 * kPollInterval;

inline int64_t whole_seconds(Duration duration) {
  return std::chrono::round<std::chrono::seconds>(duration).count();
}

// Settings give seconds. Anything above a year is a year, so that deadlines cannot overflow.
Duration from_seconds(double seconds);

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Pausing, unlike a system call, leaves a core's other hardware thread its full speed.
inline constexpr int kPollsPerTurn = 128;

template <typename Ready>
bool poll_briefly(const Ready& ready, int times) {
  for (int i = 0; i < times; ++i) {
    if (ready()) return true;
    cpu_relax();
  }
  return false;
}

// Polls `ready` for up to `budget`. Every few microseconds it offers the core to other
// threads, because the peer that we wait for may be one of them.
template <typename Ready>
bool spin_until(const Ready& ready, Duration budget, bool cores_are_shared) {
  const int polls = cores_are_shared ? 1 : kPollsPerTurn;
  if (poll_briefly(ready, polls)) return true;
  const auto deadline = Clock::now() + budget;
  do {
    sched_yield();
    if (poll_briefly(ready, polls)) return true;
  } while (Clock::now() < deadline);
  return false;
}

// Lets threads sleep until a condition holds, across processes. Zeroed memory is a valid
// FutexEvent. Notifying makes no system call unless someone sleeps.
class FutexEvent {
 public:
  // Call after making the condition true.
  void notify() {
    // Pairs with the fence below: either we see the sleeper, or it sees the condition.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (sleepers_.load(std::memory_order_relaxed) != 0) wake_all();
  }

  // May return early for no reason.
  template <typename Ready>
  void sleep_unless(const Ready& ready, Duration timeout) {
    // Acquire keeps this read before the increment, so a notify() that sees us changes the ticket.
    const uint32_t ticket = generation_.load(std::memory_order_acquire);
    sleepers_.fetch_add(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!ready()) sleep(ticket, timeout);
    sleepers_.fetch_sub(1, std::memory_order_relaxed);
  }

 private:
  void wake_all();
  void sleep(uint32_t ticket, Duration timeout);

  std::atomic<uint32_t> generation_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace hvd
