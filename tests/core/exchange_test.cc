// Drives the gradient exchange through skipped and failed passes, unused parameters, joins and lost
// ranks, and compares every step with one process. TEST_SEEDS sets how many seeds there are.
#include <gmock/gmock.h>

#include "base/settings.h"
#include "exchange/cutting.h"
#include "exchange/registry.h"
#include "simulated_ranks.h"

namespace hvd::training {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// A stand-in for a framework, with an optimizer whose op is Sum. A gradient's elements are all
// equal.
class Optimizer {
 public:
  struct Parameter {
    int64_t size;
    double weight = 0;
    std::vector<double> grad{};  // Empty if there is none.
    uint64_t version = 0;
    bool is_final = false;
    double share = 1;
  };

  Optimizer(SimulatedRanks& job, const std::vector<int64_t>& sizes, int passes)
      : job_(job), exchange(adapter(), {0, 0, HVD_SUM, 1, passes, 0, 0}) {
    for (const int64_t size : sizes) parameters.push_back({size});
  }

  void add(size_t index, double value) {
    Parameter& parameter = parameters[index];
    parameter.grad.resize(static_cast<size_t>(parameter.size));
    const double share = std::exchange(parameter.is_final, false) ? parameter.share : 1;
    for (double& element : parameter.grad) element = element * share + value;
    ++parameter.version;
  }

  void clear() {
    keeps_results_ = false;
    for (Parameter& parameter : parameters) {
      freed_.push_back(std::exchange(parameter.grad, {}));  // A guess may still be reading it.
      parameter.is_final = false;
      ++parameter.version;
    }
  }

  std::vector<Parameter> parameters;
  std::vector<std::string> warnings;
  size_t most_held = 0;  // Bytes of blocks.

 private:
  struct Loan {
    std::vector<uint64_t> ids;
    std::deque<std::vector<double>> memory;
    size_t held = 0;
  };

  template <auto Method, typename... Arguments>
  static int callback(void* context, Arguments... arguments) {
    (static_cast<Optimizer*>(context)->*Method)(arguments...);
    return 0;
  }

  Adapter adapter() {
    return {
        {sizeof(hvd_adapter), callback<&Optimizer::report>, callback<&Optimizer::describe>,
         callback<&Optimizer::lend>, callback<&Optimizer::allocate>, callback<&Optimizer::deliver>,
         [](void* context, int32_t bucket, hvd_handle running) {
           auto* const self = static_cast<Optimizer*>(context);
           if (running != nullptr) self->job_.release(running);
           EXPECT_EQ(self->loans_.erase(bucket), 1);
         },
         nullptr, nullptr, callback<&Optimizer::settle>, callback<&Optimizer::weights>,
         callback<&Optimizer::warn>},
        this};
  }

  void report(int32_t /*is_thorough*/, hvd_slots* slots) {
    slots_.clear();
    for (const Parameter& one : parameters) {
      const int32_t state = one.grad.empty() ? HVD_GRADIENT_ABSENT
                            : one.is_final   ? HVD_GRADIENT_FINAL
                                             : HVD_GRADIENT_LOCAL;
      const uint64_t checksum = one.is_final ? std::bit_cast<uint64_t>(one.grad[0]) : 0;
      slots_.push_back({slots_.size(), one.version, checksum, state, -1});
    }
    *slots = {slots_.data(), static_cast<int32_t>(slots_.size()), keeps_results_ ? 1 : 0};
  }

  void describe(uint64_t id, hvd_parameter* parameter) {
    text_ = concat(id, " of ", parameters[id].size);
    *parameter = {text_.c_str(), static_cast<uint64_t>(parameters[id].size) * 8, -1, HVD_CPU};
  }

  void lend(int32_t bucket, const uint64_t* ids, int32_t count, hvd_input* inputs) {
    EXPECT_FALSE(loans_.contains(bucket));
    Loan& loan = loans_[bucket];
    loan.ids.assign(ids, ids + count);
    for (int32_t i = 0; i < count; ++i) {
      Parameter& one = parameters[ids[i]];
      inputs[i] = {{one.grad.data(), &one.size, nullptr, 1, HVD_FLOAT64, HVD_CPU, 0, nullptr},
                   one.version,
                   one.grad.empty() ? HVD_INPUT_ZEROS : HVD_INPUT_WRITABLE};
      if (!one.is_final) continue;
      inputs[i].tensor.data =
          loan.memory.emplace_back(one.grad.size(), one.grad[0] * one.share).data();
      inputs[i].kind = HVD_INPUT_READ_ONLY;
    }
  }

