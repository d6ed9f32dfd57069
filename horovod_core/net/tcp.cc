#include "net/tcp.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/error.h"
#include "base/hmac.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

// The caller sends {nonce}, the listener {nonce, proof}, and the caller {proof, greeting}.
constexpr size_t kLargestHandshake = size_t{4} << 10;

constexpr Duration kTimeToProve = 10s;

// An address that works answers sooner than this, so the next is seldom tried at all.
constexpr Duration kHeadStart = 200ms;
constexpr int kMostRedials = 20;

void set_option(const Socket& socket, int level, int option, int value) {
  if (setsockopt(socket.descriptor(), level, option, &value, sizeof(value)) != 0) {
    throw_errno("cannot set an option of a socket");
  }
}

// Strangers must not use up this process's descriptors.
size_t most_callers() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<size_t>(limit.rlim_cur / 8, 4, 512);
}

Socket open_tcp(int family) {
  Socket socket = Socket::open(family);
  fcntl(socket.descriptor(), F_SETFL, O_NONBLOCK);
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);  // Accepted connections inherit it.
  return socket;
}

void await_any(std::vector<pollfd>& requests) {
  poll(requests.data(), requests.size(), static_cast<int>(kPollInterval / 1ms));
}

// A connection attempt to one address.
class Attempt {
 public:
  explicit Attempt(const IpAddress& address) : address_(address) {}

  [[nodiscard]] const IpAddress& address() const { return address_; }
  [[nodiscard]] bool is_live() const { return socket_.has_value(); }
  [[nodiscard]] bool is_connected() const { return is_live() && !nonce_.empty(); }
  [[nodiscard]] std::string report() const {
    return concat(address_.endpoint(), ": ", is_connected() ? "connected, but " : "", trouble_);
  }
  [[nodiscard]] pollfd request() const {
    return {socket_->descriptor(), static_cast<short>(nonce_.empty() ? POLLOUT : POLLIN), 0};
  }

  void start() {
    nonce_.clear();
    trouble_ = kNoAnswer;
    try {
      socket_ = open_tcp(address_.family());
      if (connect(socket_->descriptor(), address_.get(), address_.size()) != 0 &&
          errno != EINPROGRESS) {
        give_up(std::system_category().message(errno));
      }
    } catch (const Error& error) {
      give_up(error.what());
    }
  }

  // Returns the connection once the listener has proved itself.
  std::optional<Socket> advance(const std::string& key, const std::string& greeting) {
    pollfd ready = request();
    if (poll(&ready, 1, 0) <= 0) return std::nullopt;
    try {
      if (nonce_.empty()) {
        challenge();
      } else if (const auto reply = socket_->try_receive(kLargestHandshake)) {
        has_answer_ = true;
        const std::string nonces = nonce_ + reply->at(0);
        if (!same_secret(reply->at(1), hmac(key, "door" + nonces))) {
          throw Error(Status::peer_lost, "what listens there has another key");
        }
        socket_->post({hmac(key, "caller" + nonces + greeting), greeting});
        if (!socket_->flush()) throw Error(Status::peer_lost, "it takes no data");
        return std::move(socket_);
      }
    } catch (const Error& error) {
      // A listener that is beset by strangers may drop a rank with them.
      const bool was_dropped = error.status() == Status::peer_lost && !has_answer_;
      give_up(error.what());
      if (was_dropped && ++redials_ <= kMostRedials) start();
    } catch (const std::out_of_range&) {
      give_up("what listens there is not a rank");
    }
    return std::nullopt;
  }

 private:
  static constexpr const char* kNoAnswer = "no answer";

  void challenge() {
    int code = 0;
    socklen_t size = sizeof(code);
    getsockopt(socket_->descriptor(), SOL_SOCKET, SO_ERROR, &code, &size);
    if (code != 0) return give_up(std::system_category().message(code));
    nonce_ = random_secret();
    socket_->post({nonce_});
    socket_->flush();
  }

  void give_up(std::string trouble) {
    trouble_ = std::move(trouble);
    socket_.reset();
  }

  IpAddress address_;
  std::optional<Socket> socket_;
  std::string nonce_;
  bool has_answer_ = false;
  int redials_ = 0;
  std::string trouble_ = kNoAnswer;
};

std::vector<Attempt> in_order_of_promise(std::string_view endpoints,
                                         std::span<const OwnAddress> own) {
  std::vector<Attempt> attempts;
  for (const std::string_view endpoint : split(endpoints, ',')) {
    for (const IpAddress& address : IpAddress::resolve(endpoint)) attempts.emplace_back(address);
  }
  std::ranges::stable_sort(attempts, {}, [own](const Attempt& attempt) {
    const IpAddress& address = attempt.address();
    // An address that both hosts have, such as that of Docker's bridge, most likely leads back
    // here.
    const bool ours = std::ranges::any_of(own, [&](const OwnAddress& one) {
      return std::ranges::equal(one.address.bytes(), address.bytes());
    });
    const bool beside =
        std::ranges::any_of(own, [&](const OwnAddress& one) { return one.is_beside(address); });
    return std::tuple(ours, !beside, address.family() != AF_INET);
  });
  return attempts;
}

}  // namespace

AuthListener::AuthListener(std::span<const OwnAddress> addresses, std::string key)
    : key_(std::move(key)) {
  // An address may be listed before it can be used, as IPv6's are. One that works is enough.
  for (const OwnAddress& own : addresses) {
    try {
      listen_on(own.address);
    } catch (const Error&) {
      if (listeners_.empty() && &own == &addresses.back()) throw;
    }
  }
}

