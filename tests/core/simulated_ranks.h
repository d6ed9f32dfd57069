// Ranks that run the real gradient exchange over the real negotiator, and take turns as a seed
// says. Each has a thread, since the exchange blocks, but only one runs at a time.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <random>
#include <thread>

#include "exchange/link.h"
#include "negotiation.h"

namespace hvd {

class SimulatedRanks {
 public:
  SimulatedRanks(int size, unsigned seed, ExchangeSettings settings)
      : size_(size), settings_(settings), random_(seed), negotiator_({first_ranks(size)}) {}

  // A stand-in for the engine. It sums float64 tensors in host memory.
  class RankLink final : public Link {
   public:
    RankLink(SimulatedRanks& job, int rank) : job_(job), rank_(rank) {}

    uint64_t epoch() override { return job_.joins_[rank_]; }
    Shape shape() override { return {job_.size_, false, false}; }
    ExchangeSettings settings() override { return job_.settings_; }
    void release(hvd_handle handle) override { job_.release(handle); }
    void pause() override {}
    void log_trial(const std::string& /*name*/, Trial /*trial*/,
                   std::optional<double> /*seconds*/) override {}

    hvd_handle start(hvd_request request, const RequestTerms& terms) override {
      Announcement announcement;
      Signature& signature = announcement.signature;
      signature.params.collective = Collective::allreduce;
      signature.params.flags = (request.flags & HVD_YIELDING) | (terms.proposal ? kProposal : 0);
      signature.digest = terms.proposal.value_or(0);
      Pending pending{make_key(0, request.name)};
      for (int32_t i = 0; i < request.tensor_count; ++i) {
        const hvd_tensor& input = request.inputs[i];
        signature.add_tensor({DType::float64, HVD_CPU, {input.shape, 1}});
        pending.inputs.emplace_back(static_cast<double*>(input.data), *input.shape);
        pending.outputs.emplace_back(static_cast<double*>(request.outputs[i].data), *input.shape);
      }
      return reinterpret_cast<hvd_handle>(&job_.submit(rank_, std::move(pending), announcement));
    }

    int wait(hvd_handle handle, std::span<const hvd_stream> /*streams*/) override {
      return job_.wait(rank_, *reinterpret_cast<Pending*>(handle)).senders;
    }

    std::map<int, std::string> gather(const std::string& name, std::string_view bytes) override {
      Announcement announcement;
      announcement.signature.params = {.collective = Collective::allgather,
                                       .flags = HVD_WITHOUT_JOINED};
      Pending pending{make_key(0, name), std::string(bytes)};
      return job_.wait(rank_, job_.submit(rank_, std::move(pending), announcement)).gathered;
    }

   private:
    SimulatedRanks& job_;
    int rank_;
  };

  // Returns false if the ranks have deadlocked.
  bool run(const std::function<void(int rank)>& script) {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size_; ++rank) waits_[rank] = nullptr;
    threads.reserve(static_cast<size_t>(size_));
    for (int rank = 0; rank < size_; ++rank) {
      threads.emplace_back([&, rank] {
        await_turn(rank);
        script(rank);
        std::string leave;
        write_leave(leave);
        say(rank, leave);
        waits_.erase(rank);
        pass_turn();
      });
    }
    threads.clear();
    return !is_deadlocked_;
  }

  void join(int rank) {
    Announcement announcement;
    announcement.signature.params.collective = Collective::join;
    wait(rank, submit(rank, {make_key(0, Series::join, 0)}, announcement));
    ++joins_[rank];
  }

  // Forgets the operation's memory, which the caller is about to free.
  void release(hvd_handle handle) {
    auto* const pending = reinterpret_cast<Pending*>(handle);
    if (pending->is_done) return;
    for (auto* spans : {&pending->inputs, &pending->outputs}) {
      for (std::span<double>& span : *spans) span = pending->own.emplace_back(span.size());
    }
  }

  std::map<Status, int> outcomes;  // How many operations have ended in each way.
  int without_data = 0;            // Of those that succeeded.

 private:
  struct Pending {
    Key key;
    std::string bytes{};
    std::vector<std::span<double>> inputs{};
    std::vector<std::span<double>> outputs{};
    std::deque<std::vector<double>> own{};
    bool is_done = false;
    Outcome outcome{};
    int senders = 0;
    std::map<int, std::string> gathered{};
  };

  Pending& submit(int rank, Pending given, const Announcement& announcement) {
    pass_turn();
    await_turn(rank);
    Pending& pending = all_.emplace_back(std::move(given));
    if (!pending_[pending.key].emplace(rank, &pending).second) throw_invalid("a name is in use");
    std::string message;
    write_announcement(message, pending.key, announcement);
    say(rank, message);
    return pending;
  }

  Pending& wait(int rank, Pending& pending) {
    std::string message;
    write_blocked(message, pending.key, true);
    if (!pending.is_done) say(rank, message);
    waits_[rank] = &pending;
    pass_turn();
    await_turn(rank);
    waits_[rank] = nullptr;
    if (!pending.is_done) throw Error(Status::timed_out, "the ranks are deadlocked");
    if (pending.outcome.status != Status::ok) throw Error(pending.outcome);
    return pending;
  }

  void say(int rank, std::string_view message) {
    for (const Decision& decision : decide(negotiator_, rank, message)) {
      const std::map<int, Pending*> parts = std::exchange(pending_[decision.key], {});
      const bool is_ok = decision.outcome.status == Status::ok;
      ++outcomes[decision.outcome.status];
      without_data += is_ok && parts.begin()->second->inputs.empty() ? 1 : 0;
      if (is_ok) add_up(parts);
      for (const auto& [sender, part] : parts) {
        for (const auto& [other, theirs] : parts) part->gathered[other] = theirs->bytes;
        part->is_done = true;
        part->outcome = decision.outcome;
        part->senders = static_cast<int>(parts.size());
      }
    }
  }

  static void add_up(const std::map<int, Pending*>& parts) {
    const Pending& first = *parts.begin()->second;
    for (size_t tensor = 0; tensor < first.inputs.size(); ++tensor) {
      for (size_t i = 0; i < first.inputs[tensor].size(); ++i) {
        double sum = 0;
        for (const auto& [rank, part] : parts) sum += part->inputs[tensor][i];
        for (const auto& [rank, part] : parts) part->outputs[tensor][i] = sum;
      }
    }
  }

  void pass_turn() {
    std::vector<int> ready;
    for (const auto& [rank, awaited] : waits_) {
      if (awaited == nullptr || awaited->is_done) ready.push_back(rank);
    }
    if (waits_.empty()) return;
    is_deadlocked_ |= ready.empty();
    const int next = ready.empty() ? waits_.begin()->first : ready[random_() % ready.size()];
    const std::lock_guard lock(mutex_);
    turn_ = next;
    changed_.notify_all();
  }

  void await_turn(int rank) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return turn_ == rank; });
  }

  int size_;
  ExchangeSettings settings_;
  std::mt19937 random_;
  Negotiator negotiator_;
  std::deque<Pending> all_;
  std::map<Key, std::map<int, Pending*>> pending_;
  std::map<int, const Pending*> waits_;  // Of the ranks that have not ended.
  std::map<int, uint64_t> joins_;
  bool is_deadlocked_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  int turn_ = 0;
};

}  // namespace hvd
