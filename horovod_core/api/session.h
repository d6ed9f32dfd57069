// The one job that this process is in. Any thread may call these.
#pragma once

#include <horovod/horovod.h>

#include <memory>

#include "engine/engine.h"

namespace hvd::session {

void start(const hvd_init_options& options);
void stop(std::string_view reason = "");

// Makes exit() call stop() before the exit handlers that libraries have registered so far.
void stop_first_at_exit();

[[nodiscard]] bool is_started();

// These throw before start(). In a forked child, only engine() does.
[[nodiscard]] hvd_place place();
[[nodiscard]] hvd_mpi_use mpi_use();
[[nodiscard]] std::shared_ptr<Engine> engine();

// Null where engine() would throw.
[[nodiscard]] std::shared_ptr<Engine> engine_if_usable();

}  // namespace hvd::session
