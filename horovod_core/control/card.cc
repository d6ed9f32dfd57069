#include "control/card.h"

#include <fstream>

#include "base/resources.h"
#include "base/wire.h"

namespace hvd {

Card Card::of_this_rank(const Settings& settings, const Terms& terms, const Placement& placement) {
  Card card;
  card.host_name = settings.host_name;
  card.label = card.host_name == "localhost" ? machine_name() : card.host_name;
  if (!std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), card.machine)) {
    card.machine = card.host_name;
  }
  // With the rank, since clones of one running machine may draw the same random numbers.
  card.beacon = concat("horovod-beacon-", placement.rank, "-", random_word());
  card.placement = placement;
  // This fails only where there are more cores than a cpu_set_t holds, which is plenty.
  if (sched_getaffinity(0, sizeof(card.cores), &card.cores) != 0) {
    std::memset(&card.cores, 0xff, sizeof(card.cores));
  }
  for (const auto& term : terms) card.terms.push_back(term.second);
  return card;
}

// The version and the host stay in front, so that any two versions can read them.
std::string Card::encode() const {
  std::string bytes;
  WireWriter writer(bytes);
  writer.text(HOROVOD_VERSION);
  for (const std::string& text : {host_name, label, machine, beacon}) writer.text(text);
  writer.value(placement);
  writer.value(cores);
  for (const std::string& term : terms) writer.text(term);
  return bytes;
}

Card Card::decode(std::string_view bytes) {
  WireReader reader(bytes);
  const std::string_view version = reader.text();
  Card card;
  card.host_name = reader.text();
  if (version != HOROVOD_VERSION) {
    throw_invalid("init: ", card.host_name, " has horovod-ng ", version, ", and this host has ",
                  HOROVOD_VERSION, "; install the same version on every host");
  }
  card.label = reader.text();
  card.machine = reader.text();
  card.beacon = reader.text();
  card.placement = reader.value<Placement>();
  card.cores = reader.value<cpu_set_t>();
  while (!reader.at_end()) card.terms.emplace_back(reader.text());
  return card;
}

}  // namespace hvd
