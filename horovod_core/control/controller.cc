#include "control/controller.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/settings.h"
#include "control/store_controller.h"

namespace hvd {
namespace {

class LoneController final : public Controller {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  std::vector<std::string> allgather(const std::string& card) override { return {card}; }
  void blame(int /*culprit*/) override {}
};

int whole_variable(const char* name, int least, int most) {
  const std::string text = environment_variable(name).value_or("");
  const double value = parse_number(text).value_or(-1);
  if (value < least || value > most || value != std::floor(value)) {
    throw_invalid(name, " is '", text, "'; it must be a whole number from ", least, " to ", most,
                  ", and horovodrun sets it");
  }
  return static_cast<int>(value);
}

// Several worlds of one would each train alone, and nothing would show it.
void refuse_other_launchers() {
  struct Sign {
    const char* size;
    const char* rank;
    const char* launcher;
  };
  constexpr auto kSigns = std::to_array<Sign>({
      {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "mpirun"},
      {"PMI_SIZE", "PMI_RANK", "mpiexec"},
      {"WORLD_SIZE", "RANK", "torchrun"},
      {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "srun"},
  });
  for (const Sign& sign : kSigns) {
    const std::string size = environment_variable(sign.size).value_or("1");
    if (environment_variable(sign.rank) && parse_number(size).value_or(1) > 1) {
      throw_invalid(
          sign.size, " is ", size, ", so ", sign.launcher, " started several ranks, ",
          "but this release joins only ranks that horovodrun starts; run `horovodrun -np ", size,
          " ...` instead");
    }
  }
}

std::vector<int> choose_world(std::span<const int> wanted, int rank, int size) {
  std::vector<int> world(wanted.begin(), wanted.end());
  if (world.empty()) {
    world.resize(static_cast<size_t>(size));
    std::iota(world.begin(), world.end(), 0);
    return world;
  }
  for (const int member : world) {
    if (member < 0 || member >= size || std::count(world.begin(), world.end(), member) > 1) {
      throw_invalid("init: comm is ", describe_list(world), "; it must list ranks from 0 to ",
                    size - 1, ", each at most once");
    }
  }
  if (std::find(world.begin(), world.end(), rank) == world.end()) {
    throw_invalid("init: comm is ", describe_list(world), ", which leaves out this rank, ", rank,
                  "; give each rank a list that has it, or do not call init() on this one");
  }
  return world;
}

}  // namespace

std::unique_ptr<Controller> make_controller(std::span<const int> world, Duration timeout,
                                            InterruptCheck interrupted) {
  constexpr int kMostRanks = 1 << 20;
  const auto address = environment_variable("HOROVOD_RENDEZVOUS");
  const bool launched = address || environment_variable("HOROVOD_SIZE");
  if (!launched) refuse_other_launchers();
  const int size = launched ? whole_variable("HOROVOD_SIZE", 1, kMostRanks) : 1;
  const int rank = address || size > 1 ? whole_variable("HOROVOD_RANK", 0, size - 1) : 0;
  std::vector<int> members = choose_world(world, rank, size);
  if (size == 1) return std::make_unique<LoneController>();

  const auto key = environment_variable("HOROVOD_SECRET_KEY");
  if (!address || !key) {
    throw_invalid("HOROVOD_SIZE is ", size, ", but ",
                  address ? "HOROVOD_SECRET_KEY" : "HOROVOD_RENDEZVOUS",
                  " is not set, so the other ranks cannot be found; start the job with horovodrun");
  }
  return std::make_unique<StoreController>(StoreTicket{*address, *key, rank}, std::move(members),
                                           timeout, std::move(interrupted));
}

}  // namespace hvd
