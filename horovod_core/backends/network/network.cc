#include "backends/network/network.h"

#include <thread>

namespace hvd {
namespace {

// A transport often sees a connection break before the control messages name the failed rank. Those
// take one liveness check and two hops.
constexpr Duration kTimeToLearnCause = std::chrono::seconds(1);

}  // namespace

Network::Network(std::unique_ptr<Transport> transport, Host& host)
    : host_(host), transport_(std::move(transport)) {}

Network::~Network() {
  if (unfinished_ != 0) std::ignore = memory_.release();
}

GiveUp Network::give_up_with(Host& host) {
  return [&host] {
    host.check_liveness();
    return host.has_failed();
  };
}

std::byte* Network::memory(size_t bytes) {
  if (bytes > capacity_ || !memory_) {
    memory_ = allocate_buffer(bytes);
    capacity_ = bytes;
  }
  return memory_.get();
}

void Network::post(size_t batch, const Transfer& transfer) {
  if (transfer.size == 0) return;
  unfinished_ |= size_t{1} << batch;
  try {
    transport_->post(batch, transfer);
  } catch (const std::exception& error) {
    fail(error);
  }
}

void Network::finish(size_t batch) {
  if ((unfinished_ >> batch & 1) == 0) return;
  try {
    transport_->finish(batch);
  } catch (const std::exception& error) {
    fail(error);
  }
  unfinished_ &= ~(size_t{1} << batch);
  host_.note_progress();
}

void Network::rest() {
  try {
    transport_->rest();
  } catch (const std::exception& error) {
    fail(error);
  }
}

void Network::fail(const std::exception& error) {
  const GiveUp has_failed = give_up_with(host_);
  for (const auto deadline = Clock::now() + kTimeToLearnCause; !has_failed();) {
    if (Clock::now() >= deadline) throw Error(Status::peer_lost, error.what());
    std::this_thread::sleep_for(kPollInterval / 20);
  }
  throw Error(host_.failure());
}

}  // namespace hvd
