#include "kernels/strided.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace hvd {
namespace {

Layout layout_of(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  return {shape, strides.data()};
}

TEST(Layout, KnowsItsKind) {
  EXPECT_TRUE(layout_of({2, 1, 3}, {3, 99, 1}).is_row_major());
  EXPECT_TRUE(layout_of({0, 3}, {1, 7}).is_row_major());
  EXPECT_TRUE(layout_of({2, 3}, {1, 2}).is_dense());
  EXPECT_FALSE(layout_of({2, 3}, {1, 2}).is_row_major());
  EXPECT_FALSE(layout_of({2, 3}, {4, 1}).is_dense());
  EXPECT_TRUE(layout_of({2, 3}, {0, 1}).is_expanded());
  EXPECT_NE(layout_of({2, 2, 2}, {1, 2, 4}).fingerprint(),
            layout_of({2, 2, 2}, {4, 1, 2}).fingerprint());
}

TEST(Layout, PacksAndUnpacksRandomViews) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<int64_t> shape(1 + random() % 4);
    std::vector<int64_t> strides(shape.size());
    std::vector<size_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    int64_t extent = 1;
    int64_t origin = 0;
    int64_t count = 1;
    for (const size_t axis : order) {
      count *= shape[axis] = 1 + static_cast<int64_t>(random() % (shape.size() > 2 ? 6 : 70));
      const int64_t step = extent * (1 + static_cast<int64_t>(random() % 2));
      strides[axis] = random() % 4 == 0 ? -step : step;
      if (strides[axis] < 0) origin += step * (shape[axis] - 1);
      extent = step * shape[axis];
    }
    const Layout layout(shape, strides.data());
    if (layout.is_row_major()) continue;

    const int64_t bytes = int64_t{1} << (random() % 5);
    std::vector<std::byte> memory(static_cast<size_t>(extent * bytes));
    std::ranges::generate(memory, [&] { return static_cast<std::byte>(random()); });
    std::vector<std::byte> expected;
    std::vector<std::byte> only_the_view(memory.size());
    for (int64_t index = 0; index < count; ++index) {
      int64_t offset = origin;
      int64_t rest = index;
      for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
        offset += rest % shape[axis] * strides[axis];
      }
      std::copy_n(memory.begin() + offset * bytes, bytes, std::back_inserter(expected));
      std::copy_n(memory.begin() + offset * bytes, bytes, only_the_view.begin() + offset * bytes);
    }

    std::vector<std::byte> packed(expected.size());
    layout.pack(memory.data() + origin * bytes, packed.data(), static_cast<size_t>(bytes));
    ASSERT_TRUE(packed == expected) << trial;
    std::vector<std::byte> unpacked(memory.size());
    layout.unpack(packed.data(), unpacked.data() + origin * bytes, static_cast<size_t>(bytes));
    ASSERT_TRUE(unpacked == only_the_view) << trial;
  }
}

}  // namespace
}  // namespace hvd
