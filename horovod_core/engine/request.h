#pragma once

#include <horovod/horovod.h>

#include "engine/messages.h"
#include "engine/negotiator.h"
#include "engine/operation.h"

namespace hvd {

// Checks a caller's request against its process set, and turns it into what this rank keeps and
// what it tells the others. The message of what it throws does not name the operation.
void read_request(const hvd_request& request, const Members& members, Operation& operation,
                  Announcement& announcement);

// The ranks of a new process set, checked and sorted.
Members read_members(hvd_rank_list ranks, int world_size);

}  // namespace hvd
