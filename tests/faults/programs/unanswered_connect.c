// A connect() that never returns to Gloo, which alone connects from a rank's other threads.

#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTBEGIN(concurrency-mt-unsafe)
int connect(int socket, const void* address, unsigned size) {
  if (getenv("HOROVOD_RANK") && gettid() != getpid()) {
    write(1, "connecting\n", 11);
    if (chdir(getenv("TEST_EVENTS")) == 0) mkdir("connecting", 0700);
    sleep(1000);
  }
  return (int)syscall(SYS_connect, socket, address, size);
}
// NOLINTEND(concurrency-mt-unsafe)
