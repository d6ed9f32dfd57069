#include "bootstrap/peer_controller.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/hmac.h"
#include "base/log.h"
#include "net/tcp.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

// Rank 0 reports a timeout itself, since it knows who is missing. The other ranks' deadline only
// covers a frozen rank 0, so it comes a little later.
constexpr Duration kGrace = 5s;

// A store's entry may be stale, with addresses that never answer, so it is read again this often.
constexpr Duration kLongestCall = 10s;

std::vector<OwnAddress> addresses_for(const Rendezvous& rendezvous, const Settings& settings) {
  return rendezvous.one_host ? loopback_address() : own_addresses(settings.interfaces);
}

// The endpoints that rank 0 tries on its host, in order. They avoid MASTER_PORT, which
// torch.distributed may need in the same job. The ports are a hash of the entry's name, so that
// jobs differ, and lie below those that Linux, torchrun and Kubernetes assign.
std::vector<std::string> endpoints_on_first_host(const Rendezvous& rendezvous,
                                                 const std::string& entry) {
  constexpr size_t kFirstPort = 20000;
  constexpr size_t kPorts = 9000;
  if (rendezvous.first_host.empty()) return {};
  std::vector<std::string> endpoints;
  for (const char* choice : {"first", "second", "third"}) {
    const size_t number = std::stoul(hmac(entry, choice).substr(0, 8), nullptr, 16);
    for (const std::string_view host : split(rendezvous.first_host, ',')) {
      endpoints.push_back(concat(host, ":", kFirstPort + (number % kPorts)));
    }
  }
  return endpoints;
}

// Publishes the listener's endpoints. Throws only if the other ranks would have no way to find it.
void advertise(AuthListener& listener, const Rendezvous& rendezvous, const std::string& entry,
               const std::string& secret, const std::string& advice) {
  const std::string text = secret + " " + listener.endpoints();
  const auto listens_at = [&](const std::string& endpoint) {
    try {
      listener.listen_at(endpoint);
      return true;
    } catch (const Error& error) {
      log(LogLevel::debug, error.what());
      return false;
    }
  };
  const bool is_on_first_host =
      std::ranges::any_of(endpoints_on_first_host(rendezvous, entry), listens_at);
  try {
    rendezvous.store->post(entry, text);
  } catch (const Error& error) {
    if (!is_on_first_host) throw Error(error.status(), concat(error.what(), "; ", advice));
    log(LogLevel::debug, error.what());
  }
}

