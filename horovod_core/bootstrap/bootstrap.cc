#include "bootstrap/bootstrap.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/error.h"
#include "base/hmac.h"
#include "base/log.h"
#include "bootstrap/place.h"
#include "net/local_socket.h"
#include "net/tcp.h"

namespace hvd {
namespace {

// What each host's leader publishes, once the ranks know their hosts.
struct LeaderInfo {
  std::string socket_name;  // Where its neighbours get the memory file.
  std::string secret;
  std::string endpoints;  // Where other leaders reach it.

  [[nodiscard]] std::string encode() const {
    return concat(socket_name, " ", secret, " ", endpoints);
  }

  static LeaderInfo decode(std::string_view text) {
    auto words = split(text, ' ');
    words.resize(3);
    return {std::string(words[0]), std::string(words[1]), std::string(words[2])};
  }
};

// Images keep these from Horovod's build, so hosts may differ without anyone having meant it.
bool is_build_variable(std::string_view name) {
  return name == "HOROVOD_CPU_OPERATIONS" || name == "HOROVOD_GPU_OPERATIONS";
}

std::map<std::string, std::string> agree(const SharedSettings& shared,
                                         const std::vector<RankInfo>& infos, bool is_first) {
  std::map<std::string, std::string> agreed;
  for (size_t setting = 0; setting < shared.size(); ++setting) {
    const std::string& name = shared[setting].first;
    std::map<std::string, std::vector<int>> holders;
    for (size_t rank = 0; rank < infos.size(); ++rank) {
      holders[infos[rank].shared.at(setting)].push_back(static_cast<int>(rank));
    }
    const bool is_partial = holders.erase("") != 0;
    if (holders.empty()) continue;
    std::string who;
    for (const auto& [value, ranks] : holders) {
      who += concat(who.empty() ? "" : ", ", value, " on ", describe_ranks(ranks));
    }
    const bool conflicts = holders.size() > 1;
    if (conflicts && !is_build_variable(name)) {
      throw_invalid("init: ", name, " is ", who, "; it must be the same on every rank");
    }
    agreed[name] = conflicts ? "auto" : holders.begin()->first;
    if (is_first && (conflicts || is_partial)) {
      log(conflicts ? LogLevel::warning : LogLevel::info, name, " is ", who,
          ", so every rank takes it as ", agreed[name]);
    }
  }
  return agreed;
}

// For each rank, the first rank that shares its network namespace. A machine's boot id and a
// namespace's number cannot tell that: clones of one machine have both in common.
std::vector<std::string> find_networks(Controller& controller, const std::vector<RankInfo>& infos) {
  const RankInfo& mine = infos.at(static_cast<size_t>(controller.rank()));
  const auto first = std::ranges::find_if(infos, [&](const RankInfo& info) {
    return info.machine == mine.machine && reaches_beacon(info.beacon);
  });
  return controller.allgather(concat(first - infos.begin()));
}

// The launcher's numbers hold only for its own world, and not for one that init() has cut from it.
hvd_place place_of(const Topology& topology, const std::vector<RankInfo>& infos,
                   const Launch& launch) {
  std::vector<NodeFacts> ranks;
  for (const RankInfo& info : infos) {
    if (std::cmp_not_equal(info.placement.rank, ranks.size())) return topology.place();
    ranks.push_back({info.placement, info.machine});
  }
  return launch.size == topology.size() ? launchers_place(topology, ranks) : topology.place();
}

bool outnumber_cores(const std::vector<RankInfo>& infos, const std::string& machine) {
  cpu_set_t all{};
  int ranks = 0;
  for (const RankInfo& info : infos) {
    if (info.machine != machine) continue;
    CPU_OR(&all, &all, &info.cores);
    ++ranks;
  }
  return ranks > CPU_COUNT(&all);
}

// One rank's part in making the connections, once the ranks know where they all are.
class Connector {
 public:
  Connector(Controller& controller, const Settings& settings, const InterruptCheck& interrupted,
            Bootstrap& result)
      : controller_(controller),
        settings_(settings),
        interrupted_(interrupted),
        result_(result),
        topology_(result.topology) {}

