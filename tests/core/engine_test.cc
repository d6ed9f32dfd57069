// Whole engines, one for each thread of this process.
#include "engine/engine.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <barrier>
#include <random>

#include "negotiation.h"

namespace hvd {
namespace {

using testing::Each;
using testing::HasSubstr;

struct Table {
  explicit Table(int size) : cards(static_cast<size_t>(size)), meeting(size) {}
  std::vector<std::string> cards;
  std::barrier<> meeting;
};

class ThreadController final : public Controller {
 public:
  ThreadController(Table& table, int rank) : table_(table), rank_(rank) {}
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(table_.cards.size()); }
  std::vector<std::string> allgather(const std::string& card) override {
    table_.cards[static_cast<size_t>(rank_)] = card;
    table_.meeting.arrive_and_wait();
    auto cards = table_.cards;
    table_.meeting.arrive_and_wait();
    return cards;
  }
  void blame(int /*culprit*/) override {}

 private:
  Table& table_;
  int rank_;
};

Settings tiny_chunks() {
  Settings settings = Settings::from_environment();
  settings.shm_chunk_bytes = 48;
  return settings;
}

void run_ranks(int size, const std::function<void(Engine&, int rank)>& body,
               const Settings& settings = tiny_chunks()) {
  Table table(size);
  std::vector<std::jthread> threads;
  threads.reserve(table.cards.size());
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      auto controller = std::make_unique<ThreadController>(table, rank);
      Introduction introduction = introduce(*controller, {}, settings.start_timeout, nullptr);
      Engine engine(settings, std::move(controller), std::move(introduction), {first_ranks(size)},
                    nullptr);
      body(engine, rank);
    });
  }
}

std::shared_ptr<Operation> start_sum(Engine& engine, const std::string& name,
                                     std::vector<int32_t>& values, uint32_t flags = 0) {
  const auto count = static_cast<int64_t>(values.size());
  const hvd_tensor tensor{values.data(), &count, nullptr, 1, HVD_INT32, HVD_CPU, 0};
  hvd_request request = hvd_request_defaults(HVD_ALLREDUCE);
  request.name = name.c_str();
  request.inputs = &tensor;
  request.tensor_count = 1;
  request.op = HVD_SUM;
  request.flags = flags;
  auto operation = std::make_shared<Operation>();
  engine.submit(request, operation);
  return operation;
}

Outcome sum(Engine& engine, const std::string& name, std::vector<int32_t>& values,
            uint32_t flags = 0) {
  const auto operation = start_sum(engine, name, values, flags | HVD_WAIT_FOLLOWS);
  engine.wait(*operation);
  return operation->outcome;
}

void sum_in_any_order(Engine& engine, int rank, int size, int thread) {
  std::mt19937 random(static_cast<unsigned>(rank * 10 + thread));
  for (int round = 0; round < 20; ++round) {
    std::vector<std::vector<int32_t>> tensors(8);
    std::vector<std::shared_ptr<Operation>> operations;
    Members order = first_ranks(8);
    std::shuffle(order.begin(), order.end(), random);
    for (const int i : order) {
      auto& values = tensors[static_cast<size_t>(i)];
      values.assign(static_cast<size_t>(i) * 17, rank + round);
      const uint32_t flags = random() % 4 == 0 ? HVD_URGENT : 0;
      operations.push_back(start_sum(engine, concat(thread, "/", i), values, flags));
    }
    for (const auto& operation : operations) {
      while (round % 4 == 0 && !engine.poll(operation)) std::this_thread::yield();
      engine.wait(*operation);
    }
    for (const auto& values : tensors)
      ASSERT_THAT(values, Each(size * (size - 1) / 2 + size * round));
  }
}

TEST(Engine, SumsFromSeveralThreadsInAnyOrder) {
  for (int size = 1; size <= 4; ++size) {
    run_ranks(size, [size](Engine& engine, int rank) {
      const std::jthread other([&] { sum_in_any_order(engine, rank, size, 1); });
      sum_in_any_order(engine, rank, size, 0);
    });
  }
}

TEST(Engine, AYieldingWaitEndsWhenThePeerWaitsForSomethingElse) {
  run_ranks(2, [](Engine& engine, int rank) {
    std::vector<int32_t> values = {1};
    if (rank == 0) {
      EXPECT_EQ(sum(engine, "backward", values, HVD_YIELDING).status, Status::withdrawn);
    }
    sum(engine, "step", values);
    EXPECT_EQ(values[0], 2);
  });
}

TEST(Engine, ShuttingDownFailsWhatIsPendingOnBothSides) {
  run_ranks(2, [](Engine& engine, int rank) {
    std::vector<int32_t> values = {1};
    if (rank == 0) {
      EXPECT_THAT(sum(engine, "x", values).message, HasSubstr("'x': rank 1 has shut down"));
    } else {
      const auto never = start_sum(engine, "y", values);
      engine.shut_down();
      EXPECT_TRUE(never->is_done() && never->outcome.status != Status::ok);
      EXPECT_THROW(start_sum(engine, "z", values), Error);
    }
    EXPECT_EQ(values[0], 1);
  });
}

TEST(Engine, TheStallShutdownTimeEndsADeadlock) {
  Settings settings = tiny_chunks();
  settings.stall_shutdown = std::chrono::milliseconds(200);
  const auto body = [](Engine& engine, int rank) {
    std::vector<int32_t> values = {1};
    EXPECT_EQ(sum(engine, concat(rank), values).status, Status::timed_out);
  };
  run_ranks(2, body, settings);
}

}  // namespace
}  // namespace hvd
