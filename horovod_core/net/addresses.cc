#include "net/addresses.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <set>

#include "base/error.h"

namespace hvd {
namespace {

const sockaddr_in& as_v4(const sockaddr* address) {
  return *reinterpret_cast<const sockaddr_in*>(address);
}
const sockaddr_in6& as_v6(const sockaddr* address) {
  return *reinterpret_cast<const sockaddr_in6*>(address);
}

// A link-local IPv6 address means nothing without the peer's own name for the link.
bool is_usable(const ifaddrs& entry) {
  if (entry.ifa_addr == nullptr || entry.ifa_netmask == nullptr) return false;
  if ((entry.ifa_flags & IFF_UP) == 0) return false;
  const int family = entry.ifa_addr->sa_family;
  return family == AF_INET ||
         (family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&as_v6(entry.ifa_addr).sin6_addr));
}

}  // namespace

IpAddress::IpAddress(const sockaddr& address) {
  address_.ss_family = address.sa_family;
  std::memcpy(&address_, &address, size());
}

std::vector<IpAddress> IpAddress::resolve(std::string_view endpoint) {
  const size_t colon = std::min(endpoint.rfind(':'), endpoint.size());
  std::string host(endpoint.substr(0, colon));
  const std::string port(endpoint.substr(std::min(colon + 1, endpoint.size())));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* first = nullptr;
  if (const int code = getaddrinfo(host.c_str(), port.c_str(), &hints, &first); code != 0) {
    throw Error(Status::system_error,
                concat("cannot resolve ", endpoint, ": ", gai_strerror(code)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<IpAddress> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    addresses.emplace_back(*entry->ai_addr);
  }
  return addresses;
}

IpAddress IpAddress::of_own_end(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof(address);
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    throw_errno("cannot get a socket's address");
  }
  return IpAddress(*reinterpret_cast<sockaddr*>(&address));
}

socklen_t IpAddress::size() const {
  return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

std::span<const uint8_t> IpAddress::bytes() const {
  if (family() != AF_INET) return as_v6(get()).sin6_addr.s6_addr;
  return {reinterpret_cast<const uint8_t*>(&as_v4(get()).sin_addr), sizeof(in_addr)};
}

std::string IpAddress::host() const {
  char text[INET6_ADDRSTRLEN] = {};
  inet_ntop(family(), bytes().data(), text, sizeof(text));
  return text;
}

std::string IpAddress::endpoint() const {
  if (family() == AF_INET) return concat(host(), ":", ntohs(as_v4(get()).sin_port));
  return concat("[", host(), "]:", ntohs(as_v6(get()).sin6_port));
}

bool OwnAddress::is_beside(const IpAddress& other) const {
  if (other.family() != address.family()) return false;
  for (size_t i = 0; i < mask.bytes().size(); ++i) {
    if (((address.bytes()[i] ^ other.bytes()[i]) & mask.bytes()[i]) != 0) return false;
  }
  return true;
}

std::vector<OwnAddress> all_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw_errno("init: cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<OwnAddress> addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (!is_usable(*entry)) continue;
    addresses.push_back({IpAddress(*entry->ifa_addr), IpAddress(*entry->ifa_netmask),
                         entry->ifa_name, (entry->ifa_flags & IFF_LOOPBACK) != 0});
  }
  return addresses;
}

std::vector<OwnAddress> own_addresses(std::span<const std::string> interfaces) {
  std::vector<OwnAddress> addresses;
  std::set<std::string> present;
  for (const OwnAddress& one : all_addresses()) {
    present.insert(one.interface);
    if (interfaces.empty() ? !one.is_loopback : std::ranges::count(interfaces, one.interface) > 0) {
      addresses.push_back(one);
    }
  }
  if (!addresses.empty()) return addresses;
  if (interfaces.empty()) {
    throw Error(Status::system_error,
                "init: the job has several hosts, and this one has no network but loopback");
  }
  throw_invalid("init: HOROVOD_GLOO_IFACE (--network-interfaces) names ", join(interfaces),
                ", but this host's interfaces with an address are: ", join(present));
}

std::vector<OwnAddress> loopback_address() {
  return {{IpAddress::resolve("127.0.0.1:0")[0], IpAddress::resolve("255.0.0.0:0")[0], "lo", true}};
}

}  // namespace hvd
