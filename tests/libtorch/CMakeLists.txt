# A project of its own, built by test_libtorch.py against an installed horovod-ng.
cmake_minimum_required(VERSION 3.21)
project(libtorch_tests LANGUAGES CXX)

add_subdirectory(../../examples/libtorch example)

find_package(horovod 1.0 REQUIRED)
find_package(GTest REQUIRED)
add_executable(adapter_test adapter_test.cc)
target_link_libraries(adapter_test PRIVATE horovod::libtorch cpu_torch GTest::gmock_main)
