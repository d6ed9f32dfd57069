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

// Where the first rank listens on MASTER_ADDR's host: at the first of these that is free. Not at
// MASTER_PORT, which torch.distributed may want in the same job. They follow from the notice's
// name, so that jobs differ, and lie below the ports that Linux, torchrun and Kubernetes hand out.
std::vector<std::string> endpoints_on_first_host(const Rendezvous& rendezvous,
                                                 const std::string& notice) {
  constexpr size_t kFirstPort = 20000;
  constexpr size_t kPorts = 9000;
  if (rendezvous.first_host.empty()) return {};
  std::vector<std::string> endpoints;
  for (const char* choice : {"first", "second", "third"}) {
    const size_t number = std::stoul(hmac(notice, choice).substr(0, 8), nullptr, 16);
    endpoints.push_back(concat(rendezvous.first_host, ":", kFirstPort + (number % kPorts)));
  }
  return endpoints;
}

// Throws only if the others would have no way to find the door.
void advertise(Door& door, const Rendezvous& rendezvous, const std::string& notice,
               const std::string& secret) {
  const std::string text = secret + " " + door.endpoints();
  const auto listens_at = [&](const std::string& endpoint) {
    try {
      door.listen_at(endpoint);
      return true;
    } catch (const Error& error) {
      log(LogLevel::debug, error.what());
      return false;
    }
  };
  const bool is_on_first_host =
      std::ranges::any_of(endpoints_on_first_host(rendezvous, notice), listens_at);
  try {
    rendezvous.board->post(notice, text);
  } catch (const Error& error) {
    if (!is_on_first_host) throw;
    log(LogLevel::debug, error.what());
  }
}

// A secret, a space, and the first rank's endpoints; of each place where it may be.
std::vector<std::string> leads_to_first(const Rendezvous& rendezvous, const std::string& notice) {
  if (!rendezvous.board) return {" " + rendezvous.address};
  std::vector<std::string> leads;
  if (const auto text = rendezvous.board->read(notice)) leads.push_back(*text);
  const auto endpoints = endpoints_on_first_host(rendezvous, notice);
  if (!endpoints.empty()) leads.push_back(" " + join(endpoints, ","));
  return leads;
}

}  // namespace

PeerController::PeerController(const Rendezvous& rendezvous, const std::vector<int>& world,
                               const Launch& launch, const Settings& settings,
                               InterruptCheck interrupted)
    : rank_(static_cast<int>(std::ranges::find(world, launch.placement.rank) - world.begin())),
      size_(static_cast<int>(world.size())),
      expectation_(launch.why_peers_are_expected()),
      timeout_(settings.start_timeout),
      interrupted_(std::move(interrupted)),
      key_(rendezvous.key) {
  const std::string notice = "horovod-" + hmac(rendezvous.job, describe_list(world)).substr(0, 24);
  if (size_ == 1) return;
  rank_ == 0 ? admit_all(rendezvous, notice, settings) : call_first(rendezvous, notice, settings);
}

Patience PeerController::patience(std::string waiting_for, Duration extra,
                                  std::function<std::string()> details) const {
  auto check = [this, waiting_for, details = std::move(details), reminder = Reminder()]() mutable {
    if (const auto seconds = reminder.due()) {
      log(LogLevel::warning, "init: after ", *seconds, " s, rank ", rank_, " is still waiting for ",
          details ? details() : waiting_for, "; ", expectation_);
    }
    return interrupted_ && interrupted_();
  };
  return {Clock::now() + timeout_ + extra, std::move(waiting_for), std::move(check)};
}

std::vector<int> PeerController::missing_ranks() const {
  std::vector<int> missing;
  for (int rank = 1; rank < size_; ++rank) {
    if (!peers_.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

// The notice's name is part of the door's key, so that two worlds cannot take each other's ranks.
void PeerController::admit_all(const Rendezvous& rendezvous, const std::string& notice,
                               const Settings& settings) {
  // A rank that comes by MASTER_ADDR has read no notice, and so knows no secret of its.
  const bool all_read_notice = rendezvous.board && rendezvous.first_host.empty();
  const std::string secret = all_read_notice ? random_secret() : "";
  key_ += secret;
  Door door = rendezvous.board ? Door(addresses_for(rendezvous, settings), key_ + notice)
                               : Door(rendezvous.address, key_ + notice);
  if (rendezvous.board) advertise(door, rendezvous, notice, secret);

  const Patience waiting = patience("the other ranks to call init()", {}, [&] {
    return concat(describe_ranks(missing_ranks()), " to call init(), and come through ",
                  rendezvous.describe());
  });
  try {
    while (std::cmp_less(peers_.size() + 1, size_)) {
      Door::Guest guest = door.admit(waiting);
      const auto rank = static_cast<int>(parse_number(guest.greeting).value_or(0));
      if (rank > 0 && rank < size_ && peers_.emplace(rank, std::move(guest.socket)).second)
        continue;
      throw_invalid("init: two processes both say that they are rank ", rank);
    }
  } catch (const Error& error) {
    const std::string message =
        error.status() != Status::timed_out
            ? error.what()
            : concat("init: ", describe_ranks(missing_ranks()), " did not come within ",
                     timeout_ / 1.0s, " s (HOROVOD_START_TIMEOUT); the ranks were to meet through ",
                     rendezvous.describe(), "; if they cannot, ", kHowToMeet);
    tell_all({"failed", message});
    throw Error(error.status(), message);
  }
}

void PeerController::call_first(const Rendezvous& rendezvous, const std::string& notice,
                                const Settings& settings) {
  const std::vector<OwnAddress> own =
      rendezvous.board ? addresses_for(rendezvous, settings) : loopback_address();
  std::string trouble = "it has left no notice there";
  const Patience waiting = patience("rank 0", {}, [&] {
    return concat("rank 0 and the others, through ", rendezvous.describe(), " (", trouble, ")");
  });
  for (Duration pause = 2ms; Clock::now() < waiting.deadline;) {
    for (const std::string& lead : leads_to_first(rendezvous, notice)) {
      const size_t space = lead.find(' ');
      if (space == std::string::npos) continue;
      key_ = rendezvous.key + lead.substr(0, space);
      const Patience call{std::min(waiting.deadline, Clock::now() + kLongestCall), "it",
                          std::cref(waiting.interrupted)};
      try {
        peers_.emplace(0, dial(lead.substr(space + 1), own, key_ + notice, concat(rank_), call));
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
