#include "trace/timeline_events.h"

#include <algorithm>

#include "base/json.h"
#include "base/text.h"

namespace hvd {
namespace {

std::string capitals_of(Collective collective) {
  std::string name(name_of(collective));
  for (char& letter : name) letter = letter == '_' ? letter : static_cast<char>(letter - 'a' + 'A');
  return name;
}

// Threads start at 1: Perfetto maps thread 0 to the process's id, which is another track's number.
size_t thread_of(size_t track) { return track + 1; }

}  // namespace

EventWriter::EventWriter(int rank, std::string_view label, uint64_t world)
    : rank_(rank), world_(world) {
  add_name("process_name", 0, label);
  add_name("thread_name", 0, "transfers");
}

std::string EventWriter::write(std::span<const TimelineEvent> events, Clock::time_point origin) {
  origin_ = origin;
  for (const TimelineEvent& event : events) {
    std::visit([this](const auto& one) { add(one); }, event);
  }
  return std::exchange(text_, {});
}

// Whole numbers, since a viewer's rounding of fractions would make neighbours overlap.
int64_t EventWriter::microseconds(Clock::time_point time) const {
  return std::chrono::floor<std::chrono::microseconds>(std::max(time, origin_) - origin_).count();
}

void EventWriter::add(const OperationEvent& event) {
  const OperationTimes& times = event.times;
  const int64_t submitted = microseconds(times.submitted);
  const int64_t decided = std::max(submitted, microseconds(times.decided));
  const int64_t started = std::max(decided, microseconds(times.started));
  const int64_t ended = std::max(started, microseconds(times.ended));
  const size_t track = free_track(submitted, ended);
  const std::string kind = capitals_of(event.collective);
  add_slice(
      label_of(event.collective, event.key), track, submitted, ended,
      concat(R"("world":)", world_, R"(,"operation":)", event.number, R"(,"process_set":)",
             process_set_of(event.key), R"(,"bytes":)", event.bytes, R"(,"negotiated_after":)",
             decided - submitted, event.error.empty() ? "" : R"(,"error":)",
             event.error.empty() ? "" : json_string(event.error)));
  add_slice("NEGOTIATE_" + kind, track, submitted, decided);
  if (!event.error.empty()) return;
  if (started > decided) add_slice("QUEUE", track, decided, started);
  add_slice(kind, track, started, ended);
}

void EventWriter::add(const TransferEvent& event) {
  // The estimate of the origin may have moved since the last one.
  const int64_t from = std::max(microseconds(event.started), busy_until_[0]);
  busy_until_[0] = std::max(from, microseconds(event.ended));
  add_slice("TRANSFER", 0, from, busy_until_[0],
            concat(R"("collective":")", name_of(event.collective), R"(","tensors":)", event.tensors,
                   R"(,"bytes":)", event.bytes));
}

void EventWriter::add(const CycleEvent& event) {
  text_ += concat(",\n", R"({"name":"CYCLE_START","ph":"i","s":"p","pid":)", rank_,
                  R"(,"tid":1,"ts":)", microseconds(event.time), "}");
}

void EventWriter::add_slice(std::string_view name, size_t track, int64_t from, int64_t to,
                            std::string_view arguments) {
  text_ += concat(",\n", R"({"name":)", json_string(name), R"(,"ph":"X","pid":)", rank_,
                  R"(,"tid":)", thread_of(track), R"(,"ts":)", from, R"(,"dur":)", to - from);
  text_ += arguments.empty() ? "}" : concat(R"(,"args":{)", arguments, "}}");
}

void EventWriter::add_name(std::string_view kind, size_t track, std::string_view name) {
  text_ += concat(",\n", R"({"name":")", kind, R"(","ph":"M","pid":)", rank_, R"(,"tid":)",
                  thread_of(track), R"(,"args":{"name":)", json_string(name), "}}");
}

// Operations come in bursts, so the search goes on from the last track unless the first is free.
size_t EventWriter::free_track(int64_t from, int64_t to) {
  const auto is_free = [&](size_t track) {
    return track == busy_until_.size() || busy_until_[track] < from;
  };
  size_t track = is_free(1) ? 1 : last_track_ + 1;
  while (!is_free(track)) ++track;
  if (track == busy_until_.size()) {
    busy_until_.emplace_back();
    add_name("thread_name", track, "operations");
  }
  busy_until_[track] = to;
  return last_track_ = track;
}

}  // namespace hvd
