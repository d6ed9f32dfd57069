#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

#include "base/json.h"
#include "thread_ranks.h"

namespace hvd::trace_test {
namespace {

using namespace std::chrono_literals;

class ScratchFile {
 public:
  [[nodiscard]] std::string path() const { return concat("/proc/self/fd/", file_.get()); }
  [[nodiscard]] std::string text() const {
    std::ifstream stream(path());
    return {std::istreambuf_iterator<char>(stream), {}};
  }
  void cut(size_t bytes) const {
    ASSERT_EQ(ftruncate(file_.get(), static_cast<off_t>(text().size() - bytes)), 0);
  }

 private:
  FileDescriptor file_{memfd_create("test", 0)};
};

size_t count_of(std::string_view word, std::string_view text) {
  size_t count = 0;
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

TEST(Json, AnyBytesMakeAValidString) {
  EXPECT_EQ(json_string("a\"\\\n\x7f é重🧠"), "\"a\\\"\\\\\\u000a\x7f é重🧠\"");
  // A stray continuation, a character that is cut short, an overlong one, and a surrogate.
  for (const std::string_view bad : {"\x80", "\xe9\x87", "\xe0\x80\xaf", "\xed\xa0\x80"}) {
    EXPECT_EQ(count_of("\\ufffd", json_string(bad)), bad.size());
  }
}

TEST(ClockEstimate, TrustsTheQuickestRoundTripUntilTheClocksMayHaveDrifted) {
  const Clock::time_point start(1h);
  ClockEstimate estimate;
  estimate.add(start, start + 5s + 1ms, start + 2ms);
  estimate.add(start + 1s, start + 6s + 1ms, start + 1s + 40ms);
  EXPECT_EQ(estimate.lead(), 5s);
  estimate.add(start + 1h, start + 1h + 7s + 20ms, start + 1h + 40ms);
  EXPECT_EQ(estimate.lead(), 7s);
  estimate.add(start + 2h, start + 2h + 1ms, start + 2h + 9ms);
  EXPECT_EQ(estimate.lead(), 0s);
}

TEST(TimelineFile, GoesOnBehindTheLastWholeEventOfAWriterThatWasKilled) {
  const ScratchFile file;
  TimelineFile(file.path(), false).append(",\n{\"a\":1},\n{\"b\":2}");
  file.cut(6);
  TimelineFile(file.path(), true).append(",\n{\"c\":3}");
  EXPECT_THAT(file.text(), testing::EndsWith("\"format\":1}},\n{\"a\":1},\n{\"c\":3}\n]\n"));
}

TEST(Timeline, HasEveryRanksOperationsHoweverItIsStartedAndStopped) {
  for (const std::string_view hosts : {"a", "aaa", "abab"}) {
    const ScratchFile file;
    run_ranks(hosts, [&](Engine& engine, int rank) {
      for (int round = 0; round < 3; ++round) {
        engine.start_timeline(file.path(), true);
        for (int step = 0; step < 20; ++step) {
          std::vector<int32_t> values(50, rank);
          engine.wait(*start(engine, HVD_ALLREDUCE, values, [](hvd_request&) {}));
        }
      }
    });
    EXPECT_EQ(count_of("\"ALLREDUCE\"", file.text()), 20 * hosts.size());
  }
}

TEST(Host, ANeighbourIsFrozenOnlyAfterItsTimeAndOnlyWhileThisRankRuns) {
  const FileDescriptor memory(memfd_create("test", 0));
  const auto host_of = [&](int rank) {
    return Host(FileDescriptor(dup(memory.get())), Topology(rank, {{"a", ""}, {"a", ""}}), true,
                {400ms, "of the test"});
  };
  Host watcher = host_of(0);
  const Host frozen = host_of(1);
  std::this_thread::sleep_for(500ms);
  watcher.beat();
  ASSERT_FALSE(watcher.has_failed());
  for (; watcher.running_time() < 1s; watcher.beat()) std::this_thread::sleep_for(10ms);
  ASSERT_TRUE(frozen.has_failed());
  EXPECT_EQ(frozen.failure().culprit, 1);
}

}  // namespace
}  // namespace hvd::trace_test
