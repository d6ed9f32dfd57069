cmake_minimum_required(VERSION 3.21)
project(horovod VERSION 1.1.0 LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "horovod-ng runs on Linux only; this is ${CMAKE_SYSTEM_NAME}.")
endif()

option(HOROVOD_BUILD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(HOROVOD_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${HOROVOD_WERROR}>:-Werror>)

# A wheel keeps the library, the headers and the CMake package inside the Python package.
if(SKBUILD)
  set(HOROVOD_LIBDIR horovod/lib)
  set(HOROVOD_INCLUDEDIR horovod/include)
else()
  include(GNUInstallDirs)
  set(HOROVOD_LIBDIR ${CMAKE_INSTALL_LIBDIR})
  set(HOROVOD_INCLUDEDIR ${CMAKE_INSTALL_INCLUDEDIR})
endif()

include(cmake/parts.cmake)
if(horovod_errors)  # Here, so that no call stack follows the message.
  message(FATAL_ERROR "${horovod_errors}")
endif()

add_subdirectory(horovod_core)
add_subdirectory(frameworks)
if(SKBUILD)
  add_subdirectory(bindings)
  add_subdirectory(launcher)
endif()
if(HOROVOD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/core)
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${HOROVOD_LIBDIR}/cmake/horovod)
write_basic_package_version_file(horovod-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT horovod-targets NAMESPACE horovod:: FILE horovod-config.cmake
  DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/horovod-config-version.cmake DESTINATION ${package_dir})
