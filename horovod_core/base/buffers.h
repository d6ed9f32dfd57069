// Host memory for results and for staging.
#pragma once

#include <cstddef>
#include <memory>

namespace hvd {

struct FreeBuffer {
  void operator()(std::byte* data) const noexcept;
};
using Buffer = std::unique_ptr<std::byte, FreeBuffer>;

// Uninitialised, aligned for any vector, and never null.
Buffer allocate_buffer(size_t bytes);

// While an instance exists, the last few large buffers that were freed are kept for reuse: the
// kernel takes about as long to zero new pages as a collective takes to fill them. It may reclaim
// their pages if memory runs short. Any thread may use it.
class SpareBuffers {
 public:
  static constexpr int kTicksKept = 10;

  SpareBuffers();
  SpareBuffers(const SpareBuffers&) = delete;
  SpareBuffers& operator=(const SpareBuffers&) = delete;
  ~SpareBuffers();

  // Frees those that have been unused for kTicksKept calls.
  static void tick();
};

}  // namespace hvd
