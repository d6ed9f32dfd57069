find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind 3 CONFIG REQUIRED)

# Split mode: one abi3 module for every Python from 3.10 on.
nanobind_add_module(_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
  native/errors.cc native/fingerprint.cc native/handle.cc
  native/module.cc native/submit.cc native/tensors.cc)
target_link_libraries(_core PRIVATE horovod::horovod)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")

install(TARGETS _core LIBRARY DESTINATION horovod/common)
install(DIRECTORY horovod DESTINATION . PATTERN __pycache__ EXCLUDE)
install(FILES _horovod_ng_guard.py horovod-ng.pth DESTINATION .)
