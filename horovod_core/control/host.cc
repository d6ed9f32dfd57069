#include "control/host.h"

#include <fcntl.h>
#include <unistd.h>

namespace hvd {
namespace {

struct flock lock_of(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

// The id alone would not do: ranks in containers of their own may all be process 1.
uint64_t this_process() {
  static const uint64_t kSalt = random_word() << 32;
  return kSalt | static_cast<uint64_t>(getpid());
}

}  // namespace

size_t Host::board_bytes(int size) {
  return round_up(sizeof(Board) + static_cast<size_t>(size) * sizeof(uint64_t), kMappingUnit);
}

Host::Host(FileDescriptor memory, Topology topology, bool cores_are_shared)
    : memory_(std::move(memory)),
      topology_(std::move(topology)),
      rank_(topology_.place().local_rank),
      size_(topology_.place().local_size),
      cores_are_shared_(cores_are_shared),
      mapping_(memory_, 0, board_bytes(size_)),
      board_(mapping_.at<Board>(0)),
      processes_(mapping_.at<std::atomic<uint64_t>>(sizeof(Board))) {
  struct flock lock = lock_of(rank_);
  if (fcntl(memory_.get(), F_SETLK, &lock) != 0) throw_errno("init: cannot lock shared memory");
  // Release: whoever sees this rank here also finds its lock.
  processes_[rank_].store(this_process(), std::memory_order_release);
}

void Host::patrol() {
  // Relaxed: at worst, two threads both look.
  const auto now = Clock::now();
  if (now < next_patrol_.load(std::memory_order_relaxed)) return;
  next_patrol_.store(now + kPatrolInterval / 2, std::memory_order_relaxed);

  for (int rank = 0; rank < size_; ++rank) {
    // A process never sees its own locks, so ranks that share ours cannot be checked.
    const uint64_t process = processes_[rank].load(std::memory_order_acquire);
    if (process == 0 || process == this_process()) continue;
    struct flock lock = lock_of(rank);
    if (fcntl(memory_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK) continue;
    if (processes_[rank].load(std::memory_order_acquire) == 0) continue;  // It has just left.
    const int culprit = topology_.neighbours()[static_cast<size_t>(rank)];
    fail({Status::peer_lost,
          concat(topology_.describe(culprit), " (process ", process & UINT32_MAX,
                 ") has died: it crashed, was killed, or exited without shutting down"),
          culprit});
    return;
  }
}

void Host::leave() { processes_[rank_].store(0, std::memory_order_release); }

void Host::fail(const Outcome& cause) {
  State expected = State::running;
  if (!board_->state.compare_exchange_strong(expected, State::failing)) return;
  board_->status = cause.status;
  board_->culprit = cause.culprit;
  cause.message.copy(board_->message, sizeof(board_->message) - 1);
  board_->state.store(State::failed, std::memory_order_release);
}

Outcome Host::failure() const { return {board_->status, board_->message, board_->culprit}; }

}  // namespace hvd
