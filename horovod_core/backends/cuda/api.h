// The entry points of the CUDA driver that we use.
#pragma once

#include <cuda.h>

namespace hvd {

// Every function is looked up at this driver version, the first with cuGetProcAddress, so the
// version of the headers that we build with does not matter.
inline constexpr int kOldestDriver = 11030;

// clang-format off
#define HVD_CUDA_FUNCTIONS(X)                                                                     \
  X(cuInit) X(cuGetErrorName) X(cuGetErrorString)                                                 \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetPCIBusId)               \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent)                              \
  X(cuCtxGetDevice) X(cuCtxSynchronize)                                                           \
  X(cuCtxGetStreamPriorityRange) X(cuThreadExchangeStreamCaptureMode)                             \
  X(cuStreamCreateWithPriority) X(cuStreamDestroy) X(cuStreamIsCapturing) X(cuStreamWaitEvent)    \
  X(cuEventCreate) X(cuEventRecord) X(cuEventQuery)                                               \
  X(cuMemPoolCreate) X(cuMemPoolSetAttribute) X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync)        \
  X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemcpyAsync) X(cuMemcpy3DAsync) X(cuMemsetD8Async)       \
  X(cuPointerGetAttributes) X(cuMemcpyPeerAsync) X(cuMemcpy3DPeerAsync)                           \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel)
// clang-format on

// cuda.h renames some of these by macro, but does so both here and at each use.
struct CudaApi {
#define HVD_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  HVD_CUDA_FUNCTIONS(HVD_MEMBER)
#undef HVD_MEMBER
};

}  // namespace hvd
