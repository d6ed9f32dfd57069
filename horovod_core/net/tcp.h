// TCP connections between ranks. Each end proves that it knows a key, without showing it, before
// the other believes a word of it; so an address that leads to the wrong machine does no harm.
#pragma once

#include <list>

#include "base/error.h"
#include "net/addresses.h"
#include "net/socket.h"

namespace hvd {

// Listens until it is destroyed.
class AuthListener {
 public:
  struct Client {
    Socket socket;
    std::string greeting;
  };

  // On a free port of each address.
  AuthListener(std::span<const OwnAddress> addresses, std::string key);
  // At "HOST:PORT". Unless that is loopback, it listens on every address, since a host's name often
  // means another address to itself than to the others.
  AuthListener(std::string_view endpoint, std::string key);

  // Also listens at "HOST:PORT", as the second constructor does.
  void listen_at(std::string_view endpoint);

  // For dial(), separated by commas.
  [[nodiscard]] std::string endpoints() const;

  // Strangers are dropped, and keep nobody waiting.
  Client accept(const Deadline& deadline);

 private:
  struct Caller {
    Socket socket;
    std::string nonces;  // Empty until it has sent its own.
    Clock::time_point since = Clock::now();
  };

  void listen_on(const IpAddress& address);
  void take_call(const Socket& listener);
  void drop_a_caller();
  std::optional<std::string> hear(Caller& caller) const;

  std::string key_;
  std::vector<Socket> listeners_;
  std::list<Caller> callers_;
};

// Gives the reason for each endpoint. Its status is `timed_out` if the network is not at fault: a
// connection was made, and the listener was silent.
class Unreachable : public Error {
 public:
  using Error::Error;
};

// Connects to whichever of an AuthListener's endpoints works, preferring those on the same network
// as one of the `own` addresses. If none works, it throws Unreachable.
Socket dial(std::string_view endpoints, std::span<const OwnAddress> own, const std::string& key,
            const std::string& greeting, const Deadline& deadline);

// Sets TCP keep-alive, so that the connection fails once the peer's host has been silent for
// `limit`. A busy or suspended process does not trigger it: its kernel answers for it.
void limit_silence(const Socket& socket, Duration limit);

}  // namespace hvd
