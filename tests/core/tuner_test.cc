// The autotuner's search, on made-up times.
#include "exchange/tuner.h"

#include <gtest/gtest.h>

#include <bit>
#include <random>

namespace hvd {
namespace {

constexpr size_t kMebibyte = 1 << 20;

std::vector<size_t> own_effect(Trial trial) {
  return {trial.bucket_bytes, trial.hierarchical ? 1U : 0U};
}

// The choice, and how many trials it took.
std::pair<Trial, int> searched(Trial start, const std::function<double(Trial)>& cost,
                               const Search::Effect& effect = own_effect) {
  Search search(start);
  int trials = 0;
  for (; !search.is_over(); ++trials) search.record(cost(search.trial()), effect);
  return {search.trial(), trials};
}

TEST(Search, FindsTheBestThroughNoise) {
  for (const unsigned size : {1U, 4U, 16U, 64U, 256U}) {
    for (const bool hierarchical : {false, true}) {
      std::mt19937 noise(size);
      const Trial best{size * kMebibyte, hierarchical};
      const auto [choice, trials] = searched({100, true}, [&](Trial trial) {
        const double distance =
            std::abs(std::log2(trial.bucket_bytes) - std::log2(best.bucket_bytes));
        return (1 + distance / 10 + (trial.hierarchical == hierarchical ? 0 : 1)) *
               (1 + static_cast<double>(noise() % 100) / 1000);
      });
      EXPECT_EQ(choice, best);
      EXPECT_LE(trials, 19);
    }
  }
}

TEST(Search, TheStartStaysIfNothingIsClearlyBetterOrDifferent) {
  const Trial start{16 * kMebibyte, true};
  EXPECT_EQ(searched(start, [&](Trial trial) { return trial == start ? 1 : 0.99; }).first, start);
  EXPECT_EQ(searched(
                start, [](Trial) { return 1; }, [](Trial) { return std::vector<size_t>(); }),
            std::pair(start, 1));
}

TEST(Search, OneSlowMomentDoesNotRuleOutTheDefaultSize) {
  double slow_moment = 3;
  const auto cost = [&](Trial trial) {
    if (trial.bucket_bytes == 16 * kMebibyte) return std::exchange(slow_moment, 1);
    return trial.bucket_bytes == 100 ? 2 : 1.1;
  };
  EXPECT_EQ(searched({100, true}, cost).first, (Trial{16 * kMebibyte, true}));
}

}  // namespace
}  // namespace hvd
