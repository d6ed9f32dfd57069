#pragma once

#include <horovod/horovod.h>
#include <nanobind/nanobind.h>

#include <string>

namespace hvd::python {

namespace nb = nanobind;

// Raises the Python exception for a failed call. A refused submission's is of two types at once.
[[noreturn]] void raise(hvd_status status, bool is_submission = false);

inline void check(hvd_status status) {
  if (status != HVD_OK) raise(status);
}

// Returns str(value). Do not write nb::str(x.attr("y")) instead: nanobind turns an accessor into
// any of its types unchecked, so c_str() would be null if the attribute were not a str.
std::string text_of(nb::handle value);

// Raises TypeError("`what` must be `expected`, not <the type of `value`>").
[[noreturn]] void raise_type_error(const char* what, const char* expected, nb::handle value);

void take_gil_back(PyThreadState* thread);

template <typename Call>
void check_without_gil(const Call& call) {
  PyThreadState* const thread = PyEval_SaveThread();
  const hvd_status status = call();
  take_gil_back(thread);
  check(status);
}

// For hvd_init_options.interrupted: runs Python's signal handlers, and says whether one raised.
int run_signal_handlers();

}  // namespace hvd::python
