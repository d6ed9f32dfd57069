#include "bootstrap/store_controller.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "bootstrap/launch.h"
#include "net/local_socket.h"

namespace hvd {
namespace {

// The store reports a timeout itself, since it knows who is missing. Our own deadline only covers a
// frozen store, so it comes a little later.
constexpr Duration kStoreGrace = std::chrono::seconds(5);

constexpr size_t kLongestCause = 4096;

std::string seconds_of(Duration duration) {
  return concat(std::chrono::duration<double>(duration).count());
}

Socket connect_to_store(const std::string& address) {
  try {
    return connect_locally(address.substr(1));
  } catch (const Error& error) {
    throw Error(error.status(), concat("init: ", error.what(),
                                       "; has the horovodrun that started this process ended?"));
  }
}

}  // namespace

StoreController::StoreController(const StoreTicket& ticket, std::vector<int> world,
                                 Duration timeout, InterruptCheck interrupted)
    : world_(std::move(world)),
      rank_(static_cast<int>(std::find(world_.begin(), world_.end(), ticket.launched_rank) -
                             world_.begin())),
      key_(concat(ticket.key, Launch::membership().value_or(0))),
      timeout_(timeout),
      interrupted_(std::move(interrupted)),
      store_(connect_to_store(ticket.address)) {
  ask({"hello", ticket.key, hvd_version(), concat(ticket.launched_rank),
       concat(Launch::membership().value_or(0))});
}

std::vector<std::string> StoreController::ask(const std::vector<std::string>& request) {
  const Deadline deadline{Clock::now() + timeout_ + kStoreGrace,
                          "horovodrun's rendezvous store, in init()", interrupted_};
  store_.send(request, deadline);
  std::vector<std::string> reply = store_.receive(deadline);
  if (reply.size() == 2 && reply[0] != "ok") {
    const Status status = reply[0] == "lost"      ? Status::peer_lost
                          : reply[0] == "timeout" ? Status::timed_out
                                                  : Status::invalid_argument;
    throw Error(status, "init: " + reply[1]);
  }
  if (reply.empty() || reply[0] != "ok") throw Error(Status::system_error, "init: a bad reply");
  reply.erase(reply.begin());
  return reply;
}

std::string StoreController::members() const {
  std::string text;
  for (const int member : world_) text += concat(member, " ");
  return text;
}

std::vector<std::string> StoreController::allgather(const std::string& info) {
  auto infos = ask({"gather", members(), seconds_of(timeout_), info});
  if (infos.size() != world_.size()) throw Error(Status::system_error, "init: a bad reply");
  return infos;
}

void StoreController::call_roll(bool is_late) {
  ask({"roll", members(), is_late ? seconds_of(timeout_) : ""});
}

void StoreController::check_ranks() {
  if (Clock::now() < next_check_) return;
  next_check_ = Clock::now() + kPollInterval / 2;
  call_roll(false);
}

void StoreController::report_peer_failure(const Outcome& cause) {
  std::call_once(reported_, [&] {
    const char* const kind = cause.is_death                      ? "died"
                             : cause.status == Status::peer_lost ? "gone"
                             : cause.status == Status::mismatch  ? "mismatch"
                                                                 : "stuck";
    const int culprit =
        cause.culprit == kNobody ? kNobody : world_.at(static_cast<size_t>(cause.culprit));
    tell({"blame", kind, concat(culprit), cause.message.substr(0, kLongestCause)});
  });
}

void StoreController::report_own_failure(std::string_view reason) {
  tell({"confess", std::string(reason)});
}

void StoreController::tell(const Frame& frame) {
  const std::lock_guard lock(telling_);
  try {
    store_.send(frame, {Clock::now(), "the store", nullptr});
  } catch (const Error& error) {
    log(LogLevel::debug, "cannot tell horovodrun why this rank fails: ", error.what());
  }
}

}  // namespace hvd
