#pragma once

#include "handle.h"
#include "tensors.h"

namespace hvd::python {

// Turns Python arguments into a request, naming any that has the wrong type.
//
// `inputs` is a tensor, a tuple of them, or None; `outputs` is like it, or None unless the
// collective keeps their shapes, and is what the handle gives unless there is a `finish`.
// `argument` is the op, the root rank or the splits; under HVD_ROOTED, a pair of that and the root
// rank. `keep` is anything else that must outlive the operation.
Handle submit(const TensorReader& reader, int collective, nb::handle inputs, nb::handle outputs,
              nb::handle name, nb::handle process_set, nb::handle argument, nb::handle prescale,
              nb::handle postscale, uint32_t flags, nb::handle keep, nb::handle finish);

// A collective on one ordinary tensor, with no Python code on the way: for a small
// tensor, that code would take longer than the reduction. The callables are the framework's.
struct FastPath {
  TensorReader reader;
  nb::object is_special;  // Whether a real tensor's memory does not simply hold its values.
  nb::object memory_of;   // What keeps that memory alive.
  nb::object empty_like;
  nb::object from_capsule;
  nb::object mark_written;  // Takes a tuple of tensors.
  // For complex, opaque and special tensors. It takes the arguments below, with the flags before
  // `in_place`.
  nb::object otherwise;

  // Gives the handle; or if it `waits`, the result. An alltoall takes no splits here.
  [[nodiscard]] nb::object begin(bool waits, int collective, nb::handle tensor, nb::handle name,
                                 nb::handle process_set, nb::handle argument, nb::handle prescale,
                                 nb::handle postscale, bool in_place) const;
};

}  // namespace hvd::python
