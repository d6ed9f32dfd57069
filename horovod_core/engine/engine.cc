#include "engine/engine.h"

#include <pthread.h>

#include "backends/choice.h"
#include "base/signals.h"
#include "engine/request.h"
#include "engine/stall.h"
#include "trace/log.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

// About what it costs to sleep and be woken, so spinning this long at most doubles the cost.
constexpr Duration kSpinBudget = 60us;

// Between hosts, an answer takes at least a round trip to rank 0.
constexpr Duration kNetworkSpinBudget = 300us;

// Ranks end a backward pass within a millisecond or two of one another. An early one that slept
// would make the late one wait for it to wake, at every step.
constexpr Duration kYieldingSpinBudget = 2ms;

// Requests are held back until none has come for this long, so that a run of them is fused...
constexpr Duration kLinger = 800us;
// ...but a run that goes on must not keep its first requests waiting.
constexpr Duration kLongestHold = 10ms;

constexpr int kPollsThatMakeAWait = 5;

// Of the reason for which a rank fails, the others are told the first line, up to this length.
constexpr size_t kLongestReason = 400;

// Whether this thread has submitted a yielding request, and so is one that trains.
thread_local bool this_thread_yields = false;

// The cores that the engine's thread may use, if the settings name one.
std::optional<cpu_set_t> choose_core(const Settings& settings, const hvd_place& place) {
  const std::vector<int>& cores = settings.thread_cores;
  if (cores.empty()) return std::nullopt;
  if (std::cmp_less(cores.size(), place.local_size)) {
    throw_invalid("init: HOROVOD_THREAD_AFFINITY is ", describe_list(cores), ", and this host has ",
                  place.local_size, " ranks; give a core for each");
  }
  cpu_set_t core{};
  CPU_SET(static_cast<size_t>(cores[static_cast<size_t>(place.local_rank)]), &core);
  return core;
}

Host::Tolerance tolerance_of(const Settings& settings) {
  return {settings.silence_limit(), settings.stall_shutdown < settings.network_timeout
                                        ? "of HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"
                                        : "of HOROVOD_GLOO_TIMEOUT_SECONDS"};
}

}  // namespace

Engine::Engine(const Settings& settings, std::unique_ptr<Controller> controller,
               Introduction introduction, const std::vector<Members>& process_sets,
               InterruptCheck interrupted)
    : settings_(settings),
      interrupted_(std::move(interrupted)),
      controller_(std::move(controller)),
      rank_(controller_->rank()),
      address_toward_(std::move(introduction.address_toward)),
      shared_host_(std::make_shared<Host>(std::move(introduction.host_memory),
                                          std::move(introduction.topology),
                                          introduction.cores_are_shared, tolerance_of(settings))),
      host_(*shared_host_),
      channel_(host_),
      recorder_(host_.topology(), std::move(introduction.timeline_links), introduction.world),
      monitor_(host_, channel_, recorder_.journal(), settings_),
      negotiator_(process_sets, &host_.topology()),
      gpu_(host_, settings),
      executor_(rank_, process_sets,
                make_backend(settings, *controller_, host_, address_toward_, interrupted_), gpu_,
                recorder_, settings),
      // Between hosts, values would keep the ranks' announcements from being merged.
      ledger_(rank_, process_sets,
              host_.topology().host_count() == 1 && settings.cpu_operations < CpuOperations::gloo) {
  const auto core = choose_core(settings, introduction.place);
  if (rank_ == 0 && !settings.timeline.empty()) {
    recorder_.timeline().start(settings.timeline, settings.marks_cycles,
                               settings.continues_timeline);
  }
  // After this, every rank holds its lock, so a death cannot go unseen.
  controller_->allgather("");
  uplink_ = make_uplink(shared_host_, std::move(introduction.links), process_sets);
  const SignalsBlocked blocked;
  thread_ = std::thread([this] { run_thread(); });
  if (core && pthread_setaffinity_np(thread_.native_handle(), sizeof(*core), &*core) != 0) {
    log(LogLevel::warning, "HOROVOD_THREAD_AFFINITY gives rank ", rank_,
        " a core that it may not use, so its thread is not pinned");
  }
}

