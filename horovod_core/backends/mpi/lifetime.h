// MPI's life in this process: its start, its end, and the limits on calls that cannot be left.
#pragma once

#include <future>
#include <string>
#include <thread>

#include "backends/mpi/mpi_plugin.h"
#include "base/waiting.h"

namespace hvd {

// Starts MPI unless the program has, and then finalizes it when the process exits with status 0.
// `leave` is called before MPI ends, whoever ends it. One thread at a time calls this.
void start_mpi(const MpiPlugin& plugin, MpiThreads wanted, void (*leave)(),
               const WhileWaiting& while_waiting);

// While the job lacks a rank, or a request has been abandoned, MPI_Finalize gets only a few
// seconds.
void set_mpi_lacks_a_rank(bool lacks);

// Bounds an MPI call that cannot be interrupted. If the watchdog still exists after `limit`, not
// counting suspension, it exits the process, and mpirun then ends the job.
class Watchdog {
 public:
  Watchdog(Duration limit, std::string last_words);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

 private:
  std::promise<void> ended_;
  std::thread thread_;
};

}  // namespace hvd