  void allocate(int32_t bucket, int32_t /*like*/, int64_t elements, int32_t is_zeroed,
                void** data) {
    Loan& loan = loans_.at(bucket);
    *data =
        loan.memory.emplace_back(static_cast<size_t>(elements), is_zeroed != 0 ? 0 : NAN).data();
    loan.held += static_cast<size_t>(elements) * 8;
    size_t held = 0;
    for (const auto& [number, other] : loans_) held += other.held;
    most_held = std::max(most_held, held);
  }

  void deliver(int32_t bucket, const hvd_result* results, int32_t count) {
    for (size_t i = 0; std::cmp_less(i, count); ++i) {
      EXPECT_EQ(results[i].offset % 8, 0);
      if (results[i].is_due == 0 || results[i].block < 0) continue;
      const auto* const values = static_cast<const double*>(results[i].tensor.data);
      Parameter& one = parameters[loans_.at(bucket).ids[i]];
      one.grad.assign(values, values + one.size);
    }
  }

  void settle(const uint64_t* ids, int32_t count, double weight) {
    keeps_results_ = true;
    for (const uint64_t id : std::span(ids, static_cast<size_t>(count))) {
      parameters[id].is_final = true;
      parameters[id].share = weight;
      ++parameters[id].version;
    }
  }

  void weights(hvd_weights* weights) {
    static constexpr std::array kNames = {"a", "b", "c", "d", "e", "f", "g", "h"};
    if (weights != nullptr) {
      *weights = {kNames.data(), checksums_.data(), static_cast<int32_t>(checksums_.size())};
      return;
    }
    checksums_.clear();
    for (const Parameter& one : parameters)
      checksums_.push_back(std::bit_cast<uint64_t>(one.weight));
  }

  void warn(const char* message) { warnings.emplace_back(message); }

  SimulatedRanks& job_;
  std::map<int32_t, Loan> loans_;
  std::vector<std::vector<double>> freed_;
  std::vector<hvd_slot> slots_;
  std::vector<uint64_t> checksums_;
  std::string text_;
  bool keeps_results_ = false;

 public:
  Exchange exchange;  // Last, since its destructor calls back.
};

// One rank's script.
class Trainer {
 public:
  Trainer(SimulatedRanks& job, int rank, const std::vector<std::vector<int64_t>>& models,
          int passes = 1)
      : job_(job), rank_(rank), link_(job, rank) {
    for (const auto& sizes : models) {
      registry_.add(optimizers.emplace_back(job, sizes, passes).exchange, sizes.size(), 0);
    }
  }

  struct Arrival {
    size_t optimizer;
    size_t parameter;
    double value;
  };

  // Returns whether the pass has ended with no withdrawal.
  bool backward(const std::vector<Arrival>& arrivals, bool raises = false) {
    std::vector<Exchange*> reached;
    for (const auto& [index, parameter, value] : arrivals) {
      Exchange& exchange = optimizers[index].exchange;
      optimizers[index].add(parameter, value);
      if (std::ranges::count(reached, &exchange) == 0) {
        registry_.claim(*reached.emplace_back(&exchange), 0, Registry::Use::pass);
        exchange.follow_epoch(link_);
        exchange.begin_pass(false);
      }
      exchange.arrived(link_, parameter, nullptr);
    }
    if (raises) return false;
    try {
      registry_.end_pass(
          [&](int) { return std::make_unique<SimulatedRanks::RankLink>(job_, rank_); }, reached);
      return true;
    } catch (const Error& error) {
      if (error.status() != Status::withdrawn) throw;
      return false;
    }
  }

  void zero_grad() {
    for (Optimizer& optimizer : optimizers) {
      optimizer.clear();
      registry_.claim(optimizer.exchange, 0, Registry::Use::end_of_step);
      optimizer.exchange.cleared();
    }
  }

  void step() {
    for (Optimizer& optimizer : optimizers) {
      registry_.claim(optimizer.exchange, 0, Registry::Use::end_of_step);
      registry_.synchronize(link_, optimizer.exchange);
      optimizer.exchange.stepped(link_, clock_ += rank_ + 1);
    }
  }

  // A pass in which every parameter gets a gradient of 1, and a step.
  void steady_step() {
    std::vector<Arrival> arrivals;
    for (size_t i = optimizers[0].parameters.size(); i-- > 0;) arrivals.push_back({0, i, 1});
    zero_grad();
    EXPECT_TRUE(backward(arrivals));
    step();
  }

