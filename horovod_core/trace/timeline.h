#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/rank_set.h"
#include "net/socket.h"
#include "protocol/topology.h"
#include "trace/clock_estimate.h"
#include "trace/timeline_events.h"
#include "trace/timeline_file.h"

namespace hvd {

// One rank's part in the job's timeline. Any thread may call any method.
//
// The ranks form the same tree as for control messages, on connections of their own. Rank 0's
// orders to start and stop go down it, and so does its time. Each rank's own thread turns the
// rank's events into text, which goes up to rank 0's file. While the timeline is off, it sleeps.
class Timeline {
 public:
  Timeline(const Topology& topology, Links links, uint64_t world);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline();

  // For rank 0. They return once the ranks have obeyed, or have had their time to.
  void start(const std::string& path, bool marks_cycles, bool continues);
  void stop();

  // Passes on the last events of this rank and of those below it. Nothing follows.
  void finish();

  // Relaxed: an event more or less at either end does no harm.
  [[nodiscard]] bool is_on() const { return mode_.load(std::memory_order_relaxed) != Mode::off; }
  [[nodiscard]] bool marks_cycles() const {
    return mode_.load(std::memory_order_relaxed) == Mode::with_cycles;
  }

  void add(TimelineEvent event);

  // Whether the rank has no operation pending. Release: the events of the last come before this.
  void set_idle(bool is_idle) { is_idle_.store(is_idle, std::memory_order_release); }

 private:
  enum class Mode : uint8_t { off, on, with_cycles };
  struct Order {
    Mode mode;
    std::optional<TimelineFile> file;
    bool is_last = false;
    std::string receipt = "";  // NOLINT(*-redundant-string-init): so that it may be left out.
  };

  void request(Order order);

  // The thread's.
  void run_thread();
  void obey(Order order);
  void pass_down(Mode mode);
  template <typename Done>
  void serve_until(const Done& done, Duration limit);
  void serve(Duration timeout);
  void handle(int peer, Frame& frame);
  void ask_time();
  void write_events();
  void pass_up(std::string text);
  [[nodiscard]] std::optional<Clock::time_point> origin() const;

  const int rank_;
  const int parent_;  // kNobody for rank 0.
  const std::string label_;
  const uint64_t world_;
  const FileDescriptor nudge_;  // An eventfd that wakes the thread.
  std::atomic<Mode> mode_{Mode::off};
  std::atomic<bool> is_idle_{true};

  std::mutex requesting_;  // Held throughout a request.
  std::mutex mutex_;
  std::condition_variable obeyed_;
  std::optional<Order> requested_;
  bool is_obeying_ = false;
  bool has_finished_ = false;
  Clock::time_point on_since_;
  std::vector<TimelineEvent> events_;

  // The thread's.
  Links links_;
  std::vector<Order> from_parent_;
  std::string receipt_;  // What the children send when they have obeyed the last order.
  RankSet disobedient_;  // The children that have yet to send it.
  std::optional<TimelineFile> file_;
  std::optional<EventWriter> writer_;
  ClockEstimate parents_clock_;
  std::optional<Clock::time_point> parents_origin_;
  int answers_ = 0;
  Clock::time_point next_write_;

  std::thread thread_;
};

}  // namespace hvd
