#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>

#include "gradient.h"

namespace hvd::python {

// A hvd_exchange, whose adapter is partly here and partly its Python owner: this class does what
// runs for each gradient, and calls the owner's methods for the rest. Used under the GIL.
class Exchange {
 public:
  // With no `autograd`, the framework sends its own buckets. If it `is_deferred`, gradients are
  // reduced only in synchronize(), all count as local, and none is written to.
  Exchange(nb::handle owner, const std::string& identity, uint64_t thread, const Autograd* autograd,
           bool is_deferred, bool compresses);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange();

  void configure(int process_set, int op, double predivide_factor, int passes_per_step,
                 int bucket_count);
  [[nodiscard]] hvd_exchange_status status() const;
  [[nodiscard]] hvd_trial trial(const std::vector<hvd_parameter>& parameters) const;

  // In the order that all ranks share. The owner keeps them, and those in the last plan, alive.
  void set_gradients(const std::vector<Gradient*>& gradients);
  // The gradients that hold a result that has changed, or nothing if any holds an unchanged one.
  [[nodiscard]] std::vector<nb::object> changed_results(const Gradient& except) const;

  void arrived(Gradient& gradient);
  void begin_pass(uint64_t thread, bool was_zeroed);
  static void end_pass(const std::vector<Exchange*>& reached);
  void synchronize(uint64_t thread);
  void cleared(uint64_t thread);
  void stepped(double seconds);

  static std::vector<nb::object> lent_memory();

 private:
  // What a bucket's operation uses.
  struct Loan {
    struct Input {
      uint64_t id;
      nb::object grad;
      nb::object sent;  // That, or what the owner made of it.
      bool is_plain;    // The result can take the gradient's place as it is.
      bool is_expanded;
    };
    std::vector<Input> inputs;
    std::vector<nb::object> blocks;
    std::vector<nb::object> memory;
  };

  template <auto Method, typename... Arguments>
  static int callback(void* context, Arguments... arguments);
  [[nodiscard]] static hvd_adapter make_adapter(bool has_gradients);
  [[nodiscard]] nb::object owner() const { return owner_(); }
  template <typename Visit>
  void for_each_gradient(const Visit& visit) const {
    for (const uint64_t id : std::vector(ids_)) visit(Gradient::with_id(id));
  }

  // The adapter's callbacks. Those for gradients are in buckets.cc.
  void report(int32_t is_thorough, hvd_slots* slots);
  void describe(uint64_t id, hvd_parameter* parameter);
  void lend(int32_t bucket, const uint64_t* ids, int32_t count, hvd_input* inputs);
  void allocate(int32_t bucket, int32_t like, int64_t elements, int32_t is_zeroed, void** data);
  void deliver(int32_t bucket, const hvd_result* results, int32_t count);
  void release(int32_t bucket, hvd_handle running);
  void current_stream(int32_t device_index, void** stream);
  void reduce_sparse(uint64_t id, int32_t sparse_dims);
  void settle(const uint64_t* ids, int32_t count, double weight);
  void weights(hvd_weights* weights);
  void warn(const char* message);

  [[nodiscard]] std::vector<uint64_t> possible_sharers(bool is_by_hand) const;
  [[nodiscard]] uint64_t version_of(nb::handle grad, bool is_guess) const;
  [[nodiscard]] Loan::Input input_of(Gradient& gradient) const;
  [[nodiscard]] bool is_writable(const Loan::Input& input, nb::handle storage) const;

  nb::object owner_;  // A weak reference.
  const Autograd* autograd_;
  bool is_deferred_;
  bool compresses_;
  hvd_exchange* exchange_ = nullptr;
  std::vector<uint64_t> ids_;
  uint64_t thread_;  // That last used it.

  int64_t pass_ = -1;
  bool takes_part_ = false;  // In that pass.
  bool is_guessing_ = false;
  std::map<int32_t, Loan> loans_;
  std::map<uint64_t, int32_t> guesses_;  // The bucket of each gradient that was sent early.

  // What the last callback has pointed to.
  std::vector<hvd_slot> slots_;
  std::vector<std::string> texts_;
  std::vector<const char*> names_;
  std::vector<uint64_t> checksums_;
};

void bind_exchange(nb::module_& module);

}  // namespace hvd::python