  void lead(bool one_network) {
    LeaderInfo mine{concat("horovod-memory-", random_word()), random_secret(), ""};
    std::optional<Socket> local_listener;
    if (topology_.neighbours().size() > 1) local_listener = listen_locally(mine.socket_name);
    // Ranks that share one network stack need not be open to any other.
    own_ = one_network ? loopback_address() : own_addresses(settings_.interfaces);
    std::optional<AuthListener> listener;
    if (topology_.host_count() > 1) {
      mine.endpoints = listener.emplace(own_, key_for(mine)).endpoints();
    }
    exchange(mine.encode());

    result_.address_toward.assign(topology_.host_count(), own_.front().address.host());
    if (listener) connect_leaders(*listener);
    // Unlike a file in /dev/shm, this has no size limit and no name to leave behind.
    result_.host_memory = FileDescriptor(memfd_create("horovod", MFD_CLOEXEC));
    if (!result_.host_memory) throw_errno("init: cannot create shared memory with memfd_create");
    if (local_listener) serve_neighbours(*local_listener, mine.secret);
  }

  void follow() {
    exchange("");
    const int leader = topology_.leader_of(topology_.own_host());
    const LeaderInfo leader_info = info_of(leader);
    const Deadline deadline =
        within(settings_.start_timeout, concat("rank ", leader, " to share its memory, in init()"));
    Socket socket = connect_locally(leader_info.socket_name);
    socket.send({leader_info.secret, concat(topology_.rank())}, deadline);
    result_.address_toward = socket.receive(deadline);
    result_.host_memory = receive_file(socket, deadline);
    result_.timeline_links.emplace(leader, Socket(receive_file(socket, deadline)));
    if (topology_.host_count() > 1) result_.links.emplace(leader, std::move(socket));
  }

 private:
  void exchange(const std::string& leader_info) {
    leader_infos_ = controller_.allgather(leader_info);
    for (size_t host = 0; host < topology_.host_count(); ++host) {
      result_.endpoints.push_back(info_of(topology_.leader_of(host)).endpoints);
    }
    // Short enough for any reader of JSON.
    result_.world = std::hash<std::string>()(info_of(0).socket_name) >> 24;
  }

  [[nodiscard]] Deadline within(Duration timeout, std::string waiting_for) const {
    return {Clock::now() + timeout, std::move(waiting_for), [this] {
              controller_.check_ranks();
              return interrupted_ && interrupted_();
            }};
  }

  [[nodiscard]] LeaderInfo info_of(int leader) const {
    return LeaderInfo::decode(leader_infos_.at(static_cast<size_t>(leader)));
  }

  [[nodiscard]] std::string key_for(const LeaderInfo& leader_info) const {
    return leader_info.secret + controller_.key();
  }

  // Each leader connects to those before it, and then accepts those after it. A client's greeting
  // is its rank, negated for the timeline's connection to rank 0.
  void connect_leaders(AuthListener& listener) {
    const size_t me = topology_.own_host();
    if (me > 0) result_.timeline_links.emplace(0, call(0, -topology_.rank()));
    for (size_t host = 0; host < me; ++host) {
      keep(host, call(topology_.leader_of(host), topology_.rank()));
    }
    std::vector<int> awaited;
    for (size_t host = me + 1; host < topology_.host_count(); ++host) {
      awaited.push_back(topology_.leader_of(host));
      if (me == 0) awaited.push_back(-awaited.back());
    }
    while (!awaited.empty()) {
      AuthListener::Client client = accept(listener, std::abs(awaited.front()));
      const auto rank = static_cast<int>(parse_number(client.greeting).value_or(0));
      if (std::erase(awaited, rank) == 0) continue;
      if (rank > 0) {
        keep(topology_.host_of(rank), std::move(client.socket));
      } else {
        result_.timeline_links.emplace(-rank, std::move(client.socket));
      }
    }
    // Within this host, reuse an address that is known to work.
    result_.address_toward[me] = result_.address_toward[me == 0 ? 1 : 0];
  }

  [[nodiscard]] Socket call(int leader, int greeting) const {
    const LeaderInfo leader_info = info_of(leader);
    try {
      return dial(leader_info.endpoints, own_, key_for(leader_info), concat(greeting),
                  within(settings_.network_timeout, topology_.describe(leader)));
    } catch (const Unreachable& error) {
      const std::string symptom = concat(topology_.describe(topology_.rank()), " ", error.what());
      if (error.status() == Status::timed_out) {
        throw Error(error.status(), concat("init: ", topology_.describe(leader),
                                           " is frozen, or waits for another host: ", symptom));
      }
      throw Error(error.status(),
                  concat("init: ", symptom,
                         "; the hosts must accept TCP connections from one another on any port"));
    }
  }

