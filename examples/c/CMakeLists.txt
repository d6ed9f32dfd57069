cmake_minimum_required(VERSION 3.21)
project(sum LANGUAGES C)

find_package(horovod 1.0 REQUIRED)

add_executable(sum sum.c)
target_link_libraries(sum PRIVATE horovod::horovod)
