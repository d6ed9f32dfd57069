#include "engine/merger.h"

#include <gmock/gmock.h>

#include <deque>
#include <random>

#include "negotiation.h"

namespace hvd {
namespace {

// The mergers of a job, with the messages between them delayed for as long as a test likes.
class Job {
 public:
  Job(int hosts, int ranks_each)
      : ranks_each_(ranks_each),
        agreed_({first_ranks(hosts * ranks_each)}),
        root_(agreed_, first_ranks(hosts * ranks_each), false) {
    for (int host = 0; host < hosts; ++host) {
      Members scope = first_ranks(ranks_each);
      for (int& rank : scope) rank += host * ranks_each;
      hosts_.emplace_back(agreed_, scope, true);
    }
  }

  void say(int rank, std::string_view message) {
    hosts_[static_cast<size_t>(rank / ranks_each_)].add(rank, message);
  }

  void age() {
    for (Merger& host : hosts_) host.age();
    root_.age();
  }

  // Returns whether the host had anything to say.
  bool hear(size_t host) {
    const std::string up = hosts_[host].take();
    messages_to_root += up.empty() ? 0 : 1;
    root_.add(kNobody, up);
    for (std::string down = root_.take(); !down.empty(); down = root_.take()) {
      bytes_from_root += down.size();
      const std::vector<Decision> made = decide(agreed_, kNobody, down);
      for (Merger& merger : hosts_) merger.settle(made);
      root_.settle(made);
      decisions.insert(decisions.end(), made.begin(), made.end());
    }
    return !up.empty();
  }

  void hear_all() {
    for (bool any = true; std::exchange(any, false);) {
      for (size_t host = 0; host < hosts_.size(); ++host) any |= hear(host);
    }
  }

  void wait_long() {
    for (int tick = 0; tick < 4; ++tick) {
      age();
      hear_all();
    }
  }

  [[nodiscard]] const Negotiator& agreed() const { return agreed_; }

  std::vector<Decision> decisions;
  size_t messages_to_root = 0;
  size_t bytes_from_root = 0;

 private:
  int ranks_each_;
  Negotiator agreed_;
  Merger root_;
  std::deque<Merger> hosts_;
};

std::string blocked_on(const Key& key) {
  std::string message;
  write_blocked(message, key, true);
  return message;
}

TEST(Merger, TheRootHearsOnceFromEachHostAndSaysOneRecordHoweverManyRanksThereAre) {
  const Key key = make_key(0, "gradient");
  const auto cost = [&](int hosts, int ranks_each) {
    Job job(hosts, ranks_each);
    for (int rank = 0; rank < hosts * ranks_each; ++rank) {
      job.say(rank, announcing(key) + blocked_on(key));
      job.hear(static_cast<size_t>(rank / ranks_each));
    }
    job.wait_long();
    EXPECT_EQ(job.decisions.size(), 1);
    EXPECT_EQ(job.messages_to_root, hosts);
    return job.bytes_from_root;
  };
  EXPECT_EQ(cost(2, 1), cost(128, 8));
}

TEST(Merger, WhatLacksARankComesToLightOnceItHasAged) {
  Job job(2, 2);
  const Key key = make_key(0, "x");
  for (const int rank : {0, 1, 2}) job.say(rank, announcing(key));
  job.wait_long();
  EXPECT_THAT(job.agreed().missing(key), testing::ElementsAre(3));
  job.say(3, announcing(key));
  job.hear_all();
  EXPECT_EQ(job.decisions.size(), 1);
}

TEST(Merger, OnlyTheFirstWithdrawalWaitsForRecordsToAge) {
  Job job(2, 1);
  const Key pass = make_key(0, "backward");
  const Key loss = make_key(0, "loss");
  for (int step = 0; step < 3; ++step) {
    job.say(0, announcing(pass, {.collective = Collective::allreduce, .flags = HVD_YIELDING}) +
                   blocked_on(pass));
    job.say(1, announcing(loss) + blocked_on(loss));
    step == 0 ? job.wait_long() : job.hear_all();
    job.say(0, announcing(loss));
    job.hear_all();
    ASSERT_EQ(job.decisions.size(), 2);
    EXPECT_EQ(std::exchange(job.decisions, {})[0].outcome.status, Status::withdrawn);
  }
}

TEST(Merger, ARankThatDisagreesIsNamed) {
  Job job(2, 2);
  const Key key = make_key(0, "x");
  for (int rank = 0; rank < 4; ++rank) {
    job.say(rank, announcing(key, {.collective = Collective::allreduce}, {rank == 2 ? 5 : 4}));
  }
  job.hear_all();
  EXPECT_THAT(job.decisions.at(0).outcome.message, testing::HasSubstr("rank 2 sent float32[5]"));
}

// Every rank announces everything, in an order of its own, and then waits or joins. So nothing may
// be withdrawn, and no rank may be taken for having joined instead.
TEST(Merger, HoldingBackNeverChangesAnOutcome) {
  constexpr int kRanks = 6;
  constexpr Call kYielding{.collective = Collective::allreduce, .flags = HVD_YIELDING};
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    Job job(3, 2);
    const bool joins = seed % 2 == 0;
    std::vector<std::vector<std::string>> scripts(kRanks);
    for (auto& script : scripts) {
      Members order = first_ranks(4);
      std::ranges::shuffle(order, random);
      script.push_back(
          joins ? announcing(make_key(0, Series::join, 0), {.collective = Collective::join})
                : blocked_on(make_key(0, concat(order[0]))));
      for (const int name : order)
        script.push_back(announcing(make_key(0, concat(name)), kYielding));
    }
    while (std::ranges::any_of(scripts, [](const auto& script) { return !script.empty(); })) {
      const size_t rank = random() % kRanks;
      if (random() % 4 == 0) job.age();
      if (random() % 2 == 0) job.hear(random() % 3);
      if (scripts[rank].empty()) continue;
      job.say(static_cast<int>(rank), scripts[rank].back());
      scripts[rank].pop_back();
    }
    job.hear_all();
    ASSERT_EQ(job.decisions.size(), joins ? 5 : 4) << seed;
    for (const Decision& decision : job.decisions) {
      ASSERT_EQ(decision.outcome.message, "") << seed;
      ASSERT_EQ(decision.senders.size(), kRanks) << seed;
    }
  }
}

TEST(Merger, SendersOutsideTheWorldAreMalformed) {
  Negotiator negotiator({first_ranks(2)});
  std::string message;
  write_senders(message, Members{1, 2});
  write_leave(message);
  EXPECT_THROW(decide(negotiator, kNobody, message), Error);
}

}  // namespace
}  // namespace hvd