  std::deque<Optimizer> optimizers;

 private:
  SimulatedRanks& job_;
  int rank_;
  SimulatedRanks::RankLink link_;
  Registry registry_;
  double clock_ = 0;
};

// Every rank draws the same choices, for all ranks.
class RandomScript {
 public:
  static constexpr int kSteps = 14;

  explicit RandomScript(unsigned seed)
      : random_(seed),
        size(2 + pick(3)),
        passes(1 + pick(3) / 2),
        leaves_at(pick(6) == 0 ? pick(kSteps) : -1) {
    models.resize(1U + static_cast<size_t>(pick(2)));
    for (auto& sizes : models) {
      for (int count = 2 + pick(6); count > 0; --count) sizes.push_back(1 + pick(20));
    }
    settings.configured.bucket_bytes = size_t{8} << pick(7);
    settings.tunes = pick(3) == 0;
  }

  void run(SimulatedRanks& job, int rank) {
    Trainer trainer(job, rank, models, passes);
    int first_active = 0;
    for (int step = 0; step < kSteps; ++step) {
      if (rank == 1 && step == leaves_at) return;
      if (pick(8) == 0) {  // The low ranks run out of data, or all begin again.
        if (first_active > 0) job.join(rank);
        first_active = first_active > 0 ? 0 : 1 + pick(size - 1);
      }
      take_step(trainer, rank, first_active);
    }
    job.join(rank);
    for (const Optimizer& optimizer : trainer.optimizers)
      EXPECT_THAT(optimizer.warnings, ElementsAre());
  }

 private:
  using Sums = std::map<std::pair<size_t, size_t>, double>;

  int pick(int count) { return static_cast<int>(random_() % static_cast<unsigned>(count)); }

  std::vector<Trainer::Arrival> draw_pass(bool is_steady) {
    std::vector<Trainer::Arrival> arrivals;
    for (size_t model = 0; model < models.size(); ++model) {
      if (!is_steady && pick(6) == 0) continue;
      for (size_t i = models[model].size(); i-- > 0;) {
        const int times = is_steady || pick(3) > 0 ? 1 : pick(3);
        for (int time = 0; time < times; ++time) arrivals.push_back({model, i, 1.0 + pick(100)});
      }
    }
    return arrivals;
  }

  static void check(const Trainer& trainer, const Sums& sums) {
    for (size_t model = 0; model < trainer.optimizers.size(); ++model) {
      const auto& parameters = trainer.optimizers[model].parameters;
      for (size_t i = 0; i < parameters.size(); ++i) {
        ASSERT_EQ(parameters[i].grad.empty(), !sums.contains({model, i}));
        for (const double value : parameters[i].grad) ASSERT_NEAR(value, sums.at({model, i}), 1e-9);
      }
    }
  }

  void take_step(Trainer& trainer, int rank, int first_active) {
    const bool is_here = rank >= first_active;
    const bool is_steady = pick(2) == 0;
    trainer.zero_grad();
    const auto wasted = draw_pass(true);
    if (pick(5 * size) == rank) {
      trainer.backward(wasted, true);
      trainer.zero_grad();
    }
    Sums sums;
    const int window = is_steady ? passes : 1 + pick(3);
    for (int pass = 0; pass < window; ++pass) {
      std::vector<Trainer::Arrival> own;
      for (int other = first_active; other < size; ++other) {
        auto arrivals = draw_pass(is_steady);
        if (!is_steady && pass == window - 1 && pick(5) == 0) arrivals.clear();
        // Only the last may be skipped, or the next pass would meet the other ranks' earlier one.
        if (arrivals.empty() && pass < window - 1) arrivals = draw_pass(true);
        for (const auto& one : arrivals) sums[{one.optimizer, one.parameter}] += one.value;
        if (other == rank) own = arrivals;
      }
      const bool has_ended = trainer.backward(own);
      if (is_here && is_steady && pass == window - 1) {
        EXPECT_TRUE(has_ended);
        check(trainer, sums);
      }
    }
    if (!is_here) return;
    trainer.step();
    check(trainer, sums);
  }

  std::mt19937 random_;

