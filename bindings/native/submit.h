#pragma once

#include "handle.h"
#include "tensors.h"

namespace hvd::python {

// Turns Python arguments into a request, naming any that has the wrong type.
//
// `inputs` is a tensor, a tuple of them, or None; `outputs` is like it, or None where the engine
// allocates them, and is what the handle gives unless there is a `finish`. `argument` is the op,
// the root rank or the splits. `keep` is anything else that must outlive the operation.
Handle submit(const TensorReader& reader, int collective, nb::handle inputs, nb::handle outputs,
              nb::handle name, nb::handle process_set, nb::handle argument, nb::handle prescale,
              nb::handle postscale, uint32_t flags, nb::handle keep, nb::handle finish);

}  // namespace hvd::python
