#pragma once

#include "errors.h"

namespace hvd::python {

// Tells a framework which tensors we write in place. For small ones that call costs more than
// their reduction, so they may be saved up until the script next waits or polls: it may not look at
// them before then. Used under the GIL.
class VersionBumps {
 public:
  static void defer(nb::handle mark_written, nb::handle tensor) {
    constexpr size_t kMostSaved = 1024;
    Saved& all = saved();
    if (!all.mark_written.is(mark_written) || all.tensors.size() >= kMostSaved) flush();
    all.mark_written = nb::borrow(mark_written);
    all.tensors.append(tensor);
  }

  static void flush() {
    Saved& all = saved();
    if (!all.tensors.empty()) all.mark_written(nb::tuple(std::exchange(all.tensors, nb::list())));
  }

 private:
  struct Saved {
    nb::object mark_written;
    nb::list tensors;
  };

  // Never destroyed: by then there is no Python to give the objects back to.
  static Saved& saved() {
    static auto* const kSaved = new Saved;  // NOLINT(*-owning-memory)
    return *kSaved;
  }
};

}  // namespace hvd::python
