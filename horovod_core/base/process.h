// This process's ancestors and limits.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <span>
#include <vector>

namespace hvd {

// The parent first. The list ends where /proc shows no more.
std::vector<pid_t> ancestors();

// How many processes in a row, from this one up through its ancestors, were started with the values
// that `variables` have now. It is 0 if this process has set one itself.
size_t generations_sharing(std::span<const char* const> variables);

// Raises the soft limit on open files, as far as the hard limit allows, so that `sockets` of ours
// leave the program the 1,024 files that it usually has.
void make_room_for(size_t sockets);

}  // namespace hvd
