// Drives a Negotiator with no threads and no memory to share.
#pragma once

#include <numeric>

#include "protocol/negotiator.h"

namespace hvd {

inline Members first_ranks(int count) {
  Members members(static_cast<size_t>(count));
  std::iota(members.begin(), members.end(), 0);
  return members;
}

inline std::string announcing(const Key& key,
                              OpParams params = {.collective = Collective::allreduce},
                              const std::vector<int64_t>& shape = {4},
                              DType dtype = DType::float32) {
  Announcement announcement;
  announcement.signature.params = params;
  if (moves_data(params.collective) || changes_process_sets(params.collective)) {
    announcement.signature.add_tensor({dtype, HVD_CPU, shape});
  }
  std::string message;
  write_announcement(message, key, announcement);
  return message;
}

inline std::vector<Decision> decide(Negotiator& negotiator, int sender, std::string_view message) {
  std::vector<Decision> decisions;
  negotiator.apply(sender, message, decisions);
  return decisions;
}

}  // namespace hvd
