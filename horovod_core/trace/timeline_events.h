// What a rank notes for the timeline, and how that is written. docs/observing.md has the format.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "base/waiting.h"
#include "protocol/signature.h"

namespace hvd {

// An operation's way through one rank. A stage that was not timed has the default value.
struct OperationTimes {
  Clock::time_point submitted;
  Clock::time_point decided;
  Clock::time_point started;  // Its first transfer.
  Clock::time_point ended;
};

struct OperationEvent {
  Collective collective;
  std::string key;
  uint64_t number;  // Its decision's, which is the same on every rank; or 0 if it had none.
  OperationTimes times;
  size_t bytes;
  std::string error;
};

struct TransferEvent {
  Collective collective;
  Clock::time_point started;
  Clock::time_point ended;
  size_t tensors;
  size_t bytes;
};

// The rank starts on what one message has decided.
struct CycleEvent {
  Clock::time_point time;
};

using TimelineEvent = std::variant<OperationEvent, TransferEvent, CycleEvent>;

// Writes one rank's events as lines of JSON, each behind ",\n". One thread uses it at a time.
class EventWriter {
 public:
  // `label` is the rank's name in a viewer. `world` tells this init() from others in the file.
  EventWriter(int rank, std::string_view label, uint64_t world);

  // `origin` is the file's time 0, on this rank's clock.
  std::string write(std::span<const TimelineEvent> events, Clock::time_point origin);

 private:
  void add(const OperationEvent& event);
  void add(const TransferEvent& event);
  void add(const CycleEvent& event);
  void add_slice(std::string_view name, size_t track, int64_t from, int64_t to,
                 std::string_view arguments = "");
  void add_name(std::string_view kind, size_t track, std::string_view name);
  size_t free_track(int64_t from, int64_t to);
  [[nodiscard]] int64_t microseconds(Clock::time_point time) const;

  int rank_;
  uint64_t world_;
  Clock::time_point origin_;
  std::string text_;
  // A viewer needs the slices of a track to be disjoint or nested. So track 0 has the transfers,
  // and overlapping operations each get another track.
  std::vector<int64_t> busy_until_ = {0};
  size_t last_track_ = 0;
};

}  // namespace hvd
