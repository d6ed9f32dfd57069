# Included once cuda.h has been found. With HOROVOD_NVCC, the plugin holds our kernels.
horovod_plugin(cuda backends/cuda/plugin.cc "${HOROVOD_CUDA_INCLUDE_DIR}" ${CMAKE_DL_LIBS})
if(HOROVOD_NVCC)
  horovod_held_by(cuda_kernels cuda)
  # Machine code for each architecture, and PTX of the first, which any later GPU can compile.
  list(TRANSFORM HOROVOD_CUDA_ARCHITECTURES REPLACE "^(.+)$" "-gencode=arch=compute_\\1,code=sm_\\1"
    OUTPUT_VARIABLE targets)
  list(GET HOROVOD_CUDA_ARCHITECTURES 0 oldest)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/gpu_copy.fatbin)
  add_custom_command(OUTPUT ${image}
    COMMAND ${HOROVOD_NVCC} ${HOROVOD_NVCC_FLAGS} --expt-relaxed-constexpr --fmad=false
      ${targets} -gencode=arch=compute_${oldest},code=compute_${oldest}
      -I. -Iinclude kernels/gpu_copy.cu -o ${image}
    DEPENDS kernels/gpu_copy.cu kernels/gpu_copy.h kernels/gpu_copy_thread.h base/types.h
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)
  set_source_files_properties(backends/cuda/plugin.cc PROPERTIES
    OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS HOROVOD_KERNEL_IMAGE="${image}")
endif()
