// TCP connections between ranks. Each end proves that it knows a key, without showing it, before
// the other believes a word of it; so an address that leads to the wrong machine does no harm.
#pragma once

#include <list>

#include "control/addresses.h"
#include "control/socket.h"

namespace hvd {

// Listens until it is destroyed.
class Door {
 public:
  struct Guest {
    Socket socket;
    std::string greeting;
  };

  // On a free port of each address.
  Door(std::span<const OwnAddress> addresses, std::string key);
  // At "HOST:PORT". Unless that is loopback, it listens on every address, since a host's name often
  // means another address to itself than to the others.
  Door(std::string_view endpoint, std::string key);

  // Also listens at "HOST:PORT", as the second constructor does.
  void listen_at(std::string_view endpoint);

  // For dial(), separated by commas.
  [[nodiscard]] std::string endpoints() const;

  // Strangers are dropped, and keep nobody waiting.
  Guest admit(const Patience& patience);

 private:
  struct Caller {
    Socket socket;
    std::string nonces;  // Empty until it has sent its own.
    Clock::time_point since = Clock::now();
  };

  void listen_on(const IpAddress& address);
  std::optional<std::string> hear(Caller& caller) const;

  std::string key_;
  std::vector<Socket> listeners_;
  std::list<Caller> callers_;
};

// Connects to whichever of a Door's endpoints works, and prefers those on a network that one of the
// `own` addresses is on. If none does, the error says what was wrong with each.
Socket dial(std::string_view endpoints, std::span<const OwnAddress> own, const std::string& key,
            const std::string& greeting, const Patience& patience);

// Has the system end the connection once the peer's host has answered nothing for this long. A
// process that is only busy or suspended does not count: its kernel answers for it.
void limit_silence(const Socket& socket, Duration limit);

}  // namespace hvd
