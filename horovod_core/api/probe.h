#pragma once

#include <string>

namespace hvd {

struct Probe {
  std::string problem;
  std::string path;
  std::string version;
  int gpus = 0;
};

// `part` is "gloo", "mpi", "nccl" or "cuda".
Probe probe(std::string_view part);

}  // namespace hvd
