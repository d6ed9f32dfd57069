if(SKBUILD)
  install(DIRECTORY torch DESTINATION horovod PATTERN __pycache__ EXCLUDE)
endif()

# Header-only: a program compiles it against its own LibTorch, so no ABI is fixed here.
add_library(libtorch INTERFACE)
add_library(horovod::libtorch ALIAS libtorch)
target_include_directories(libtorch INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/libtorch>)
target_link_libraries(libtorch INTERFACE horovod)
target_compile_features(libtorch INTERFACE cxx_std_17)
install(TARGETS libtorch EXPORT horovod-targets)
install(DIRECTORY libtorch/horovod DESTINATION ${HOROVOD_INCLUDEDIR})