 public:
  int size;
  int passes;
  int leaves_at;
  std::vector<std::vector<int64_t>> models;
  ExchangeSettings settings;
};

TEST(ExchangeSimulation, EveryStepEqualsOneProcessOrALostRankIsNamed) {
  const auto seeds =
      parse_number(environment_variable("TEST_SEEDS").value_or("")).value_or(1000) / 10;
  std::map<Status, int> outcomes;
  for (unsigned seed = 0; seed < seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    const RandomScript script(seed);
    SimulatedRanks job(script.size, seed, script.settings);
    EXPECT_TRUE(job.run([&](int rank) {
      SCOPED_TRACE(concat("seed ", seed, ", rank ", rank));
      try {
        RandomScript(script).run(job, rank);
        EXPECT_TRUE(script.leaves_at < 0 || rank == 1);
      } catch (const Error& error) {
        const bool is_expected = script.leaves_at >= 0 && error.status() == Status::peer_lost;
        EXPECT_TRUE(is_expected) << error.what();
      }
    }));
    for (const auto& [status, count] : job.outcomes) outcomes[status] += count;
  }
  for (const Status status : {Status::declined, Status::withdrawn, Status::peer_lost}) {
    EXPECT_GT(outcomes[status], 0);
  }
}

ExchangeSettings with_buckets_of(size_t bytes) { return {.configured = {bytes, false}}; }

TEST(Exchange, ASteadyStepHasOneOperationBesidesItsBuckets) {
  std::array<std::pair<int, int>, 2> counts;
  for (int more = 0; more < 2; ++more) {
    SimulatedRanks job(3, 0, with_buckets_of(16));
    ASSERT_TRUE(job.run([&](int rank) {
      Trainer trainer(job, rank, {{1, 1, 2, 1, 1}});
      for (int step = 0; step < 4 + more; ++step) trainer.steady_step();
      job.join(rank);
    }));
    EXPECT_EQ(job.outcomes[Status::declined], 0);
    counts[static_cast<size_t>(more)] = {job.outcomes[Status::ok], job.without_data};
  }
  EXPECT_EQ(counts[1].first - counts[0].first, 3 + 1);
  EXPECT_EQ(counts[1].second - counts[0].second, 1);
}

TEST(Exchange, ALimitedOverlapHoldsTwoBucketsAndAFullOneAllButTheLast) {
  constexpr size_t kBucket = size_t{1} << 19;
  for (const auto& [overlap, buckets] : {std::pair(Overlap::limited, 2), {Overlap::full, 7}}) {
    ExchangeSettings settings = with_buckets_of(kBucket);
    settings.overlap = overlap;
    SimulatedRanks job(2, 0, settings);
    const size_t expected = static_cast<size_t>(buckets) * kBucket;
    ASSERT_TRUE(job.run([&](int rank) {
      Trainer trainer(job, rank, {std::vector<int64_t>(8, kBucket / 8)});
      for (int step = 0; step < 2; ++step) trainer.steady_step();
      EXPECT_EQ(trainer.optimizers[0].most_held, expected);
      job.join(rank);
    }));
  }
}

TEST(Exchange, ADriftIsReportedOnceWithinAHundredSteps) {
  for (const int start : {0, 2, 91, 92}) {
    SimulatedRanks job(3, 0, with_buckets_of(64));
    ASSERT_TRUE(job.run([&](int rank) {
      Trainer trainer(job, rank, {{1, 1, 1}});
      Optimizer& optimizer = trainer.optimizers[0];
      for (int step = 0; step < start; ++step) trainer.steady_step();
      EXPECT_THAT(optimizer.warnings, ElementsAre());
      if (rank == 0) optimizer.parameters[1].weight = optimizer.parameters[2].weight = 1;
      for (int round = 0; round < 2; ++round) {
        for (int step = 0; step < 100; ++step) trainer.steady_step();
        EXPECT_THAT(optimizer.warnings,
                    ElementsAre(HasSubstr("'b' on rank 0 differs from rank 1's (2 of 3 tensors")));
      }
      job.join(rank);
    }));
  }
}

TEST(Exchange, BucketsAreCutByCountOrByGroupAndSize) {
  std::vector<hvd_parameter> parameters;
  for (const auto& [bytes, group] :
       {std::pair(3U, -1), {9U, 0}, {1U, -1}, {9U, -1}, {1U, 0}, {1U, -1}}) {
    parameters.push_back({"", bytes, group, HVD_CPU});
  }
  using Buckets = std::vector<std::vector<size_t>>;
  EXPECT_EQ(cut_buckets(parameters, 0, 4), (Buckets{{0, 2}, {1, 4}, {3}, {5}}));
  EXPECT_EQ(cut_buckets(parameters, 4, 4), (Buckets{{0}, {1, 2}, {3}, {4, 5}}));
  EXPECT_EQ(cut_buckets(parameters, 9, 4).size(), 6);
}

}  // namespace
}  // namespace hvd::training
