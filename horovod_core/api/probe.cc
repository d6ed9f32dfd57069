// Whether a plugin and its library can be loaded, found out as a job would.
#include "api/probe.h"

#include "backends/gpu/libraries.h"
#include "backends/mpi/library.h"
#include "engine/backend_choice.h"

namespace hvd {
namespace {

// Fills in `found` as it goes, so that an exception keeps what was already known.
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
