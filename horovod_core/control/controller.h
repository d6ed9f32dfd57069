#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/waiting.h"

namespace hvd {

// Called now and then by a thread that waits. True ends the wait with Status::interrupted.
using InterruptCheck = std::function<bool()>;

// Tells a rank who it is, and introduces the ranks to one another. Negotiation and liveness do not
// go through it. One thread calls allgather(); any may call blame().
class Controller {
 public:
  virtual ~Controller() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  // Every rank's `card`, by rank. Throws, naming the ranks, if some never bring theirs.
  virtual std::vector<std::string> allgather(const std::string& card) = 0;

  // Tells whoever started the job that this rank is failing because of `culprit`. Never throws.
  virtual void blame(int culprit) = 0;
};

// The controller for the way in which this process was started. `world` lists the launched ranks
// that take part, or is empty for all of them.
std::unique_ptr<Controller> make_controller(std::span<const int> world, Duration timeout,
                                            InterruptCheck interrupted);

}  // namespace hvd
