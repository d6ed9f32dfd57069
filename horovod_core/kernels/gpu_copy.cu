// Compiled to a fat binary, which the CUDA plugin holds and loads through the driver.
#include "kernels/gpu_copy_thread.h"

// As grid constants, the arguments are indexed where they lie, and not copied by each thread.
extern "C" __global__ void hvd_fused_copy(const __grid_constant__ hvd::FusedCopy copy) {
  hvd::gpu_copy::run_thread(copy, blockIdx.x, threadIdx.x);
}

extern "C" __global__ void hvd_strided_copy(const __grid_constant__ hvd::StridedCopy copy) {
  hvd::gpu_copy::run_thread(copy, blockIdx.x, threadIdx.x);
}