Engine::~Engine() {
  shut_down();
  thread_.join();
}

// ---- Callers ----

void Engine::check_open(const std::function<std::string()>& name) {
  if (!refusal_) return;
  blame(*refusal_);
  throw Error(refusal_->status, concat(name(), ": ", refusal_->message), refusal_->culprit);
}

// For a cause from which this rank cannot recover. Its own shutdown is none.
void Engine::blame(const Outcome& cause) {
  if (cause.status != Status::peer_lost && !host_.has_failed()) return;
  if (!loss_) loss_ = cause;
  controller_->blame(cause);
  recorder_.show_failure();
}

void Engine::check_job() {
  const Lock lock(mutex_);
  if (host_.has_failed()) blame(host_.failure());
  if (loss_) throw Error(*loss_);
}

void Engine::summon() {
  summoned_.store(true, std::memory_order_relaxed);
  channel_.engine_bell().ring();
}

// Has the outbox sent by whoever drives now or next.
void Engine::send_soon() {
  if (!ledger_.has_outbox()) return;
  must_send_.store(true, std::memory_order_relaxed);
  if (driving_.load(std::memory_order_relaxed)) channel_.caller_bell().ring();
}

void Engine::submit(const hvd_request& request, const std::shared_ptr<Operation>& operation) {
  receive_request(request, *operation);
  const Lock lock(mutex_);
  check_open([&] { return describe(request); });
  ledger_.submit(request, operation);
  recorder_.submitted(*operation);
  operation->is_in_graph = (request.flags & HVD_IN_GRAPH) != 0;
  if (polled_) ledger_.declare_blocked(*std::exchange(polled_, nullptr), false);
  if ((request.flags & HVD_YIELDING) != 0) this_thread_yields = operation->yields = true;
  if ((request.flags & HVD_WAIT_FOLLOWS) != 0) return;
  if ((request.flags & HVD_URGENT) != 0) {
    send_soon();
    return summon();
  }
  fresh_requests_ = true;
  if (!std::exchange(lingering_, true)) summon();
}

int Engine::change_membership(Collective collective, std::span<const int> argument,
                              uint16_t flags) {
  const auto operation = std::make_shared<Operation>();
  {
    const Lock lock(mutex_);
    check_open([&] { return std::string(name_of(collective)); });
    ledger_.submit_membership(collective, argument, flags, operation);
    recorder_.submitted(*operation);
  }
  wait(*operation);
  if (operation->outcome.status != Status::ok) throw Error(operation->outcome);
  return operation->value;
}

// Drives, or lets another thread do so, until done(); by spinning, or else by sleeping.
template <typename Done>
void Engine::wait_briefly(Lock& lock, const Done& done, Duration spin, Duration timeout) {
  send_soon();
  if (driving_.load(std::memory_order_relaxed)) {
    if (timeout > Duration::zero()) changed_.wait_for(lock, timeout);
    return;
  }
  driving_.store(true, std::memory_order_relaxed);
  lock.unlock();
  channel_.set_caller_present(true);
  drive_until(done, spin, timeout);
  channel_.set_caller_present(false);
  lock.lock();
  release_drive();
  // Whatever rang while we drove has not woken the engine's thread.
  if (must_send_.load(std::memory_order_relaxed) || channel_.is_backed_up() ||
      (ledger_.pending_count() > 0 && has_work())) {
    summon();
  }
}

void Engine::release_drive() {
  driving_.store(false, std::memory_order_relaxed);
  changed_.notify_all();
}

void Engine::wait(Operation& operation) {
  const auto done = [&] { return operation.is_done(); };
  Lock lock(mutex_);
  const bool spins_long = operation.yields && !host_.cores().are_shared();
  const Duration spin = uplink_ ? kNetworkSpinBudget : kSpinBudget;
  if (!done()) wait_briefly(lock, done, spins_long ? kYieldingSpinBudget : spin, {});
  if (!done()) {
    const auto start = Clock::now();
    auto next_check = start + kPatrolInterval;
    const bool trains = this_thread_yields || std::this_thread::get_id() == initial_thread_;
    while (!done()) {
      const auto now = Clock::now();
      if (trains || now - start >= kSideWaitGrace) ledger_.declare_blocked(operation, true);
      if (now < next_check) {
        wait_briefly(lock, done, {}, next_check - now);
        continue;
      }
      next_check = now + kPatrolInterval;
      lock.unlock();
      const bool stop = interrupted_ && interrupted_();
      lock.lock();
      if (!stop) continue;
      ledger_.declare_blocked(operation, false);
      send_soon();
      summon();
      throw Error(Status::interrupted,
                  describe(operation.collective, operation.key) + ": the wait was interrupted");
    }
  }
  ledger_.free_names();
}

