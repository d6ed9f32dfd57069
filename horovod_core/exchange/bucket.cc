#include "exchange/bucket.h"

#include <algorithm>
#include <numeric>

#include "base/types.h"
#include "kernels/strided.h"

namespace hvd {
namespace {

// Of each result in a block. Optimizers' vectorized kernels fall back to slow loops without it.
constexpr size_t kAlignment = 64;

std::span<const int64_t> shape_of(const hvd_tensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

int64_t element_count(const hvd_tensor& tensor) {
  return std::reduce(tensor.shape, tensor.shape + tensor.ndim, int64_t{1}, std::multiplies());
}

int64_t element_size(const hvd_tensor& tensor) {
  if (!is_dtype(tensor.dtype)) throw_invalid("a gradient's dtype is ", tensor.dtype);
  return static_cast<int64_t>(size_of(static_cast<DType>(tensor.dtype)));
}

int64_t padded_count(const hvd_tensor& tensor) {
  const auto bytes = static_cast<size_t>(element_count(tensor) * element_size(tensor));
  return static_cast<int64_t>(round_up(bytes, kAlignment)) / element_size(tensor);
}

bool are_alike(const hvd_tensor& a, const hvd_tensor& b) {
  return a.dtype == b.dtype && a.device_type == b.device_type && a.device_index == b.device_index;
}

// Appends a result's shape and strides, which are the input's unless that has gaps.
hvd_tensor dense_like(hvd_tensor tensor, std::vector<int64_t>& numbers) {
  const std::span<const int64_t> shape = shape_of(tensor);
  const size_t at = numbers.size();
  numbers.insert(numbers.end(), shape.begin(), shape.end());
  numbers.resize(at + 2 * shape.size());
  const std::span<int64_t> strides = std::span(numbers).last(shape.size());
  if (tensor.strides != nullptr && Layout(shape, tensor.strides).is_dense()) {
    std::copy_n(tensor.strides, shape.size(), strides.begin());
  } else {
    std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1},
                        [](int64_t a, int64_t b) { return a * std::max<int64_t>(b, 1); });
  }
  tensor.shape = numbers.data() + at;
  tensor.strides = strides.data();
  return tensor;
}

}  // namespace

Bucket::Bucket(const Adapter& adapter, int32_t number, std::string name, const hvd_request& request,
               std::vector<Slot> slots, size_t bytes)
    : adapter_(adapter),
      number_(number),
      name_(std::move(name)),
      guess_name_(name_ + ".early"),
      request_(request),
      slots_(std::move(slots)),
      bytes_(bytes),
      awaited_(slots_.size()),
      inputs_(slots_.size()),
      results_(slots_.size()) {
  for (const Slot& slot : slots_) ids_.push_back(slot.id);
}

bool Bucket::is_needed() const { return std::ranges::any_of(slots_, &Slot::is_due); }

bool Bucket::arrived(size_t position, const hvd_stream* stream) {
  Slot& slot = slots_[position];
  slot.stream = stream == nullptr ? std::nullopt : std::optional(*stream);
  return ++slot.arrivals == slot.expected && --awaited_ == 0;
}

// Autograd adds to a gradient several times if a script accumulates, or shares a weight between
// checkpointed segments. A guess that was sent before the last time would be wasted.
void Bucket::learn_arrivals() {
  for (Slot& slot : slots_) slot.expected = slot.arrivals > 0 ? slot.arrivals : slot.expected;
}

void Bucket::end_pass() {
  for (Slot& slot : slots_) slot.arrivals = 0;
  awaited_ = slots_.size();
  is_void_ = true;
}

// A transfer waits only for the current streams, and autograd syncs the others at its end.
bool Bucket::streams_have_changed() const {
  return std::ranges::any_of(slots_, [this](const Slot& slot) {
    if (!slot.stream || adapter_.calls.current_stream == nullptr) return false;
    void* current = nullptr;
    adapter_.call<&hvd_adapter::current_stream>(slot.stream->device_index, &current);
    return current != slot.stream->stream;
  });
}

// On a GPU nothing is reduced in place: NCCL needs one block, so that would cost an unpacking.
void Bucket::lay_out(bool may_overwrite) {
  size_t most_numbers = 0;
  for (const hvd_input& input : inputs_) most_numbers += 2 * shape_of(input.tensor).size() + 1;
  numbers_.clear();
  numbers_.reserve(most_numbers);  // So that pointers into it stay valid.
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const auto& [tensor, version, kind] = inputs_[i];
    results_[i] = {tensor, 0, -1, 0};
    if (may_overwrite && slots_[i].is_due && kind == HVD_INPUT_WRITABLE &&
        tensor.device_type == HVD_CPU) {
      continue;
    }
    auto block = std::ranges::find_if(blocks_, [&](const Block& one) {
      return are_alike(inputs_[one.like].tensor, inputs_[i].tensor);
    });
    if (block == blocks_.end()) block = blocks_.insert(block, {.like = i});
    results_[i] = {dense_like(tensor, numbers_), block->elements,
                   static_cast<int32_t>(block - blocks_.begin()), 0};
    block->elements += padded_count(tensor);
    block->is_zeroed |= kind == HVD_INPUT_ZEROS;
  }
  for (Block& block : blocks_) {
    void* data = nullptr;
    adapter_.call<&hvd_adapter::allocate>(number_, static_cast<int32_t>(block.like), block.elements,
                                          block.is_zeroed ? 1 : 0, &data);
    block.data = static_cast<std::byte*>(data);
  }
}

