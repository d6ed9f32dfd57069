#pragma once

#include <memory>

#include "control/host.h"
#include "control/introduction.h"
#include "engine/negotiator.h"

namespace hvd {

// In a job on several hosts, a rank does not append to its host's channel. It sends its messages up
// to rank 0, which puts them in order, and they come back down through the channel.
class Uplink {
 public:
  virtual ~Uplink() = default;

  // Only the driving thread calls these three.
  virtual void send(std::string_view message) = 0;
  // Does whatever another thread would otherwise have to be woken for. It never blocks.
  virtual void lend_a_hand() {}
  // This rank has left the job or seen it fail, and sends no more.
  virtual void close() = 0;

  // After close(): returns once the other ranks no longer need this one.
  virtual void finish() {}
};

// Null for a job on one host.
std::unique_ptr<Uplink> make_uplink(Host& host, Links links,
                                    const std::vector<Members>& process_sets);

}  // namespace hvd
