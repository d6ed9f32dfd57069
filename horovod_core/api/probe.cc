// Whether a plugin and its library can be loaded, found out as a job would.
#include "api/probe.h"

#include "backends/choice.h"
#include "backends/cuda/libraries.h"
#include "backends/mpi/library.h"

namespace hvd {
namespace {

// Leaves in `found` what is known by the time it throws.
void load(std::string_view part, Probe& found) {
  if (part == "gloo") {
    found.path = load_gloo().library();
  } else if (part == "mpi") {
    const MpiLibrary& library = load_mpi();
    found.path = library.path;
    found.version = library.plugin->version();
  } else if (part == "nccl") {
    found.path = load_nccl().path;
    found.version = load_nccl().version;
  } else {
    found.path = load_cuda().path;
    found.version = load_cuda().version;
    found.gpus = load_cuda().plugin->count_gpus();
  }
}

}  // namespace

Probe probe(std::string_view part) {
  if (part != "gloo" && part != "mpi" && part != "nccl" && part != "cuda") {
    throw_invalid("the part is '", part, "'; it must be gloo, mpi, nccl or cuda");
  }
  Probe found;
  try {
    load(part, found);
  } catch (const std::exception& error) {
    found.problem = error.what();
  }
  return found;
}

}  // namespace hvd
