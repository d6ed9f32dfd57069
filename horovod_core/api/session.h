// The one job that this process is in. Any thread may call these.
#pragma once

#include <horovod/horovod.h>

#include <memory>

#include "engine/engine.h"

namespace hvd::session {

void start(const hvd_init_options& options);
void stop();

[[nodiscard]] bool is_started();

// Both throw before start(). In a forked child, only engine() does.
[[nodiscard]] hvd_place place();
[[nodiscard]] std::shared_ptr<Engine> engine();

// Null where engine() would throw.
[[nodiscard]] std::shared_ptr<Engine> engine_if_usable();

}  // namespace hvd::session
