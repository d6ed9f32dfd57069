#pragma once

#include <horovod/horovod.h>

#include <span>
#include <vector>

#include "backends/gpu/flight.h"

namespace hvd {

// What ties one operation to its caller's streams. The driving thread adds the flights before the
// operation is done, and from then on any thread may ask about them.
class GpuUse {
 public:
  // Marks how far the caller has got on the tensor's stream. Throws if that GPU cannot be used.
  void mark_ready(const hvd_tensor& tensor);
  void list_ready(std::vector<const Event*>& events) const;

  void add(const std::shared_ptr<const Flight>& flight);

  // Whether the GPU is done with the tensors, or can do no more.
  [[nodiscard]] bool has_landed() const noexcept;
  [[nodiscard]] bool has_failed() const;

  // Throws why the results are worthless, if they are known to be.
  void check() const;

  // Makes what is queued on a stream from now on wait for the results.
  void hold_back(hvd_stream stream) const;

 private:
  struct Mark {
    hvd_stream stream;
    std::unique_ptr<Event> event;
  };

  std::vector<Mark> marks_;
  std::vector<std::shared_ptr<const Flight>> flights_;
};

}  // namespace hvd