void Engine::wait_for_gpu(const Operation& operation, const Engine* engine) {
  auto next_check = Clock::now() + kPatrolInterval;
  const auto watch = [&] {
    if (engine == nullptr || !engine->interrupted_ || Clock::now() < next_check) return;
    next_check = Clock::now() + kPatrolInterval;
    if (!engine->interrupted_()) return;
    throw Error(Status::interrupted,
                describe(operation.collective, operation.key) + ": the wait was interrupted");
  };
  poll_until([&] { return operation.gpu->has_landed(); }, watch);
}

bool Engine::poll(const std::shared_ptr<Operation>& operation) {
  const Lock lock(mutex_);
  ledger_.free_names();
  if (operation->is_done()) return true;
  if (!polled_ || polled_->is_done()) {
    polled_ = operation;
    polled_since_ = Clock::now();
    polls_ = 0;
  } else if (++polls_ >= kPollsThatMakeAWait && Clock::now() - polled_since_ >= kSideWaitGrace) {
    ledger_.declare_blocked(*polled_, true);
  }
  if (ledger_.has_outbox()) {
    send_soon();
    summon();
  }
  return false;
}

bool Engine::notify(Operation& operation, Listener listener) {
  const Lock lock(mutex_);
  if (!operation.is_done()) operation.listener = listener;
  return !operation.is_done();
}

void Engine::limit_time(Operation& operation, Duration limit) {
  const Lock lock(mutex_);
  const Duration now = host_.running_time();
  if (limit < operation.deadline - now) operation.deadline = now + limit;
}

std::string Engine::address_for(int rank) const {
  const Topology& topology = host_.topology();
  return topology.host_count() == 1 ? "127.0.0.1" : address_toward_.at(topology.host_of(rank));
}

Members Engine::members_of(int process_set) {
  const Lock lock(mutex_);
  return ledger_.members_of(process_set);
}

void Engine::start_timeline(const std::string& path, bool marks_cycles) {
  if (rank_ == 0) recorder_.timeline().start(path, marks_cycles, false);
}

void Engine::stop_timeline() {
  if (rank_ == 0) recorder_.timeline().stop();
}

void Engine::shut_down(std::string_view reason) {
  const std::string_view brief = reason.substr(0, std::min(reason.find('\n'), kLongestReason));
  Lock lock(mutex_);
  // A script may have caught a mismatch, and then failed for another reason.
  if (const auto mismatch = std::exchange(mismatch_, std::nullopt);
      mismatch && (reason.empty() || reason.find(mismatch->message) != std::string_view::npos)) {
    controller_->blame(*mismatch);
  }
  if (!reason.empty()) {
    controller_->confess(brief);
    recorder_.show_failure();
  }
  if (!refusal_) {
    refusal_ = {Status::system_error, "this rank has shut down"};
    ledger_.declare_leaving(brief);
  }
  // Operations that were decided before our leaving have peers in them, so they are carried out.
  const auto closed = [&] { return closed_.load(std::memory_order_relaxed); };
  while (!closed()) wait_briefly(lock, closed, {}, kPatrolInterval);
  lock.unlock();
  recorder_.timeline().finish();
  if (uplink_) uplink_->finish();
}

// ---- Driving ----

bool Engine::has_work() const {
  return !closed_.load(std::memory_order_relaxed) && (must_send_.load(std::memory_order_relaxed) ||
                                                      channel_.has_message() || host_.has_failed());
}

