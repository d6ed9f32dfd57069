// Which back end a job gets.
#pragma once

#include "backends/backend.h"
#include "backends/gloo/gloo.h"
#include "bootstrap/bootstrap.h"
#include "host/host.h"

namespace hvd {

const GlooPlugin& load_gloo();

// Every rank calls this together. The back end must not outlive the host or the controller.
std::unique_ptr<Backend> make_backend(const Settings& settings, Controller& controller, Host& host,
                                      const std::vector<std::string>& address_toward,
                                      const InterruptCheck& interrupted);

}  // namespace hvd