AuthListener::AuthListener(std::string_view endpoint, std::string key) : key_(std::move(key)) {
  listen_at(endpoint);
}

void AuthListener::listen_at(std::string_view endpoint) {
  if (endpoint.starts_with("127.") || endpoint.starts_with("localhost:") ||
      endpoint.starts_with("[::1]")) {
    listen_on(IpAddress::resolve(endpoint)[0]);
    return;
  }
  const std::string_view port = split(endpoint, ':').back();
  const bool has_ipv6 = static_cast<bool>(FileDescriptor(socket(AF_INET6, SOCK_STREAM, 0)));
  listen_on(IpAddress::resolve(concat(has_ipv6 ? "[::]:" : "0.0.0.0:", port))[0]);
}

void AuthListener::listen_on(const IpAddress& address) {
  Socket socket = open_tcp(address.family());
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(socket.descriptor(), address.get(), address.size()) != 0 ||
      listen(socket.descriptor(), SOMAXCONN) != 0) {
    throw_errno("init: cannot listen on ", address.endpoint());
  }
  listeners_.push_back(std::move(socket));
}

std::string AuthListener::endpoints() const {
  std::vector<std::string> all;
  all.reserve(listeners_.size());
  for (const Socket& listener : listeners_) {
    all.push_back(IpAddress::of_own_end(listener.descriptor()).endpoint());
  }
  return join(all, ",");
}

// Returns the greeting once the caller has proved itself, and throws if it never will.
std::optional<std::string> AuthListener::hear(Caller& caller) const {
  const auto frame = caller.socket.try_receive(kLargestHandshake);
  if (!frame) return std::nullopt;
  if (caller.nonces.empty() && frame->size() == 1) {
    const std::string nonce = random_secret();
    caller.nonces = (*frame)[0] + nonce;
    caller.socket.post({nonce, hmac(key_, "door" + caller.nonces)});
    caller.socket.flush();
    return std::nullopt;
  }
  if (caller.nonces.empty() || frame->size() != 2 ||
      !same_secret((*frame)[0], hmac(key_, "caller" + caller.nonces + (*frame)[1]))) {
    throw Error(Status::peer_lost, "a stranger");
  }
  return (*frame)[1];
}

// A rank speaks as soon as it has connected, so the oldest silent caller is the first to be
// dropped.
void AuthListener::drop_a_caller() {
  const auto silent = std::ranges::find(callers_, "", &Caller::nonces);
  callers_.erase(silent == callers_.end() ? callers_.begin() : silent);
}

void AuthListener::take_call(const Socket& listener) {
  try {
    auto socket = listener.try_accept();
    if (!socket) return;
    if (callers_.size() >= most_callers()) drop_a_caller();
    callers_.push_back({std::move(*socket), ""});
  } catch (const Error&) {  // The process has no descriptor to spare.
    if (callers_.empty()) throw;
    drop_a_caller();
  }
}

AuthListener::Client AuthListener::accept(const Deadline& deadline) {
  while (true) {
    std::vector<pollfd> requests;
    for (const Socket& listener : listeners_) {
      take_call(listener);
      requests.push_back({listener.descriptor(), POLLIN, 0});
    }
    for (auto caller = callers_.begin(); caller != callers_.end();) {
      try {
        if (auto greeting = hear(*caller)) {
          Client client{std::move(caller->socket), std::move(*greeting)};
          callers_.erase(caller);
          return client;
        }
        if (Clock::now() - caller->since > kTimeToProve) throw Error(Status::timed_out, "silence");
        requests.push_back({caller++->socket.descriptor(), POLLIN, 0});
      } catch (const Error&) {
        caller = callers_.erase(caller);
      }
    }
    deadline.check();
    await_any(requests);
  }
}

Socket dial(std::string_view endpoints, std::span<const OwnAddress> own, const std::string& key,
            const std::string& greeting, const Deadline& deadline) {
  std::vector<Attempt> attempts = in_order_of_promise(endpoints, own);
  size_t started = 0;
  for (auto next_start = Clock::now(); Clock::now() < deadline.expiry;) {
    if (deadline.interrupted && deadline.interrupted()) {
      throw Error(Status::interrupted, concat("interrupted, waiting for ", deadline.waiting_for));
    }
    std::vector<pollfd> requests;
    for (Attempt& attempt : attempts) {
      if (!attempt.is_live()) continue;
      if (auto socket = attempt.advance(key, greeting)) return std::move(*socket);
      if (attempt.is_live()) requests.push_back(attempt.request());
    }
    if (started < attempts.size() && (requests.empty() || Clock::now() >= next_start)) {
      attempts[started++].start();
      next_start = Clock::now() + kHeadStart;
    } else if (requests.empty()) {
      break;
    } else {
      await_any(requests);
    }
  }
  std::vector<std::string> reports(attempts.size());
  std::ranges::transform(attempts, reports.begin(), &Attempt::report);
  const bool is_connected = std::ranges::any_of(attempts, &Attempt::is_connected);
  throw Unreachable(is_connected ? Status::timed_out : Status::peer_lost,
                    concat("cannot reach ", deadline.waiting_for, " (", join(reports, "; "), ")"));
}

void limit_silence(const Socket& socket, Duration limit) {
  limit = std::clamp<Duration>(limit, 1s, 24h);
  const auto between_probes = static_cast<int>(std::clamp<int64_t>(limit / 4s, 1, 60));
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, between_probes);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, between_probes);
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(limit / 1ms));
}

}  // namespace hvd
