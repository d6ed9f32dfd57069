#include "bootstrap/interfaces.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/log.h"
#include "base/settings.h"
#include "net/addresses.h"

namespace hvd {
namespace {

using Names = std::vector<std::string>;

std::string in_home(std::string_view name) {
  return concat(environment_variable("HOME").value_or(""), "/", name);
}

bool some_line_starts_with(std::string_view start, const Names& files) {
  for (const std::string& path : files) {
    std::ifstream file(path);
    for (std::string line; std::getline(file >> std::ws, line);) {
      if (line.starts_with(start)) return true;
    }
  }
  return false;
}

void set_unless_set(const char* variable, const std::string& value) {
  if (environment_variable(variable)) return;
  setenv(variable, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): there is no other way.
  log(LogLevel::info, "setting ", variable, " to ", value, " on ", machine_name());
}

// The interfaces of the addresses that are wanted, each once.
template <typename IsWanted>
Names interfaces_where(const IsWanted& is_wanted) {
  Names names;
  for (const OwnAddress& one : all_addresses()) {
    if (is_wanted(one) && std::ranges::count(names, one.interface) == 0) {
      names.push_back(one.interface);
    }
  }
  return names;
}

Names present_among(std::span<const std::string> named) {
  return interfaces_where(
      [&](const OwnAddress& one) { return std::ranges::count(named, one.interface) > 0; });
}

// By the names that Docker, Podman, LXC and libvirt give them.
bool is_hosts_own_bridge(const OwnAddress& one) {
  constexpr std::array kPatterns = {"docker*", "br-????????????", "*podman*", "lx?br*", "virbr*"};
  return std::ranges::any_of(kPatterns, [&](const char* pattern) {
    return fnmatch(pattern, one.interface.c_str(), 0) == 0;
  });
}

}  // namespace

void steer_nccl(std::span<const std::string> named, const Topology& topology,
                std::span<const std::string> address_toward) {
  if (named.empty() && topology.host_count() == 1) return;
  const Names files = {environment_variable("NCCL_CONF_FILE").value_or(in_home(".nccl.conf")),
                       "/etc/nccl.conf"};
  if (some_line_starts_with("NCCL_SOCKET_IFNAME=", files)) return;
  const auto is_on_a_path = [&](const OwnAddress& one) {
    return std::ranges::count(address_toward, one.address.host()) > 0;
  };
  const Names chosen = named.empty() ? interfaces_where(is_on_a_path) : present_among(named);
  if (chosen.empty()) return;
  // Without a leading "=", NCCL would take eth1 to mean eth10 too.
  const Names matched = interfaces_where([&](const OwnAddress& one) {
    return std::ranges::any_of(
        chosen, [&](const std::string& name) { return one.interface.starts_with(name); });
  });
  set_unless_set("NCCL_SOCKET_IFNAME", concat(matched == chosen ? "" : "=", join(chosen, ",")));
}

void steer_mpi(std::span<const std::string> named, const std::string& library_path) {
  if (named.empty() && interfaces_where(is_hosts_own_bridge).empty()) return;
  const auto leads_out = [](const OwnAddress& one) {
    return !one.is_loopback && !is_hosts_own_bridge(one);
  };
  const Names chosen = named.empty() ? interfaces_where(leads_out) : present_among(named);
  if (chosen.empty()) return;

  const std::filesystem::path folder = std::filesystem::path(library_path).parent_path();
  const Names files = {
      in_home(".openmpi/mca-params.conf"), folder / "../etc/openmpi-mca-params.conf",
      "/etc/openmpi/openmpi-mca-params.conf", "/etc/openmpi-x86_64/openmpi-mca-params.conf"};
  // Open MPI refuses a list to include beside a list to exclude.
  if (!some_line_starts_with("btl_tcp_if_", files) &&
      !environment_variable("OMPI_MCA_btl_tcp_if_exclude")) {
    set_unless_set("OMPI_MCA_btl_tcp_if_include", join(chosen, ","));
  }
  // UCX prefers RDMA where there is any, and a list of interfaces would shut that out.
  std::error_code ignored;
  if (std::filesystem::directory_iterator("/sys/class/infiniband", ignored) ==
      std::filesystem::directory_iterator()) {
    set_unless_set("UCX_NET_DEVICES", join(chosen, ","));
  }
  if (chosen.size() == 1) set_unless_set("FI_TCP_IFACE", chosen[0]);  // It takes no list.
}

}  // namespace hvd
