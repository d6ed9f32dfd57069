if(NOT TARGET horovod_nccl)
  return()
endif()
add_subdirectory(stand_in)

add_executable(gpu_tests gpu_test.cc)
target_include_directories(gpu_tests PRIVATE ../core)
target_link_libraries(gpu_tests PRIVATE horovod_objects stand_in_nccl GTest::gmock GTest::gtest_main)
target_compile_options(gpu_tests PRIVATE -O0)
add_dependencies(gpu_tests horovod_cuda horovod_nccl)
# The core looks for its plugins beside itself, and here it is part of the program.
set_target_properties(gpu_tests PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/horovod_core)
gtest_discover_tests(gpu_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 120)