// The places where rank 0 may be listening. Each is a secret, a space, and a list of endpoints.
std::vector<std::string> leads_to_first(const Rendezvous& rendezvous, const std::string& entry) {
  if (!rendezvous.store) return {" " + rendezvous.address};
  std::vector<std::string> leads;
  if (const auto text = rendezvous.store->read(entry)) leads.push_back(*text);
  const auto endpoints = endpoints_on_first_host(rendezvous, entry);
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
      advice_(launch.how_to_meet()),
      timeout_(settings.start_timeout),
      interrupted_(std::move(interrupted)),
      key_(rendezvous.key) {
  const std::string entry = "horovod-" + hmac(rendezvous.job, describe_list(world)).substr(0, 24);
  if (size_ == 1) return;
  rank_ == 0 ? admit_all(rendezvous, entry, settings) : call_first(rendezvous, entry, settings);
}

Deadline PeerController::deadline(std::string waiting_for, Duration extra,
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

// The entry's name is part of the listener's key, so that two worlds cannot take each other's
// ranks.
void PeerController::admit_all(const Rendezvous& rendezvous, const std::string& entry,
                               const Settings& settings) {
  // A rank that connects to `first_host` has not read the entry, so the entry cannot carry a
  // secret.
  const bool all_read_entry = rendezvous.store && rendezvous.first_host.empty();
  const std::string secret = all_read_entry ? random_secret() : "";
  key_ += secret;
  AuthListener listener = rendezvous.store
                              ? AuthListener(addresses_for(rendezvous, settings), key_ + entry)
                              : AuthListener(rendezvous.address, key_ + entry);
  if (rendezvous.store) advertise(listener, rendezvous, entry, secret, advice_);

  const Deadline waiting = deadline("the other ranks to call init()", {}, [&] {
    return concat(describe_ranks(missing_ranks()), " to call init(), and come through ",
                  rendezvous.describe());
  });
  try {
    while (std::cmp_less(peers_.size() + 1, size_)) {
      AuthListener::Client client = listener.accept(waiting);
      const auto rank = static_cast<int>(parse_number(client.greeting).value_or(0));
      if (rank > 0 && rank < size_ && peers_.emplace(rank, std::move(client.socket)).second)
        continue;
      throw_invalid("init: two processes both say that they are rank ", rank);
    }
  } catch (const Error& error) {
    const std::string message =
        error.status() != Status::timed_out
            ? error.what()
            : concat("init: ", describe_ranks(missing_ranks()), " did not come within ",
                     timeout_ / 1.0s, " s (HOROVOD_START_TIMEOUT); the ranks were to meet through ",
                     rendezvous.describe(), "; if they cannot, ", advice_);
    tell_all({"failed", message});
    throw Error(error.status(), message);
  }
}

void PeerController::call_first(const Rendezvous& rendezvous, const std::string& entry,
                                const Settings& settings) {
  const std::vector<OwnAddress> own =
      rendezvous.store ? addresses_for(rendezvous, settings) : loopback_address();
  std::string trouble = "it has published no address there";
  const Deadline waiting = deadline("rank 0", {}, [&] {
    return concat("rank 0 and the others, through ", rendezvous.describe(), " (", trouble, ")");
  });
  for (Duration pause = 2ms; Clock::now() < waiting.expiry;) {
    for (const std::string& lead : leads_to_first(rendezvous, entry)) {
      const size_t space = lead.find(' ');
      if (space == std::string::npos) continue;
      key_ = rendezvous.key + lead.substr(0, space);
      const Deadline call{std::min(waiting.expiry, Clock::now() + kLongestCall), "it",
                          std::cref(waiting.interrupted)};
      try {
        peers_.emplace(0, dial(lead.substr(space + 1), own, key_ + entry, concat(rank_), call));
        return;
      } catch (const Error& error) {
        if (error.status() == Status::interrupted) throw;
        if (Clock::now() < waiting.expiry || pause == 2ms) trouble = error.what();
      }
    }
    if (waiting.interrupted()) throw Error(Status::interrupted, "init: interrupted");
    std::this_thread::sleep_for(pause);
    pause = std::min(2 * pause, kPollInterval);
  }
  throw Error(
      Status::timed_out,
      concat("init: rank ", rank_, " of ", size_, " did not find rank 0 through ",
             rendezvous.describe(), " within ", timeout_ / 1.0s, " s: ", trouble, "; ", advice_));
}

// Send errors are ignored: that rank has exited, and the next step reports it.
void PeerController::tell_all(const Frame& answer) {
  for (auto& [rank, socket] : peers_) {
    try {
      socket.send(answer, deadline(concat("rank ", rank, ", in init()")));
    } catch (const Error& error) {
      if (error.status() == Status::interrupted) throw;
    }
  }
}

std::vector<std::string> PeerController::allgather(const std::string& info) {
  Frame answer = {"ok", info};
  if (rank_ == 0) {
    try {
      for (auto& [rank, socket] : peers_) {
        answer.push_back(socket.receive(deadline(concat("rank ", rank, ", in init()"))).at(0));
      }
    } catch (const Error& error) {
      tell_all({"failed", concat("init: rank 0 gave up: ", error.what())});
      throw;
    }
    tell_all(answer);
  } else {
    const Deadline waiting = deadline("the other ranks to call init()", kGrace);
    peers_.at(0).send({info}, waiting);
    answer = peers_.at(0).receive(waiting);
    if (answer.at(0) != "ok") throw Error(Status::peer_lost, answer.at(1));
  }
  answer.erase(answer.begin());
  return answer;
}

}  // namespace hvd
