// A library that crashes as it loads. Given a PID_FILE, it writes its process's id there and hangs.
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) void start(void) {
#ifdef PID_FILE
  FILE* file = fopen(PID_FILE, "w");
  fprintf(file, "%d", getpid());
  fclose(file);
  pause();
#else
  fputs("bad luck", stderr);
  *(volatile int*)0 = 0;
#endif
}
