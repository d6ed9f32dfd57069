# Looking for headers. The folders are always a plain list, so that a failure can name them.

# A compiler with a C library of its own, such as conda's, cannot use headers in the system's folder.
set(horovod_unreachable "")
if(NOT "/usr/include" IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  set(horovod_unreachable /usr/include)
endif()

# Sets horovod_environments to the prefixes of the environment that is being installed into and of
# the active ones, and horovod_sites to their folders of Python packages.
function(horovod_find_environments)
  set(prefixes "")
  set(sites "")
  if(NOT CMAKE_CROSSCOMPILING)
    set(pythons ${Python_EXECUTABLE})
    foreach(prefix IN ITEMS $ENV{VIRTUAL_ENV} $ENV{CONDA_PREFIX})
      list(APPEND pythons ${prefix}/bin/python)
    endforeach()
    list(REMOVE_DUPLICATES pythons)
    foreach(python IN LISTS pythons)
      cmake_path(GET python PARENT_PATH bin)
      cmake_path(GET bin PARENT_PATH prefix)
      list(APPEND prefixes ${prefix})
      execute_process(COMMAND ${python} -c "import site
print(*site.getsitepackages(), *[site.USER_SITE] * bool(site.ENABLE_USER_SITE), sep=';', end='')"
        OUTPUT_VARIABLE folders ERROR_QUIET TIMEOUT 60)
      list(APPEND sites ${folders})
    endforeach()
  endif()
  string(REPLACE ":" ";" from_environment "$ENV{CMAKE_PREFIX_PATH}")
  list(APPEND prefixes ${CMAKE_PREFIX_PATH} ${from_environment})
  # The build tool adds folders of its own, which are gone by the time that anyone reads of them.
  list(FILTER prefixes EXCLUDE REGEX "/(site|dist)-packages$")
  set(horovod_environments "${prefixes}" PARENT_SCOPE)
  set(horovod_sites "${sites}" PARENT_SCOPE)
endfunction()

# The first of the folders that holds `file`, or "".
function(horovod_first_with variable file)
  set(${variable} "" PARENT_SCOPE)
  foreach(folder IN LISTS ARGN)
    if(EXISTS "${folder}/${file}")
      set(${variable} "${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

# The prefix of a program on PATH, or "".
function(horovod_prefix_of variable program)
  string(REPLACE ":" ";" path "$ENV{PATH}")
  horovod_first_with(bin ${program} ${path})
  set(prefix "")
  if(bin)
    cmake_path(SET prefix NORMALIZE "${bin}/..")
    string(REGEX REPLACE "/$" "" prefix "${prefix}")
  endif()
  set(${variable} "${prefix}" PARENT_SCOPE)
endfunction()

# The values of a header's macros, joined by dots.
function(horovod_read_version variable header)
  set(numbers "")
  foreach(name IN LISTS ARGN)
    set(pattern "^# *define[ \t]+${name}[ \t]+\"?([0-9][0-9a-z.]*)")
    file(STRINGS "${header}" line REGEX "${pattern}" LIMIT_COUNT 1)
    if(line MATCHES "${pattern}")
      list(APPEND numbers ${CMAKE_MATCH_1})
    endif()
  endforeach()
  list(JOIN numbers . version)
  set(${variable} "${version}" PARENT_SCOPE)
endfunction()

# The first line of a compiler's output that says what is wrong.
function(horovod_first_error variable output)
  string(STRIP "${output}" output)
  string(REGEX MATCH "[^\n]*(error|fatal|not found)[^\n]*" line "${output}")
  if(line STREQUAL "")
    string(REGEX REPLACE "\n.*" "" line "${output}")
  endif()
  set(${variable} "${line}" PARENT_SCOPE)
endfunction()