void Bucket::list_tensors() {
  sources_.clear();
  targets_.clear();
  streams_.clear();
  for (size_t i = 0; i < inputs_.size(); ++i) {
    hvd_tensor& result = results_[i].tensor;
    if (results_[i].block >= 0) {
      const Block& block = blocks_[static_cast<size_t>(results_[i].block)];
      result.data = block.data + results_[i].offset * element_size(result);
    }
    sources_.push_back(inputs_[i].kind == HVD_INPUT_ZEROS ? result : inputs_[i].tensor);
    targets_.push_back(result);
    if (result.device_type == HVD_CPU) continue;
    if (std::ranges::count(streams_, result.device_index, &hvd_stream::device_index) == 0) {
      streams_.push_back({result.device_index, result.stream});
    }
    // The padding travels too, so that NCCL sees the block as one piece.
    const int64_t count = element_count(result);
    if (padded_count(result) == count) continue;
    hvd_tensor padding = result;
    padding.data = static_cast<std::byte*>(result.data) + count * element_size(result);
    padding.shape = &numbers_.emplace_back(padded_count(result) - count);
    padding.strides = nullptr;
    padding.ndim = 1;
    sources_.push_back(padding);
    targets_.push_back(padding);
  }
}

void Bucket::send(Link& link, const Sending& sending) {
  if (sending.terms.is_speculative && streams_have_changed()) return;
  try {
    is_lent_ = true;
    adapter_.call<&hvd_adapter::lend>(number_, ids_.data(), static_cast<int32_t>(ids_.size()),
                                      inputs_.data());
    lay_out(sending.may_overwrite);
    list_tensors();
    hvd_request request = request_;
    request.name = (sending.is_guess ? guess_name_ : name_).c_str();
    if (sending.name != nullptr) request.name = sending.name;
    request.flags |= sending.flags;
    request.inputs = sources_.data();
    request.outputs = targets_.data();
    request.tensor_count = static_cast<int32_t>(sources_.size());
    handle_ = link.start(request, sending.terms);
    is_void_ = false;
  } catch (const Error& error) {
    release();
    if (error.status() != Status::declined) throw;
  } catch (...) {
    release();
    throw;
  }
}

int Bucket::wait(Link& link) {
  // A framework reuses freed GPU memory only for later work on the same stream. So once that stream
  // waits for the operation, the memory can be released, even if the GPU has not got to it yet.
  std::vector<hvd_stream> current;
  bool are_same = true;
  if (adapter_.calls.current_stream != nullptr) current = streams_;
  for (auto& [device_index, stream] : current) {
    void* const sent_on = stream;
    adapter_.call<&hvd_adapter::current_stream>(device_index, &stream);
    are_same &= stream == sent_on;
  }
  try {
    const int active = link.wait(handle_, current);
    is_over_ = are_same;
    return active;
  } catch (const Error& error) {
    if (error.status() == Status::interrupted) throw;  // It is still pending.
    link.release(std::exchange(handle_, nullptr));
    release();
    throw;
  }
}

void Bucket::deliver(Link& link) {
  wait(link);
  if (is_over_) link.release(std::exchange(handle_, nullptr));
  for (size_t i = 0; i < slots_.size(); ++i) results_[i].is_due = slots_[i].is_due ? 1 : 0;
  try {
    adapter_.call<&hvd_adapter::deliver>(number_, results_.data(),
                                         static_cast<int32_t>(results_.size()));
  } catch (...) {
    release();
    throw;
  }
  release();
}

void Bucket::discard(Link& link) {
  if (!is_sent()) return;
  try {
    wait(link);
  } catch (const Error& error) {
    if (error.status() == Status::interrupted) throw;
    return;  // Nobody needs its result, and the next operation will report a lost rank.
  }
  if (is_over_) link.release(std::exchange(handle_, nullptr));
  release();
}

void Bucket::discard_unless_from(Link& link, int ranks) {
  try {
    if (is_sent() && wait(link) != ranks) discard(link);
  } catch (const Error& error) {
    if (error.status() != Status::mismatch) throw;
  }
}

void Bucket::release() {
  if (!std::exchange(is_lent_, false)) return;
  blocks_.clear();
  adapter_.calls.release(adapter_.context, number_, std::exchange(handle_, nullptr));
}

}  // namespace hvd
