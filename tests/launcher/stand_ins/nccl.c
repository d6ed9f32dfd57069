// An NCCL that knows its version, and whose other functions fail. checked_host.py sets the macros.
#ifndef CUDA
#define CUDA "13.0"
#define OTHER_FUNCTIONS
#endif

#define FAILING(name) \
  int name(void) { return 3; }

const char banner[] = "NCCL version 2.21.5+cuda" CUDA;

int ncclGetVersion(int* version) {  // NOLINT(readability-identifier-naming)
  *version = 22105;
  return 0;
}

OTHER_FUNCTIONS
