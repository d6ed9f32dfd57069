#pragma once

#include <functional>

#include "call.h"

namespace hvd::tensorflow {

// Runs `then` once the operation is done, on a thread of this library's: it may go on to run
// TensorFlow's next ops, which the engine's threads must not. Any thread may call these.
void when_done(hvd_handle handle, std::function<void()> then);

[[nodiscard]] bool has_pending_operations();

}  // namespace hvd::tensorflow
