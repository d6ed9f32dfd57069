#include "control/peer_controller.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/hmac.h"
#include "control/tcp.h"
#include "trace/log.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

// The first rank ends a late meeting itself, since it knows who is missing. The others' deadline is
// for a first rank that has frozen, so it comes a little later.
constexpr Duration kGrace = 5s;

// A notice may be an old one, whose addresses lead nowhere, so it is read anew this often.
constexpr Duration kLongestCall = 10s;

std::vector<OwnAddress> addresses_for(const Rendezvous& rendezvous, const Settings& settings) {
  return rendezvous.one_host ? loopback_address() : own_addresses(settings.interfaces);
}

}  // namespace

PeerController::PeerController(const Rendezvous& rendezvous, const std::vector<int>& world,
                               int launched_rank, const Settings& settings,
                               InterruptCheck interrupted)
    : rank_(static_cast<int>(std::ranges::find(world, launched_rank) - world.begin())),
      size_(static_cast<int>(world.size())),
      timeout_(settings.start_timeout),
      interrupted_(std::move(interrupted)),
      key_(rendezvous.key) {
  const std::string notice = "horovod-" + hmac(rendezvous.job, describe_list(world)).substr(0, 24);
  if (size_ == 1) return;
  rank_ == 0 ? admit_all(rendezvous, notice, settings) : call_first(rendezvous, notice, settings);
}

Patience PeerController::patience(std::string waiting_for, Duration extra) const {
  const auto start = Clock::now();
  auto check = [this, waiting_for, warn_at = start + kSilentWait]() mutable {
    if (Clock::now() >= warn_at) {
      warn_at = Clock::time_point::max();
      log(LogLevel::warning, "init: rank ", rank_, " is still waiting for ", waiting_for);
    }
    return interrupted_ && interrupted_();
  };
  return {start + timeout_ + extra, std::move(waiting_for), std::move(check)};
}

// The notice's name is part of the door's key, so that two worlds cannot take each other's ranks.
void PeerController::admit_all(const Rendezvous& rendezvous, const std::string& notice,
                               const Settings& settings) {
  const std::string secret = rendezvous.board ? random_secret() : "";
  key_ += secret;
  Door door = rendezvous.board ? Door(addresses_for(rendezvous, settings), key_ + notice)
                               : Door(rendezvous.address, key_ + notice);
  if (rendezvous.board) rendezvous.board->post(notice, secret + " " + door.endpoints());

  const Patience waiting = patience("the other ranks to call init()");
  try {
    while (std::cmp_less(peers_.size() + 1, size_)) {
      Door::Guest guest = door.admit(waiting);
      const auto rank = static_cast<int>(parse_number(guest.greeting).value_or(0));
      if (rank > 0 && rank < size_ && peers_.emplace(rank, std::move(guest.socket)).second)
        continue;
      throw_invalid("init: two processes both say that they are rank ", rank);
    }
  } catch (const Error& error) {
    std::vector<int> missing;
    for (int rank = 1; rank < size_; ++rank) {
      if (!peers_.contains(rank)) missing.push_back(rank);
    }
    const std::string message =
        error.status() != Status::timed_out
            ? error.what()
            : concat("init: ", describe_ranks(missing), " did not come within ", timeout_ / 1.0s,
                     " s (HOROVOD_START_TIMEOUT); the ranks were to meet through ",
                     rendezvous.describe(), "; if they cannot, ", kHowToMeet);
    tell_all({"failed", message});
    throw Error(error.status(), message);
  }
}

void PeerController::call_first(const Rendezvous& rendezvous, const std::string& notice,
                                const Settings& settings) {
  const std::vector<OwnAddress> own =
      rendezvous.board ? addresses_for(rendezvous, settings) : loopback_address();
  const Patience waiting = patience("rank 0, through " + rendezvous.describe());
  std::string trouble = "it has left no notice there";
  for (Duration pause = 2ms; Clock::now() < waiting.deadline;) {
    const auto text = rendezvous.board ? rendezvous.board->read(notice) : " " + rendezvous.address;
    if (const size_t space = text.value_or("").find(' '); space != std::string::npos) {
      key_ = rendezvous.key + text->substr(0, space);
      const Patience call{std::min(waiting.deadline, Clock::now() + kLongestCall), "it",
                          interrupted_};
      try {
        peers_.emplace(0, dial(text->substr(space + 1), own, key_ + notice, concat(rank_), call));
        return;
      } catch (const Error& error) {
        if (error.status() == Status::interrupted) throw;
        if (Clock::now() < waiting.deadline || pause == 2ms) trouble = error.what();
      }
    }
    if (waiting.interrupted()) throw Error(Status::interrupted, "init: interrupted");
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, kPatrolInterval);
  }
  throw Error(Status::timed_out,
              concat("init: rank ", rank_, " of ", size_, " did not find rank 0 through ",
                     rendezvous.describe(), " within ", timeout_ / 1.0s, " s: ", trouble, "; ",
                     kHowToMeet));
}

// A rank that cannot be told has gone, which the next step shows.
void PeerController::tell_all(const Frame& answer) {
  for (auto& [rank, socket] : peers_) {
    try {
      socket.send(answer, patience(concat("rank ", rank, ", in init()")));
    } catch (const Error& error) {
      if (error.status() == Status::interrupted) throw;
    }
  }
}

std::vector<std::string> PeerController::allgather(const std::string& card) {
  Frame answer = {"ok", card};
  if (rank_ == 0) {
    try {
      for (auto& [rank, socket] : peers_) {
        answer.push_back(socket.receive(patience(concat("rank ", rank, ", in init()"))).at(0));
      }
    } catch (const Error& error) {
      tell_all({"failed", concat("init: rank 0 gave up: ", error.what())});
      throw;
    }
    tell_all(answer);
  } else {
    const Patience waiting = patience("the other ranks to call init()", kGrace);
    peers_.at(0).send({card}, waiting);
    answer = peers_.at(0).receive(waiting);
    if (answer.at(0) != "ok") throw Error(Status::peer_lost, answer.at(1));
  }
  answer.erase(answer.begin());
  return answer;
}

}  // namespace hvd
