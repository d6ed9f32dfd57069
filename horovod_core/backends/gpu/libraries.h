// Finds the CUDA driver and NCCL, and opens their plugins. Any thread may call these. The first
// success holds for the life of the process; a failure says why, and what to do.
#pragma once

#include <string>

#include "backends/cuda/driver.h"
#include "backends/nccl/nccl_plugin.h"

namespace hvd {

template <typename Plugin>
struct GpuLibrary {
  const Plugin* plugin;
  std::string path;
  int version_code;
  std::string version;  // Such as "12.4" or "2.21.5".
};

const GpuLibrary<CudaPlugin>& load_cuda();
const GpuLibrary<NcclPlugin>& load_nccl();

}  // namespace hvd
