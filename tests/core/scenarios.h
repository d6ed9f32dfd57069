// What the ranks of a large job say, for the test and the benchmark of how negotiation scales.
// Each scenario returns whether it was decided as it should be.
#pragma once

#include "base/text.h"
#include "merging_job.h"

namespace hvd::scenario {

// As many as ResNet-50 has, in messages of 32.
inline constexpr size_t kGradients = 161;
inline constexpr size_t kGradientsPerMessage = 32;

template <typename MessageOf>
void each_says(MergingJob& job, const MessageOf& message_of) {
  for (int rank = 0; rank < job.size(); ++rank) job.say_alone(rank, message_of(rank));
  job.hear_all();
}

inline bool decided(const MergingJob& job, size_t count, Status status = Status::ok) {
  return job.decisions.size() == count &&
         std::ranges::all_of(job.decisions, [&](const Decision& decision) {
           return decision.outcome.status == status;
         });
}

inline std::string awaiting(const Key& key, uint16_t flags = 0) {
  return announcing(key, {.collective = Collective::allreduce, .flags = flags}) + blocked_on(key);
}

inline std::string ragged(Collective collective, std::vector<int64_t> rows) {
  Announcement announcement;
  announcement.signature.params.collective = collective;
  announcement.signature.add_tensor({DType::float32, HVD_CPU, std::vector<int64_t>{0, 64}});
  announcement.rows = std::move(rows);
  std::string message;
  write_announcement(message, make_key(0, "tokens"), announcement);
  return message;
}

inline bool step(MergingJob& job) {
  std::string message;
  for (size_t count = 1; count <= kGradients; ++count) {
    const Key key = make_key(0, concat("layer", count, ".conv.weight"));
    message += announcing(key, {.collective = Collective::allreduce}, {256, 256, 3, 3});
    if (count == kGradients) message += blocked_on(key);
    if (count < kGradients && count % kGradientsPerMessage != 0) continue;
    each_says(job, [&](int) { return std::string_view(message); });
    message.clear();
  }
  return decided(job, kGradients);
}

inline bool even_allgather(MergingJob& job) {
  each_says(job, [](int) { return ragged(Collective::allgather, {8}); });
  return decided(job, 1) && job.decisions[0].rows.back() == 8;
}

inline bool uneven_allgather(MergingJob& job) {
  each_says(job, [](int rank) { return ragged(Collective::allgather, {rank}); });
  return decided(job, 1) && job.decisions[0].rows.back() == job.size() - 1;
}

// Each rank sends 8 rows to each other, and keeps own_rows(rank).
template <typename OwnRows>
bool alltoall(MergingJob& job, const OwnRows& own_rows) {
  each_says(job, [&](int rank) {
    return ragged(Collective::alltoall, {8 * (job.size() - 1) + own_rows(rank), own_rows(rank)});
  });
  return decided(job, 1) && job.decisions[0].rows.back() == own_rows(job.size() - 1);
}

inline bool even_alltoall(MergingJob& job) {
  return alltoall(job, [](int) { return 8; });
}

inline bool uneven_alltoall(MergingJob& job) {
  return alltoall(job, [](int rank) { return 9 + rank; });
}

// All are blocked on rank 0 for long enough that it is reported.
inline bool late_rank(MergingJob& job) {
  const Key key = make_key(0, "loss");
  for (int rank = 1; rank < job.size(); ++rank) job.say_alone(rank, awaiting(key));
  job.wait_long();
  const bool is_known = job.agreed().who_holds_up(key) == 0;
  job.say_alone(0, awaiting(key));
  return is_known && decided(job, 1);
}

// Twice, rank 0 waits in a request that yields, and the others in another. The second is counted.
inline bool withdrawal(MergingJob& job) {
  const Key loss = make_key(0, "loss");
  for (int round = 0; round < 2; ++round) {
    job.traffic = {};
    job.decisions.clear();
    each_says(job, [&](int rank) {
      return rank == 0 ? awaiting(make_key(0, "backward"), HVD_YIELDING) : awaiting(loss);
    });
    job.wait_long();
    job.say_alone(0, announcing(loss));
  }
  return job.decisions.size() == 2 && job.decisions[0].outcome.status == Status::withdrawn;
}

// The odd ranks join, the even ones do one more allreduce, and then they join too.
inline bool join(MergingJob& job) {
  const std::string joining =
      announcing(make_key(0, Series::join, 0), {.collective = Collective::join});
  each_says(job, [&](int rank) { return rank % 2 == 1 ? joining : awaiting(make_key(0, "loss")); });
  const bool went_on = decided(job, 1);
  for (int rank = job.size() - 2; rank >= 0; rank -= 2) job.say_alone(rank, joining);
  return went_on && decided(job, 2) && job.decisions[1].value == 0;
}

// Of half the ranks.
inline bool add_process_set(MergingJob& job) {
  const Members half = first_ranks(job.size() / 2);
  const std::string message =
      announcing(make_key(0, Series::set_change, 0), {.collective = Collective::add_process_set},
                 {half.begin(), half.end()});
  each_says(job, [&](int) { return std::string_view(message); });
  return decided(job, 1) && job.agreed().process_sets().at(1) == half;
}

template <typename SizeOf>
bool mismatch(MergingJob& job, const SizeOf& size_of) {
  each_says(job, [&](int rank) {
    return announcing(make_key(0, "x"), {.collective = Collective::allreduce}, {size_of(rank)});
  });
  return decided(job, 1, Status::mismatch);
}

inline bool one_disagrees(MergingJob& job) {
  return mismatch(job, [](int rank) { return rank == 0 ? 5 : 4; }) &&
         job.decisions[0].outcome.culprit == 0;
}

inline bool all_disagree(MergingJob& job) {
  return mismatch(job, [](int rank) { return rank; });
}

inline bool end_of_job(MergingJob& job) {
  std::string message;
  write_leave(message);
  each_says(job, [&](int) { return message; });
  return std::ranges::all_of(first_ranks(job.size()),
                             [&](int rank) { return job.agreed().has_left(rank); });
}

}  // namespace hvd::scenario
