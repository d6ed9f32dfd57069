// What the Gloo and MPI plugins do: send bytes from one rank of the world to another. Everything
// else is written once, above them.
#pragma once

#include <cstddef>
#include <functional>

namespace hvd {

struct Transfer {
  enum class Direction : bool { send, receive };

  Direction direction;
  int peer;
  int tag;  // Between two ranks, transfers with one tag are matched in the order of their posting.
  std::byte* data;
  size_t size;  // Not 0, less than 2^31, and the same on both sides.
};

// Whether the job has failed. Any thread may ask.
using GiveUp = std::function<bool()>;

// One thread at a time uses it. After it has thrown it may only be destroyed, and the memory of its
// transfers must never be used again, since they may not have been cancelled.
class Transport {
 public:
  virtual ~Transport() = default;

  // Starts a transfer, as part of a batch. Batches have small numbers, which may be used again.
  virtual void post(size_t batch, const Transfer& transfer) = 0;

  // Waits for a batch. Throws if a transfer fails, or soon after its GiveUp has become true.
  virtual void finish(size_t batch) = 0;

  // Called when a collective's last batch has finished. The next call may be much later.
  virtual void rest() {}
};

}  // namespace hvd