template <typename Done>
void Engine::drive_until(const Done& done, Duration spin, Duration timeout) {
  const auto ready = [this] { return has_work(); };
  const auto work = [&] {
    while ((!done() || channel_.awaits_echo()) && step()) {
    }
    return done();
  };
  if (work()) return;
  if (timeout == Duration::zero()) {
    // Messages that do not concern us must not keep us spinning for ever.
    const auto ready_with_help = [this] {
      uplink_->lend_a_hand();
      return has_work();
    };
    for (int round = 0; round < 2 * host_.local_size(); ++round) {
      const bool is_ready =
          uplink_ ? spin_until(ready_with_help, spin, true) : host_.cores().spin_until(ready, spin);
      if (!is_ready || work()) return;
    }
    return;
  }
  const auto deadline = Clock::now() + timeout;
  for (auto now = Clock::now(); now < deadline; now = Clock::now()) {
    channel_.caller_bell().sleep_unless(ready, channel_.is_backed_up() ? kLinger : deadline - now);
    patrol();
    if (work()) return;
  }
}

// Does one piece of work. Returns false if there was none.
bool Engine::step() {
  if (closed_.load(std::memory_order_relaxed)) return false;
  try {
    // Read first: a peer may announce something, or do its part of it, and only then die.
    const bool failed = host_.has_failed();
    if (exchange()) return true;
    if (!failed) return false;
    close(host_.failure());
  } catch (const std::exception& error) {
    close(fail_job(error));
  }
  return false;
}

// The others may be waiting for us in the middle of a transfer, so the whole job fails.
Outcome Engine::fail_job(const std::exception& error) {
  host_.fail_here(error);
  return host_.failure();
}

bool Engine::exchange() {
  if (must_send_.load(std::memory_order_relaxed)) {
    {
      const Lock lock(mutex_);
      must_send_.store(false, std::memory_order_relaxed);
      ledger_.take_outbox(sending_);
    }
    uplink_ ? uplink_->send(sending_) : channel_.send(sending_);
  }
  channel_.flush();

  const auto message = channel_.receive();
  if (!message) {
    if (!channel_.awaits_echo() || host_.has_failed()) return false;
    // A peer is still writing the record before ours. We stay, as ours may have ranks to wake.
    const auto written = [this] { return channel_.has_message(); };
    if (!host_.cores().spin_until(written, kSpinBudget)) {
      channel_.caller_bell().sleep_unless(written, kLinger);
      host_.patrol();
    }
    return true;
  }
  decisions_.clear();
  // On one host a rank's seat in the channel is its rank. A relay's message names its senders.
  const int sender = uplink_ ? kNobody : message->sender;
  negotiator_.apply(sender, message->bytes, decisions_);
  if (!decisions_.empty()) carry_out(sender);
  if (negotiator_.has_left(rank_)) close(why_left());
  return true;
}

Outcome Engine::why_left() {
  const Lock lock(mutex_);
  if (refusal_) return *refusal_;
  // A relay has ended, and taken this rank with it.
  const int leader = host_.topology().neighbours().front();
  const std::string consequence =
      concat("; no process set can go on, since rank ", negotiator_.has_left(0) ? 0 : leader,
             " passed this rank's messages between hosts");
  Outcome cause = negotiator_.first_leaving();
  if (negotiator_.process_sets().size() > 1) cause.message += consequence;
  return cause;
}

void Engine::carry_out(int sender) {
  RankSet involved;
  for (const Decision& decision : decisions_) {
    involved.insert(decision.senders);
    if (!decision.joined.empty()) involved.insert(decision.joined);
  }
  // The rank whose message decides something wakes those that it concerns, and nobody else.
  for (int other = 0; sender == rank_ && other < host_.local_size(); ++other) {
    if (other != rank_ && involved.contains(other)) channel_.wake_if_behind(other);
  }
  if (!involved.contains(rank_)) return;

  operations_.clear();
  Lock lock(mutex_);
  for (const Decision& decision : decisions_) {
    operations_.push_back(decision.senders.contains(rank_) ? &ledger_.find(decision.key) : nullptr);
  }
  lock.unlock();
  recorder_.decided();
  executor_.run(decisions_, operations_);
  recorder_.carried_out(decisions_, operations_);
  lock.lock();
  mismatch_.reset();
  for (size_t i = 0; i < decisions_.size(); ++i) {
    const Outcome& outcome = decisions_[i].outcome;
    if (operations_[i] == nullptr) continue;
    if (outcome.status == Status::peer_lost) blame(outcome);
    if (outcome.status == Status::mismatch && !mismatch_) mismatch_ = outcome;
    ledger_.settle(decisions_[i], operations_[i]);
  }
  recorder_.set_idle(ledger_.pending_count() == 0);
  changed_.notify_all();
  if (gpu_.is_busy() && !std::exchange(watches_gpu_, true)) summon();
}

