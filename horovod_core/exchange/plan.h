#pragma once

#include <deque>
#include <unordered_map>

#include "exchange/agreement.h"
#include "exchange/bucket.h"

namespace hvd {

// An optimizer's buckets, which are the same on every rank. It is replaced when other gradients
// become due, or the autotuner tries other settings.
class Plan {
 public:
  Plan() = default;

  // `ids` are in the order in which their gradients are expected to arrive. `request` has the op,
  // the scales and the flags. The ranks compare the parameters first, and throw if they differ.
  Plan(Link& link, const Adapter& adapter, const std::string& name, std::vector<uint64_t> ids,
       const hvd_request& request, size_t bucket_count, Trial trial);

  [[nodiscard]] Trial trial() const { return trial_; }
  [[nodiscard]] std::span<const hvd_parameter> parameters() const { return parameters_; }
  [[nodiscard]] bool has(uint64_t id) const { return places_.contains(id); }
  [[nodiscard]] std::deque<Bucket>& buckets() { return buckets_; }
  [[nodiscard]] size_t held_bytes() const;

  // Returns the bucket that this arrival has filled, if any.
  Bucket* arrived(uint64_t id, const hvd_stream* stream);

  [[nodiscard]] std::vector<Sent> sent(std::span<const hvd_slot> slots) const;

  // Marks which slots are due. Returns false if another plan is needed.
  bool mark_due(std::span<const hvd_slot> slots, std::span<const size_t> due);

  // After mark_due(): the order for that plan.
  [[nodiscard]] std::vector<uint64_t> next_order(std::span<const hvd_slot> slots,
                                                 std::span<const size_t> due);

  // After mark_due(): the slots have been reduced.
  void record_exchange();

  // Throws on every rank, naming the first difference, unless all have the same parameters.
  void compare_parameters(Link& link, const Adapter& adapter, const std::string& name);

 private:
  struct Place {
    size_t bucket;
    size_t position;
  };

  Bucket::Slot& slot_of(uint64_t id);

  Trial trial_;
  std::vector<uint64_t> ids_;
  std::vector<hvd_parameter> parameters_;  // In the same order, without their descriptions.
  std::deque<Bucket> buckets_;
  std::unordered_map<uint64_t, Place> places_;
};

}  // namespace hvd
