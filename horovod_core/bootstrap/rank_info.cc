#include "bootstrap/rank_info.h"

#include <fstream>

#include "base/resources.h"
#include "base/wire.h"

namespace hvd {

RankInfo RankInfo::of_this_rank(const Settings& settings, const SharedSettings& shared,
                                const Placement& placement) {
  RankInfo info;
  info.host_name = settings.host_name;
  info.label = info.host_name == "localhost" ? machine_name() : info.host_name;
  if (!std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), info.machine)) {
    info.machine = info.host_name;
  }
  // With the rank, since clones of one running machine may draw the same random numbers.
  info.beacon = concat("horovod-beacon-", placement.rank, "-", random_word());
  info.placement = placement;
  // This fails only where there are more cores than a cpu_set_t holds, which is plenty.
  if (sched_getaffinity(0, sizeof(info.cores), &info.cores) != 0) {
    std::memset(&info.cores, 0xff, sizeof(info.cores));
  }
  for (const auto& setting : shared) info.shared.push_back(setting.second);
  return info;
}

// The version and the host stay in front, so that any two versions can read them.
std::string RankInfo::encode() const {
  std::string bytes;
  WireWriter writer(bytes);
  writer.text(HOROVOD_VERSION);
  for (const std::string& text : {host_name, label, machine, beacon}) writer.text(text);
  writer.value(placement);
  writer.value(cores);
  for (const std::string& setting : shared) writer.text(setting);
  return bytes;
}

RankInfo RankInfo::decode(std::string_view bytes) {
  WireReader reader(bytes);
  const std::string_view version = reader.text();
  RankInfo info;
  info.host_name = reader.text();
  if (version != HOROVOD_VERSION) {
    throw_invalid("init: ", info.host_name, " has horovod-ng ", version, ", and this host has ",
                  HOROVOD_VERSION, "; install the same version on every host");
  }
  info.label = reader.text();
  info.machine = reader.text();
  info.beacon = reader.text();
  info.placement = reader.value<Placement>();
  info.cores = reader.value<cpu_set_t>();
  while (!reader.at_end()) info.shared.emplace_back(reader.text());
  return info;
}

}  // namespace hvd