void Engine::patrol() {
  const auto now = Clock::now();
  if (now < next_patrol_ || closed_.load(std::memory_order_relaxed)) return;
  next_patrol_ = now + kPatrolInterval / 2;
  host_.patrol();
  try {
    gpu_.patrol();
  } catch (const std::exception& error) {
    fail_job(error);
  }
  const Lock lock(mutex_);
  // The rest reads each pending operation under the lock, which must not crowd out the work on
  // them. A job that is being stopped, though, must know which were there before.
  const Duration pause = 10us * static_cast<int64_t>(ledger_.pending_count());
  if (now - stalls_checked_ < std::min<Duration>(pause, 500ms) && !host_.hurried_since()) return;
  stalls_checked_ = now;
  const bool had_outbox = ledger_.has_outbox();
  if (const auto verdict = check_stalls(ledger_, negotiator_, host_, settings_))
    host_.fail(*verdict);
  if (!had_outbox) send_soon();
  recorder_.journal().set_waits(describe_waits(ledger_, negotiator_, host_));
}

void Engine::close(const Outcome& cause) {
  gpu_.close();  // While this rank's death would still be seen: the others' kernels need its own.
  channel_.leave();
  uplink_ ? uplink_->close() : host_.leave();
  for (int seat = 0; host_.has_failed() && seat < host_.local_size(); ++seat) channel_.wake(seat);
  const Lock lock(mutex_);
  recorder_.journal().set_waits(describe_waits(ledger_, negotiator_, host_));
  recorder_.journal().set_state(host_.has_failed() ? Journal::State::failed : Journal::State::left);
  if (host_.has_failed() || ledger_.pending_count() > 0) blame(cause);
  if (host_.has_failed() && cause.culprit != kNobody) controller_->note_loss();
  if (!refusal_) refusal_ = cause;
  ledger_.for_each_pending([&](Operation& operation) { recorder_.abandoned(operation, cause); });
  recorder_.timeline().set_idle(true);
  ledger_.fail_all(cause);
  must_send_.store(false, std::memory_order_relaxed);
  closed_.store(true, std::memory_order_relaxed);
  changed_.notify_all();
  summon();
}

void Engine::run_thread() {
  pthread_setname_np(pthread_self(), "horovod");
  Clock::time_point held_since;
  bool was_holding = false;
  Lock lock(mutex_);
  while (!closed_.load(std::memory_order_relaxed)) {
    summoned_.store(false, std::memory_order_relaxed);
    const auto now = Clock::now();
    const bool fresh = std::exchange(fresh_requests_, false);
    if (!was_holding) held_since = now;
    if (!fresh || now - held_since >= kLongestHold) send_soon();

    if (!driving_.load(std::memory_order_relaxed) &&
        (has_work() || channel_.is_backed_up() || now >= next_patrol_)) {
      driving_.store(true, std::memory_order_relaxed);
      lock.unlock();
      patrol();
      while (step()) {
      }
      lock.lock();
      release_drive();
    }

    was_holding = ledger_.has_outbox();
    lingering_ = fresh || fresh_requests_ || was_holding;
    watches_gpu_ = gpu_.is_busy();
    const bool patrols = ledger_.pending_count() > 0 || watches_gpu_;
    const Duration timeout = lingering_ || channel_.is_backed_up() ? kLinger
                             : patrols                             ? kPatrolInterval
                                                                   : kForever;
    lock.unlock();
    channel_.engine_bell().sleep_unless(
        [this] {
          return summoned_.load(std::memory_order_relaxed) ||
                 (!driving_.load(std::memory_order_relaxed) && has_work());
        },
        timeout);
    lock.lock();
  }
}

}  // namespace hvd