  // It waits twice as long as call(): a client that gives up knows more about why, so it reports
  // first.
  [[nodiscard]] AuthListener::Client accept(AuthListener& listener, int leader) const {
    const Deadline deadline =
        within(2 * settings_.network_timeout, "it to connect to " + listener.endpoints());
    try {
      return listener.accept(deadline);
    } catch (const Error& error) {
      if (error.status() != Status::timed_out || Clock::now() < deadline.expiry) throw;
      throw Error(error.status(), concat("init: ", topology_.describe(leader),
                                         " is frozen or cut off: ", error.what()));
    }
  }

  void keep(size_t host, Socket socket) {
    const int leader = topology_.leader_of(host);
    result_.address_toward[host] = IpAddress::of_own_end(socket.descriptor()).host();
    log(host == 0 ? LogLevel::info : LogLevel::debug, topology_.describe(topology_.rank()),
        " reaches ", topology_.describe(leader), " from ", result_.address_toward[host]);
    result_.links.emplace(leader, std::move(socket));
  }

  void serve_neighbours(const Socket& listener, const std::string& secret) {
    // A rank shows the secret as soon as it has connected. A stranger may not keep the others
    // waiting.
    constexpr Duration kTimeToShowSecret = std::chrono::seconds(5);
    constexpr size_t kLargestRequest = 256;
    const Deadline deadline =
        within(settings_.start_timeout, "the ranks of this host to fetch its memory, in init()");
    for (size_t left = topology_.neighbours().size() - 1; left > 0;) {
      Socket client = accept_locally(listener, deadline);
      Frame request;
      try {
        request = client.receive(within(kTimeToShowSecret, "a secret"), kLargestRequest);
      } catch (const Error& error) {
        if (error.status() == Status::interrupted) throw;
      }
      if (request.size() != 2 || !same_secret(request[0], secret)) continue;
      client.send(result_.address_toward, deadline);
      send_file(client, result_.host_memory, deadline);
      const int rank = std::stoi(request[1]);
      auto [ours, theirs] = local_pair();
      send_file(client, theirs, deadline);
      result_.timeline_links.emplace(rank, Socket(std::move(ours)));
      if (topology_.host_count() > 1) result_.links.emplace(rank, std::move(client));
      --left;
    }
  }

  Controller& controller_;
  const Settings& settings_;
  const InterruptCheck& interrupted_;
  Bootstrap& result_;
  const Topology& topology_;
  std::vector<OwnAddress> own_;
  std::vector<std::string> leader_infos_;
};

}  // namespace

Bootstrap run_bootstrap(Controller& controller, const SharedSettings& shared,
                        const Settings& settings, const InterruptCheck& interrupted,
                        const Launch& launch) {
  const RankInfo mine = RankInfo::of_this_rank(settings, shared, launch.placement);
  const FileDescriptor beacon = open_beacon(mine.beacon);
  std::vector<RankInfo> infos;
  for (const std::string& bytes : controller.allgather(mine.encode())) {
    infos.push_back(RankInfo::decode(bytes));
  }
  auto agreed = agree(shared, infos, controller.rank() == 0);
  const std::vector<std::string> networks = find_networks(controller, infos);
  std::vector<Topology::Location> locations;
  locations.reserve(infos.size());
  for (const RankInfo& info : infos) {
    locations.push_back({info.label, concat(info.host_name, " ", networks.at(locations.size()))});
  }

  const Topology topology(controller.rank(), locations);
  Bootstrap result{.topology = topology,
                   .place = place_of(topology, infos, launch),
                   .agreed = std::move(agreed),
                   .host_memory = FileDescriptor(),
                   .cores_are_shared = outnumber_cores(infos, mine.machine),
                   .links = {},
                   .timeline_links = {},
                   .address_toward = {},
                   .endpoints = {},
                   .world = 0};
  Connector connector(controller, settings, interrupted, result);
  const bool one_network = std::ranges::count(networks, networks[0]) == std::ssize(networks);
  naming_the_lost(controller,
                  [&] { topology.leads() ? connector.lead(one_network) : connector.follow(); });
  return result;
}

}  // namespace hvd
