#pragma once

#include "tensors.h"

namespace hvd::python {

// A hash of a tensor's memory, to tell whether ranks hold the same values. Unless `whole`, it reads
// at most a kilobyte, from places spread over the tensor. None if the tensor has gaps.
nb::object fingerprint(const TensorReader& reader, nb::handle tensor, bool whole);

}  // namespace hvd::python
