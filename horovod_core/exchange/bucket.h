#pragma once

#include <vector>

#include "exchange/link.h"

namespace hvd {

// Gradients that are reduced in one operation: a persistent request, which is sent at every step.
//
// A guess is read where the gradients lie, and reduced into blocks of the bucket's own. So the
// gradients keep this rank's values until deliver(), and it can be dropped and sent again.
class Bucket {
 public:
  struct Slot {
    uint64_t id = 0;
    bool is_due = false;                 // In the exchange that is under way.
    int idle_exchanges = 0;              // In a row, in which it was not due.
    int arrivals = 0;                    // Since the last exchange, or the end of the last pass,
    int expected = 1;                    // and how many there were by the last exchange.
    std::optional<hvd_stream> stream{};  // Of the last arrival.
  };

  struct Sending {
    uint32_t flags = 0;
    RequestTerms terms{};
    bool may_overwrite = false;  // It runs only if the ranks agree, so no resend can be needed.
    bool is_guess = false;       // Or the answer to another rank's.
    const char* name = nullptr;  // In place of the bucket's own.
  };

  // `request` has the op, the scales and the flags.
  Bucket(const Adapter& adapter, int32_t number, std::string name, const hvd_request& request,
         std::vector<Slot> slots, size_t bytes);
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;
  ~Bucket() { release(); }

  [[nodiscard]] std::span<Slot> slots() { return slots_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] bool is_sent() const { return handle_ != nullptr; }
  [[nodiscard]] bool is_needed() const;
  // About how much memory it takes besides the gradients.
  [[nodiscard]] size_t held_bytes() const { return blocks_.empty() ? 0 : bytes_; }

  // Whether the gradient in a position may have changed since it was sent.
  [[nodiscard]] bool is_stale(size_t position, uint64_t version) const {
    return is_void_ || inputs_[position].version != version;
  }

  // Returns whether every slot has now arrived as often as expected.
  bool arrived(size_t position, const hvd_stream* stream);
  void learn_arrivals();
  // After this, the script may change the gradients in ways that leave no trace.
  void end_pass();

  // A speculative one is not sent if a gradient was made on a stream that is no longer current, or
  // if a pending operation is to write one.
  void send(Link& link, const Sending& sending);
  // Returns how many ranks took part. After an error, it is no longer sent.
  int wait(Link& link);
  void deliver(Link& link);
  // Waits for the result, if one is coming, and drops it.
  void discard(Link& link);
  // Waits for a guess, and drops it unless exactly that many ranks have sent it.
  void discard_unless_from(Link& link, int ranks);
  // Without waiting.
  void release();

 private:
  struct Block {
    size_t like;  // The first input whose result it holds.
    int64_t elements = 0;
    bool is_zeroed = false;
    std::byte* data = nullptr;
  };

  [[nodiscard]] bool streams_have_changed() const;
  void lay_out(bool may_overwrite);
  void list_tensors();

  const Adapter& adapter_;
  int32_t number_;
  std::string name_;
  std::string guess_name_;  // So that a guess that a joined rank has left meets only guesses.
  hvd_request request_;
  std::vector<Slot> slots_;
  std::vector<uint64_t> ids_;
  size_t bytes_;
  size_t awaited_;  // How many slots have yet to arrive as often as expected.

  // Of the last sending.
  bool is_lent_ = false;
  bool is_void_ = false;
  hvd_handle handle_ = nullptr;
  std::vector<hvd_input> inputs_;
  std::vector<hvd_result> results_;
  std::vector<Block> blocks_;
  std::vector<int64_t> numbers_;  // The shapes and strides that results and padding point to.
  std::vector<hvd_tensor> sources_;
  std::vector<hvd_tensor> targets_;
  std::vector<hvd_stream> streams_;
  bool is_over_ = false;  // The memory may be reused, though the handle is not yet released.
};

}  // namespace hvd
