# cmake -S . -B build -DCMAKE_PREFIX_PATH="<horovod.cmake_prefix_path>;<torch's folder>"
cmake_minimum_required(VERSION 3.21)
project(train LANGUAGES CXX)

find_package(horovod 1.0 REQUIRED)
include(libtorch.cmake)

add_executable(train train.cc)
target_link_libraries(train PRIVATE horovod::libtorch cpu_torch)
