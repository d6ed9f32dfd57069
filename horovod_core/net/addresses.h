// IP addresses, and which of them this host has.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace hvd {

// An IPv4 or IPv6 address with a port.
class IpAddress {
 public:
  explicit IpAddress(const sockaddr& address);

  // Every address of "HOST:PORT" or "[HOST]:PORT".
  static std::vector<IpAddress> resolve(std::string_view endpoint);
  static IpAddress of_own_end(int socket);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  [[nodiscard]] socklen_t size() const;
  [[nodiscard]] int family() const { return address_.ss_family; }
  [[nodiscard]] std::span<const uint8_t> bytes() const;

  [[nodiscard]] std::string host() const;
  [[nodiscard]] std::string endpoint() const;

 private:
  sockaddr_storage address_{};
};

struct OwnAddress {
  IpAddress address;
  IpAddress mask;
  std::string interface;
  bool is_loopback;

  [[nodiscard]] bool is_beside(const IpAddress& other) const;
};

// Of every interface that is up.
std::vector<OwnAddress> all_addresses();

// The addresses of the `interfaces` that this host has, or with none named, all that could be
// reached from another host. Throws if there are none.
std::vector<OwnAddress> own_addresses(std::span<const std::string> interfaces);
std::vector<OwnAddress> loopback_address();

}  // namespace hvd
