#include "kernels/footprint.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace hvd {
namespace {

struct View {
  View(int64_t start, const std::array<int64_t, 2>& shape, const std::array<int64_t, 2>& strides)
      : layout(shape, strides.data()),
        footprint(memory() + start, static_cast<size_t>(shape[0] * shape[1]) * 4, 4, layout) {
    for (int64_t i = 0; i < shape[0] * shape[1]; ++i) {
      elements.insert(start + i / shape[1] * strides[0] + i % shape[1] * strides[1]);
    }
  }

  static const float* memory() {
    static const std::array<float, 400> kMemory{};
    return &kMemory[200];
  }

  Layout layout;
  Footprint footprint;
  std::set<int64_t> elements;
};

TEST(Footprint, NoSharedElementIsMissed) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same cases every time.
  const auto pick = [&](int least, int most) {
    return least + static_cast<int>(random() % static_cast<unsigned>(most - least + 1));
  };
  for (int round = 0; round < 20000; ++round) {
    const View a(pick(0, 20), {pick(0, 4), pick(1, 4)}, {pick(-12, 12), pick(-3, 3)});
    const View b(pick(0, 20), {pick(1, 4), pick(1, 4)}, {pick(-12, 12), pick(-3, 3)});
    const bool share =
        std::ranges::any_of(a.elements, [&](int64_t i) { return b.elements.contains(i); });
    ASSERT_TRUE(!share || overlap(a.footprint, b.footprint)) << round;
  }
}

TEST(Footprint, NeighboursAndColumnsAreApart) {
  const View left(0, {5, 3}, {8, 1});
  const View right(3, {5, 5}, {8, 1});
  const View below(40, {2, 8}, {8, 1});
  const View across(2, {5, 2}, {8, 1});
  const View even(100, {1, 9}, {0, 2});
  const View odd(101, {1, 9}, {0, 2});
  std::vector footprints = {below.footprint, left.footprint, right.footprint, even.footprint,
                            odd.footprint};
  EXPECT_TRUE(find_overlapping(footprints).empty());
  footprints.push_back(across.footprint);
  EXPECT_EQ(find_overlapping(footprints), (std::vector<size_t>{1, 2, 5}));
}

}  // namespace
}  // namespace hvd
