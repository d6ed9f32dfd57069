#include "engine/monitor.h"

#include "base/buffers.h"
#include "base/signals.h"

namespace hvd {

Monitor::Monitor(Host& host, Channel& channel, FlightRecorder& flight_recorder,
                 const Settings& settings)
    : host_(host), channel_(channel), flight_recorder_(flight_recorder), settings_(settings) {
  const SignalsBlocked blocked;
  thread_ = std::thread([this] { run_thread(); });
}

Monitor::~Monitor() {
  {
    const std::lock_guard lock(mutex_);
    ending_ = true;
  }
  ended_.notify_all();
  thread_.join();
}

void Monitor::run_thread() {
  pthread_setname_np(pthread_self(), "horovod-beat");
  const SpareBuffers spares;
  bool has_woken = false;
  std::unique_lock lock(mutex_);
  while (!ended_.wait_for(lock, kPollInterval, [this] { return ending_; })) {
    SpareBuffers::tick();
    flight_recorder_.beat();
    if (flight_recorder_.job_is_stopping()) host_.hurry();
    host_.beat();
    if (!host_.has_failed()) check_transfer();
    if (host_.has_failed() && !std::exchange(has_woken, true)) channel_.wake(host_.local_rank());
  }
}

// Every rank has agreed to a transfer and is alive, and yet a library or a link may be stuck.
void Monitor::check_transfer() {
  const uint64_t progress = host_.progress();
  if (!flight_recorder_.is_transferring() || std::exchange(progress_, progress) != progress) {
    transfer_ = StallWatch(host_);
    return;
  }
  // Delayed, so that a missed heartbeat, which names the cause, is reported first.
  transfer_.check(host_, settings_, kShortestSilence + kReportDelay, [this](int64_t seconds) {
    return concat("has moved no data for ", seconds, " s in ", flight_recorder_.read().transfer,
                  ", which every rank has submitted; a link or a rank is stuck");
  });
}

}  // namespace hvd
