// What the kernels and XLA's handler share.
#pragma once

#include <horovod/horovod.hpp>
#include <span>
#include <string>
#include <string_view>

namespace hvd::tensorflow {

// An op's arguments. They are an input rather than attributes, since TensorFlow caches a kernel
// forever for each set of attributes, and has no attribute of type double. The input's text is the
// fields in order, separated by spaces.
struct OpCall {
  explicit OpCall(std::string_view text);

  // The request points into this object and into the spans.
  [[nodiscard]] hvd_request request(std::span<const hvd_tensor> inputs,
                                    std::span<const hvd_tensor> outputs) const;

  [[nodiscard]] bool keeps_shape() const { return horovod::keeps_shape(collective); }
  [[nodiscard]] bool is_ragged() const { return horovod::is_ragged(collective); }

  int collective = 0;
  int process_set = 0;
  int argument = 0;  // The op or the root; for alltoall, whether it has splits.
  double prescale = 1;
  double postscale = 1;
  uint32_t flags = 0;
  int by_iteration = 0;  // Iterations of a loop may overlap, so each needs a name of its own.
  std::string key;       // The rest of the text. Empty means unnamed.
};

// A library's own number for a type, and ours.
struct TypeNumber {
  int theirs;
  hvd_dtype ours;
};

int32_t find_dtype(std::span<const TypeNumber> numbers, int number);

// TensorFlow and XLA number their errors alike.
enum class ErrorCode : uint8_t {
  cancelled = 1,
  unknown = 2,
  invalid_argument = 3,
  failed_precondition = 9
};

ErrorCode code_of(const std::exception& error);

// Looks up a symbol in TensorFlow's loaded libraries. Returns null if it is not there.
void* find_in_tensorflow(const char* symbol);

}  // namespace hvd::tensorflow
