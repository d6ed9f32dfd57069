#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>

namespace hvd {

int count_runnable_threads() {
  std::ifstream file("/proc/loadavg");  // As in "0.52 0.41 0.30 2/190 4711".
  for (int field = 0; field < 3; ++field) file.ignore(32, ' ');
  int count = 0;
  return file >> count ? count : INT_MAX;
}

int Cores::find_own_core() {
  const auto marks_on = [this](int core) {
    return std::ranges::count(
        marks_, 1 + core, [](const Mark& mark) { return mark.load(std::memory_order_relaxed); });
  };
  const int core = sched_getcpu();
  if (core < 0 || marks_on(core) < fair_share_) return core;

  // Finding out whether to move takes microseconds, which a crowded machine must not always pay.
  const auto now = Clock::now();
  if (now < next_move_) return core;
  next_move_ = now + std::chrono::milliseconds(1);

  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return core;
  const int cores = CPU_COUNT(&allowed);
  if (cores == 1) return core;  // This thread is bound, which says nothing of the fair share.
  const auto ranks = static_cast<int>(marks_.size());
  if (are_shared_) fair_share_ = (ranks + cores - 1) / cores;
  // Do not move if other programs are running: a peer yields its core at once, and they would not.
  if (marks_on(core) < fair_share_ || count_runnable_() > std::max(cores, ranks)) return core;

  cpu_set_t with_room = allowed;
  for (const Mark& mark : marks_) {
    const int taken = mark.load(std::memory_order_relaxed) - 1;
    if (taken >= 0 && marks_on(taken) >= fair_share_)
      CPU_CLR(static_cast<size_t>(taken), &with_room);
  }
  if (sched_setaffinity(0, sizeof(with_room), &with_room) != 0) return core;
  const int moved_to = sched_getcpu();
  sched_setaffinity(0, sizeof(allowed), &allowed);
  return moved_to;
}

}  // namespace hvd
