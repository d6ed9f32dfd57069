#pragma once

#include <atomic>
#include <cstddef>

#include "base/error.h"
#include "base/resources.h"
#include "base/types.h"
#include "base/waiting.h"
#include "control/topology.h"

namespace hvd {

// What the ranks of one host share: a memory file, who is alive, and why the job failed.
//
// Each rank holds a POSIX lock on one byte of the file. The kernel drops it when the process ends,
// however it ends, and a forked child does not inherit it; so a free byte is a dead rank. Any
// thread may call any method.
class Host {
 public:
  // The start of the file is this class's and the channel's. Back ends use what follows.
  static constexpr size_t kChannelBytes = size_t{1} << 20;

  Host(FileDescriptor memory, Topology topology, bool cores_are_shared);
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() = default;

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] int local_rank() const { return rank_; }
  [[nodiscard]] int local_size() const { return size_; }
  [[nodiscard]] bool cores_are_shared() const { return cores_are_shared_; }

  [[nodiscard]] const FileDescriptor& memory() const { return memory_; }
  [[nodiscard]] size_t channel_offset() const { return board_bytes(size_); }
  [[nodiscard]] size_t reserved_bytes() const { return channel_offset() + kChannelBytes; }

  // Fails the job if a rank has died. Does nothing if it has just been done.
  void patrol();

  // From now on, this rank's end is no failure.
  void leave();

  // Fails the job on every rank of this host, whose relay tells the others. Only the first cause is
  // kept.
  void fail(const Outcome& cause);

  [[nodiscard]] bool has_failed() const {
    // Acquire: the cause was written before the state.
    return board_->state.load(std::memory_order_acquire) == State::failed;
  }
  [[nodiscard]] Outcome failure() const;

 private:
  enum class State : uint32_t { running, failing, failed };

  struct alignas(kCacheLine) Board {
    std::atomic<State> state;
    Status status;
    int culprit;
    char message[2048];
  };

  static size_t board_bytes(int size);

  FileDescriptor memory_;
  Topology topology_;
  int rank_;
  int size_;
  bool cores_are_shared_;
  SharedMapping mapping_;
  Board* board_;
  std::atomic<uint64_t>* processes_;  // By local rank: its process, or 0 if it is not here.
  std::atomic<Clock::time_point> next_patrol_{};
};

}  // namespace hvd
