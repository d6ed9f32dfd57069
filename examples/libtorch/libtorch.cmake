# Defines cpu_torch. find_package(Torch) works as well, but with a CUDA build of PyTorch it demands
# a matching CUDA toolkit, which a program that stays on the CPU does not need.
find_path(TORCH_INCLUDE_DIR ATen/ATen.h REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
find_library(C10_LIBRARY c10 REQUIRED)

add_library(cpu_torch INTERFACE)
target_include_directories(cpu_torch SYSTEM INTERFACE
  ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
target_link_libraries(cpu_torch INTERFACE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})
target_compile_features(cpu_torch INTERFACE cxx_std_20)
