# Sets HOROVOD_GLOO_LIBRARY and HOROVOD_GLOO_INCLUDE_DIR, which are false if Gloo is not built.
function(horovod_find_gloo)
  set(HOROVOD_GLOO_LIBRARY "" PARENT_SCOPE)
  set(HOROVOD_GLOO_INCLUDE_DIR "" PARENT_SCOPE)
  horovod_return_if_omitted(gloo)
  if(HOROVOD_WHY_NO_GLOO)  # From whoever builds for others, who are not expected to build again.
    horovod_omitted(gloo "${HOROVOD_WHY_NO_GLOO}")
    return()
  endif()
  horovod_path_setting(library HOROVOD_GLOO_LIBRARY)
  horovod_path_setting(include_folders HOROVOD_GLOO_INCLUDE_DIR)
  set(remedy "run `apt install libgloo-dev`")

  if(NOT library)
    set(prefixes ${horovod_environments})
    if(NOT CMAKE_CROSSCOMPILING)
      list(APPEND prefixes /usr/local /usr)
    endif()
    list(TRANSFORM prefixes APPEND /lib OUTPUT_VARIABLE folders)
    find_library(found gloo HINTS ${folders} NO_CACHE)
    if(NOT found)
      horovod_missing(gloo PROBLEM "Gloo's libgloo.so was not found" SEARCHED ${folders}
        REMEDY "${remedy}")
      return()
    endif()
    set(library ${found})
  endif()

  # Only beside the library: PyTorch has headers of another Gloo, with no library of their own.
  if(include_folders)
    set(remedy "correct or unset HOROVOD_GLOO_INCLUDE_DIR")
  else()
    file(REAL_PATH ${library} folder)
    cmake_path(GET folder PARENT_PATH folder)
    foreach(level RANGE 1)  # lib, or lib/<architecture>
      cmake_path(GET folder PARENT_PATH folder)
      cmake_path(APPEND folder include OUTPUT_VARIABLE include)
      list(APPEND include_folders ${include})
    endforeach()
  endif()
  set(header gloo/transport/tcp/device.h)
  horovod_first_with(include ${header} ${include_folders})
  if(NOT include)
    horovod_missing(gloo PROBLEM "${header} was not found" SEARCHED ${include_folders}
      REMEDY "${remedy}")
    return()
  elseif(include STREQUAL horovod_unreachable)
    horovod_missing(gloo PROBLEM "the system's Gloo was of no use to a compiler with its own sysroot"
      REMEDY "set CXX to the system's g++")
    return()
  endif()
  horovod_read_version(version ${include}/gloo/config.h
    GLOO_VERSION_MAJOR GLOO_VERSION_MINOR GLOO_VERSION_PATCH)
  horovod_built(gloo VERSION "${version}" FROM ${library})
  set(HOROVOD_GLOO_LIBRARY ${library} PARENT_SCOPE)
  set(HOROVOD_GLOO_INCLUDE_DIR ${include} PARENT_SCOPE)
endfunction()

horovod_find_gloo()
