#include "engine/backend_choice.h"

#include <dlfcn.h>

#include "backends/hierarchy/hierarchy.h"
#include "backends/plugins.h"
#include "backends/shm/shm_backend.h"
#include "base/log.h"

namespace hvd {
namespace {

std::unique_ptr<Transport> connect_gloo(const Settings& settings, Controller& controller,
                                        Host& host, const std::vector<std::string>& address_toward,
                                        const InterruptCheck& interrupted) {
  const Topology& topology = host.topology();
  int awaited = kNobody;
  Deadline deadline{};
  const auto while_connecting = [&](int peer) {
    controller.check_ranks();
    if (host.has_failed()) {
      const Outcome cause = host.failure();
      throw Error(Outcome{cause.status, "init: " + cause.message, cause.culprit, cause.is_death});
    }
    if (std::exchange(awaited, peer) != peer) {
      deadline = {Clock::now() + settings.network_timeout + kReportDelay,
                  concat("Gloo to connect to ", topology.describe(peer),
                         " (the limit is HOROVOD_GLOO_TIMEOUT_SECONDS)"),
                  interrupted};
    }
    deadline.check();
  };
  GlooOptions options{
      .rank = topology.rank(),
      .address_toward = {},
      .timeout = settings.network_timeout,
      .allgather = [&](const std::string& info) { return controller.allgather(info); },
      .while_connecting = while_connecting,
      .give_up = Network::give_up_with(host)};
  for (int rank = 0; rank < topology.size(); ++rank) {
    options.address_toward.push_back(address_toward.at(topology.host_of(rank)));
  }
  const GlooPlugin& gloo = load_gloo();
  return naming_the_lost(controller, [&] { return gloo.connect(options); });
}

// Whether MPI is to carry the tensors. The engine's thread would call it, which a program that has
// started MPI itself may not have allowed for. All ranks call this, and get the same answer.
bool chooses_mpi(const Settings& settings, Controller& controller) {
  if (settings.cpu_operations == CpuOperations::gloo || controller.mpi() == nullptr) return false;
  const MpiThreads threads = controller.mpi()->threads();
  if (threads == MpiThreads::one_at_a_time && settings.mpi_threads) {
    log(LogLevel::warning, "MPI has only MPI_THREAD_SERIALIZED, and any thread may call it for a ",
        "collective; make no MPI call of your own while one is pending");
  }
  constexpr char kOneThread = '1';
  constexpr char kNoGloo = 'g';
  const std::vector<std::string> infos = controller.allgather(
      {threads == MpiThreads::one ? kOneThread : '-', why_not_built("gloo") ? kNoGloo : '-'});
  const auto first_with = [&](char mark) {
    return std::ranges::find_if(
        infos, [&](const auto& info) { return info.find(mark) != std::string::npos; });
  };
  const auto limited = first_with(kOneThread);
  if (limited == infos.end()) return true;
  const bool keeps_mpi =
      settings.cpu_operations == CpuOperations::mpi || first_with(kNoGloo) != infos.end();
  if (controller.rank() == 0) {
    log(LogLevel::warning, "rank ", limited - infos.begin(),
        " has started MPI for one thread only, ",
        keeps_mpi ? "but Horovod's thread will call it too, so MPI may crash"
                  : "so Gloo carries the tensors between hosts",
        "; a script that starts MPI should ask for MPI_THREAD_MULTIPLE, and MVAPICH2 gives that ",
        "only with MV2_ENABLE_AFFINITY=0");
  }
  return keeps_mpi;
}

}  // namespace

const GlooPlugin& load_gloo() {
  // LibTorch exports its own Gloo, which shadows ours in a C++ program or under RTLD_GLOBAL.
  // RTLD_DEEPBIND avoids that, but breaks AddressSanitizer, so it is used only then.
  const bool has_rival =
      dlsym(RTLD_DEFAULT, "_ZN4gloo9transport3tcp12CreateDeviceERKNS1_4attrE") != nullptr;
  return *static_cast<const GlooPlugin*>(open_plugin("gloo", has_rival));
}

std::unique_ptr<Backend> make_backend(const Settings& settings, Controller& controller, Host& host,
                                      const std::vector<std::string>& address_toward,
                                      const InterruptCheck& interrupted) {
  const Topology& topology = host.topology();
  const CpuKernels kernels(settings.cpu_kernels);
  const auto announce = [&](const auto&... parts) {
    log(LogLevel::info, topology.describe(topology.rank()), " of ", topology.size(), ": ", parts...,
        ", with ", kernels.name(), " kernels");
  };
  auto local = std::make_unique<ShmBackend>(host, kernels, settings.shm_chunk_bytes);
  if (!settings.forces_network() && topology.host_count() == 1) {
    announce("shared memory, since the job is on one host");
    return local;
  }
  if (settings.cpu_operations == CpuOperations::shm) {
    throw_invalid("init: HOROVOD_CPU_OPERATIONS is shm, but shared memory cannot reach from ",
                  topology.describe(0), " to ", topology.describe(topology.leader_of(1)),
                  "; unset it");
  }

  const bool gloo = !chooses_mpi(settings, controller);
  auto network = std::make_unique<NetworkBackend>(
      gloo ? connect_gloo(settings, controller, host, address_toward, interrupted)
           : controller.mpi()->make_transport(Network::give_up_with(host)),
      host, kernels, settings.network_chunk_bytes);
  if (settings.forces_network()) {
    announce(gloo ? "Gloo" : "MPI", " alone, since HOROVOD_CPU_OPERATIONS says so");
    return network;
  }
  announce("shared memory within each host and ", gloo ? "Gloo" : "MPI", " between the ",
           topology.host_count(), " hosts, since the ranks ",
           controller.mpi() == nullptr ? "did not meet through MPI"
           : gloo                      ? "have MPI for one thread only"
                                       : "met through MPI");
  return std::make_unique<HierarchicalBackend>(
      std::move(local), std::move(network), topology,
      HierarchicalBackend::Uses{settings.hierarchical_allreduce, settings.hierarchical_allgather});
}

}  // namespace hvd
