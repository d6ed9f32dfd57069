// Which gradients share a bucket. Every rank makes the same cuts from the same facts.
#pragma once

#include <horovod/exchange.h>

#include <algorithm>
#include <map>
#include <span>
#include <vector>

namespace hvd {

// Each bucket's positions in `parameters`, which come in the order of their gradients. With a
// `count`, there are that many buckets, or fewer if some would be empty. Otherwise each group is
// one bucket, and the rest fill buckets of at most `most_bytes`, unless one is larger by itself.
inline std::vector<std::vector<size_t>> cut_buckets(std::span<const hvd_parameter> parameters,
                                                    size_t count, size_t most_bytes) {
  std::vector<std::vector<size_t>> buckets;
  const size_t total = parameters.size();
  for (size_t part = 0, next = 0; part < std::min(count, total); ++part) {
    buckets.emplace_back();
    for (; next < total * (part + 1) / std::min(count, total); ++next)
      buckets.back().push_back(next);
  }
  if (count > 0) return buckets;

  std::map<int32_t, size_t> bucket_of;  // By group; and for -1, the bucket that is being filled.
  size_t room = 0;
  for (size_t i = 0; i < total; ++i) {
    const int32_t group = std::max(parameters[i].group, -1);
    if (!bucket_of.contains(group) || (group < 0 && parameters[i].bytes > room)) {
      bucket_of[group] = buckets.size();
      buckets.emplace_back();
      if (group < 0) room = most_bytes;
    }
    buckets[bucket_of[group]].push_back(i);
    if (group < 0) room -= std::min<size_t>(room, parameters[i].bytes);
  }
  return buckets;
}

}  // namespace hvd
