# Sets HOROVOD_NVCC, which is false if the kernels are not built, HOROVOD_NVCC_FLAGS and
# HOROVOD_CUDA_ARCHITECTURES. The nvcc is always that of the toolkit whose headers were chosen.

# Those that HOROVOD_BUILD_CUDA_CC_LIST names, or else those of ours that nvcc knows; oldest first.
function(horovod_choose_architectures variable nvcc version)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE output ERROR_QUIET TIMEOUT 60)
  string(REGEX MATCHALL "[0-9]+" known "${output}")
  list(SORT known COMPARE NATURAL)
  horovod_setting(given HOROVOD_BUILD_CUDA_CC_LIST)
  string(REGEX MATCHALL "[^,; ]+" wanted "${given}")
  list(TRANSFORM wanted REPLACE "\\." "")
  set(unknown "${wanted}")
  list(REMOVE_ITEM unknown ${known})
  if(NOT unknown STREQUAL "")
    list(JOIN unknown ", " unknown)
    list(JOIN known "," choices)
    horovod_error("HOROVOD_BUILD_CUDA_CC_LIST names ${unknown}, which nvcc ${version} does not know.
Remedy: choose from ${choices}, or unset it.")
  endif()
  if(wanted STREQUAL "" OR NOT unknown STREQUAL "")
    # Code for X0 runs on every Xy, and PTX serves the rest.
    set(wanted 70 75 80 90 100 120)
  endif()
  set(chosen "")
  foreach(architecture IN LISTS known)
    if(architecture IN_LIST wanted)
      list(APPEND chosen ${architecture})
    endif()
  endforeach()
  set(${variable} ${chosen} PARENT_SCOPE)
endfunction()

# Sets `variable` to what nvcc says if it cannot build a kernel that includes what ours do.
function(horovod_try_nvcc variable nvcc architecture)
  set(source ${PROJECT_BINARY_DIR}/CMakeFiles/horovod_kernel.cu)
  file(WRITE ${source} "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n#include <string_view>
__global__ void trial(__half* value) { *value = __float2half(1); }\n")
  execute_process(COMMAND ${nvcc} ${ARGN} -arch=sm_${architecture} ${source} -o ${source}.fatbin
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output TIMEOUT 300)
  set(line "")
  if(NOT status EQUAL 0)
    horovod_first_error(line "${output}\nit ended with status ${status}")
  endif()
  set(${variable} "${line}" PARENT_SCOPE)
endfunction()

function(horovod_find_nvcc)
  set(HOROVOD_NVCC "" PARENT_SCOPE)
  horovod_return_if_omitted(cuda_kernels)
  if(NOT HOROVOD_CUDA_INCLUDE_DIR)
    horovod_missing_with(cuda_kernels cuda)
    return()
  endif()
  set(nvcc ${horovod_cuda_home}/bin/nvcc)
  set(another "set HOROVOD_CUDA_HOME to a CUDA Toolkit of 11.7 or later")
  if(NOT EXISTS ${nvcc})
    set(remedy "${horovod_cuda_remedy}")
    if(horovod_cuda_home MATCHES "/nvidia$")  # Before CUDA 13, pip's wheels have no nvcc.
      set(remedy "${another}")
    endif()
    horovod_missing(cuda_kernels PROBLEM "nvcc was not found" SEARCHED ${horovod_cuda_home}/bin
      REMEDY "${remedy}")
    return()
  endif()

  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE output ERROR_VARIABLE output TIMEOUT 60)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" release "${output}")
  set(version "${CMAKE_MATCH_1}")
  if(NOT version)
    horovod_first_error(line "${output}")
    horovod_missing(cuda_kernels PROBLEM "nvcc did not run" OUTPUT "${nvcc} said: ${line}"
      REMEDY "${another}")
    return()
  elseif(version VERSION_LESS 11.7)
    horovod_missing(cuda_kernels PROBLEM "nvcc was of CUDA ${version} (11.7 or later is needed)"
      SEARCHED ${horovod_cuda_home}/bin REMEDY "${another}")
    return()
  endif()
  horovod_return_without_cuda_headers(cuda_kernels "cuda_runtime.h;cuda_fp16.h;cuda_bf16.h"
    "${HOROVOD_CUDA_INCLUDE_DIR}")

  set(host ${CMAKE_CXX_COMPILER})
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(host $ENV{CUDAHOSTCXX})
  endif()
  list(TRANSFORM HOROVOD_CUDA_INCLUDE_DIR PREPEND -I OUTPUT_VARIABLE flags)
  list(APPEND flags --fatbin -std=c++17 -ccbin ${host} -Wno-deprecated-gpu-targets)
  horovod_choose_architectures(architectures ${nvcc} ${version})
  string(REGEX MATCH "^[0-9]+" oldest "${architectures}")
  horovod_try_nvcc(complaint ${nvcc} "${oldest}" ${flags})
  if(complaint MATCHES "unsupported (GNU|clang) version")
    horovod_missing(cuda_kernels PROBLEM "nvcc ${version} rejected the C++ compiler as too new"
      OUTPUT "${nvcc} said: ${complaint}"
      REMEDY "set CUDAHOSTCXX to an older g++, which only the kernels use")
    return()
  elseif(complaint)
    horovod_missing(cuda_kernels PROBLEM "nvcc ${version} could not compile a trial kernel"
      OUTPUT "${nvcc} said: ${complaint}"
      REMEDY "set CUDAHOSTCXX to a g++ that it supports, or HOROVOD_CUDA_HOME to another toolkit")
    return()
  endif()

  list(JOIN architectures " sm_" names)
  horovod_built(cuda_kernels VERSION ${version} DETAIL "sm_${names} + PTX" FROM ${nvcc})
  set(HOROVOD_NVCC ${nvcc} PARENT_SCOPE)
  set(HOROVOD_NVCC_FLAGS ${flags} PARENT_SCOPE)
  set(HOROVOD_CUDA_ARCHITECTURES ${architectures} PARENT_SCOPE)
endfunction()

horovod_find_nvcc()
