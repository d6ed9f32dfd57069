#include "protocol/fusion.h"

#include <gmock/gmock.h>

#include "negotiation.h"

namespace hvd {
namespace {

using testing::ElementsAre;

// How many tensors each batch has, once both ranks have sent `message`.
std::vector<size_t> batch_sizes(const std::string& message, size_t threshold) {
  Negotiator negotiator({first_ranks(2), first_ranks(2)});
  decide(negotiator, 0, message);
  const auto decisions = decide(negotiator, 1, message);
  std::vector<Batch> batches;
  fuse(decisions, 0, threshold, batches);
  std::vector<size_t> sizes(batches.size());
  std::ranges::transform(batches, sizes.begin(), [](const Batch& b) { return b.items.size(); });
  return sizes;
}

TEST(Fusion, FillsBatchesUpToTheThreshold) {
  std::string message;
  for (int i = 0; i < 1000; ++i) message += announcing(make_key(0, concat(i)));
  EXPECT_THAT(batch_sizes(message, 1 << 20), ElementsAre(1000));
  EXPECT_THAT(batch_sizes(message, size_t{16} * 400), ElementsAre(400, 400, 200));
  EXPECT_EQ(batch_sizes(message, 15).size(), 1000);
  EXPECT_EQ(batch_sizes(message, 0).size(), 1000);
}

TEST(Fusion, KeepsKindsApartHoweverTheyAreInterleaved) {
  constexpr auto kAllreduce = Collective::allreduce;
  constexpr auto kBroadcast = Collective::broadcast;
  std::string message;
  int count = 0;
  const auto next = [&](int set = 0) { return make_key(set, concat(count++)); };
  for (int round = 0; round < 3; ++round) {
    message += announcing(next());
    message += announcing(next(1));
    message += announcing(next(), {.collective = kAllreduce}, {4}, DType::int32);
    message += announcing(next(), {.collective = kAllreduce, .op = ReduceOp::max});
    message += announcing(next(), {.prescale = 2, .collective = kAllreduce});
    message += announcing(next(), {.postscale = 2, .collective = kAllreduce});
    message += announcing(next(), {.root = 1, .collective = kBroadcast});
    message += announcing(next(), {.collective = kBroadcast});
    message += announcing(next(), {.collective = kBroadcast}, {4}, DType::int8);
  }
  EXPECT_THAT(batch_sizes(message, 1 << 20), ElementsAre(3, 3, 3, 3, 3, 3, 3, 6));
}

}  // namespace
}  // namespace hvd
