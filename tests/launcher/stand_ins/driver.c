// A CUDA driver that answers what a probe asks, and no more. checked_host.py sets the macros.
#include <signal.h>
#include <string.h>

#ifndef VERSION
#define VERSION 13000
#define GPUS 1
#define SIGNAL_ON_INIT 0
#endif

static int init(unsigned flags) {
  (void)flags;
  if (SIGNAL_ON_INIT) raise(SIGNAL_ON_INIT);
  return GPUS ? 0 : 100;
}

static int count(int* gpus) {
  *gpus = GPUS;
  return 0;
}

static int unsupported(void) { return 801; }

// NOLINTBEGIN(readability-identifier-naming,misc-unused-parameters)
int cuDriverGetVersion(int* version) {
  *version = VERSION;
  return 0;
}

int cuGetProcAddress(const char* name, void** address, int version, unsigned long flags) {
  *address = (void*)unsupported;
  if (strcmp(name, "cuInit") == 0) *address = (void*)init;
  if (strcmp(name, "cuDeviceGetCount") == 0) *address = (void*)count;
  return 0;
}
// NOLINTEND(readability-identifier-naming,misc-unused-parameters)
