#include "gradient.h"

#include <algorithm>
#include <unordered_map>

#include "exchange.h"

namespace hvd::python {
namespace {

// Never destroyed, since static destructors run after Python has been finalized.
std::unordered_map<uint64_t, Gradient*>& live_gradients() {
  // NOLINTNEXTLINE(*-owning-memory)
  static auto* const kLive = new std::unordered_map<uint64_t, Gradient*>;
  return *kLive;
}

uint64_t next_id() {
  static uint64_t last = 0;
  return ++last;
}

// Nothing unless its elements fill one block of memory.
std::optional<size_t> dense_bytes(const hvd_tensor& tensor) {
  int64_t count = 1;
  int64_t reach = 1;
  for (int32_t i = 0; i < tensor.ndim; ++i) {
    count *= tensor.shape[i];
    if (tensor.strides == nullptr || tensor.shape[i] == 1) continue;
    if (tensor.strides[i] <= 0) return std::nullopt;
    reach += (tensor.shape[i] - 1) * tensor.strides[i];
  }
  if (tensor.strides != nullptr && count != 0 && reach != count) return std::nullopt;
  return static_cast<size_t>(count) * element_bytes(tensor);
}

}  // namespace

bool Autograd::has_own_memory(nb::handle grad) const {
  return grad.type().is(plain_class) && !nb::getattr(grad, HVD_NAME(is_sparse)).is(Py_True);
}

bool Autograd::is_plain(nb::handle grad) const {
  return has_own_memory(grad) && !grad.attr(HVD_NAME(is_conj))().is(Py_True) &&
         !grad.attr(HVD_NAME(is_neg))().is(Py_True);
}

std::optional<uint64_t> Autograd::checksum(nb::handle grad, bool is_whole) const {
  if (!has_own_memory(grad)) return std::nullopt;
  std::vector<nb::object> capsules;
  const hvd_tensor view = reader.read(grad, capsules);
  if (view.device_type != HVD_CPU) return std::nullopt;
  uint64_t value = 0;
  check(hvd_checksum(&view, is_whole ? 1 : 0, &value));
  return value;
}

Gradient::Gradient(const Autograd& autograd, nb::handle parameter)
    : autograd_(autograd), parameter_(parameter), id_(next_id()) {
  live_gradients()[id_] = this;
}

void Gradient::retire() {
  live_gradients().erase(id_);
  parameter_ = nb::handle();
  result_.reset();
}

Gradient& Gradient::with_id(uint64_t id) { return *live_gradients().at(id); }

void Gradient::disown_all(const Exchange& owner, std::span<const uint64_t> ids) {
  for (const uint64_t id : ids) {
    if (live_gradients().contains(id)) std::erase(with_id(id).owners, &owner);
  }
}

void Gradient::find_overlaps(std::span<const uint64_t> ids) {
  // Reading a tensor may run Python code, which may retire a gradient.
  std::vector<std::pair<uint64_t, nb::object>> parameters;
  for (const uint64_t id : ids) {
    if (!live_gradients().contains(id)) continue;
    with_id(id).overlaps = false;
    parameters.emplace_back(id, nb::borrow(with_id(id).parameter_));
  }
  if (parameters.empty()) return;
  const Autograd& autograd = live_gradients().begin()->second->autograd_;
  struct Extent {
    uintptr_t begin;
    uintptr_t end;
    uint64_t id;
    bool overlaps = false;
  };
  std::vector<Extent> extents;
  std::vector<nb::object> capsules;
  for (const auto& [id, parameter] : parameters) {
    const nb::object grad = nb::getattr(parameter, HVD_NAME(grad));
    if (grad.is_none() || !autograd.has_own_memory(grad) ||
        nb::getattr(grad, HVD_NAME(is_meta)).is(Py_True))
      continue;
    const hvd_tensor view = autograd.reader.read(grad, capsules);
    const auto begin = reinterpret_cast<uintptr_t>(view.data);
    // Of a tensor with gaps, only the first element counts: a matrix's columns do not overlap.
    const size_t bytes = dense_bytes(view).value_or(element_bytes(view));
    if (bytes > 0) extents.push_back({begin, begin + bytes, id});
  }
  std::ranges::sort(extents, {}, &Extent::begin);
  for (size_t i = 1, furthest = 0; i < extents.size(); ++i) {
    if (extents[i].begin < extents[furthest].end)
      extents[i].overlaps = extents[furthest].overlaps = true;
    if (extents[i].end > extents[furthest].end) furthest = i;
  }
  for (const Extent& extent : extents) {
    if (extent.overlaps && live_gradients().contains(extent.id)) with_id(extent.id).overlaps = true;
  }
}

void Gradient::on_arrival(nb::handle parameter) {
  if (!parameter.is(parameter_)) return;  // The hook has left with the tensor, in a swap.
  arrived_ = true;
  if (!owners.empty()) owners.back()->arrived(*this);
}

// Scales a result by its weight just before autograd adds local values to it.
void Gradient::on_addition(nb::handle /*incoming*/) {
  if (weight_ == 1 || arrived_ || !result_.is_valid()) return;
  const nb::object present = grad();
  // A tensor that replaced the result before the step is assumed to be computed from it.
  if (present.is_none() || (stepped_ && !keeps_result(present))) return;
  // A sparse tensor shares no writes with its detached form.
  const bool has_graph = nb::getattr(present, HVD_NAME(requires_grad)).is(Py_True);
  (has_graph ? present.attr(HVD_NAME(detach))() : present).attr(HVD_NAME(mul_))(weight_);
  arrived_ = true;
}

bool Gradient::keeps_result(nb::handle grad) const {
  return result_.is_valid() && !grad.is_none() && result_().is(grad);
}

hvd_gradient_state Gradient::state(nb::handle grad) const {
  if (arrived_ || !result_.is_valid()) return HVD_GRADIENT_LOCAL;
  if (!keeps_result(grad) || is_changed(grad)) {
    return stepped_ ? HVD_GRADIENT_LOCAL : HVD_GRADIENT_EDITED;
  }
  // A write through `.data` leaves no trace, so where one is likely the values are checked.
  if (stepped_ && weight_ != 1) {
    const auto sample = autograd_.checksum(grad, false);
    const bool is_same =
        sample ? nb::int_(*sample).equal(sample_) : autograd_.has_sample(grad, sample_).is(Py_True);
    if (!is_same) return HVD_GRADIENT_LOCAL;
  }
  return stepped_ || by_hand_ ? HVD_GRADIENT_EDITED : HVD_GRADIENT_FINAL;
}

double Gradient::factor(nb::handle grad) const {
  return weight_ != 1 && state(grad) != HVD_GRADIENT_LOCAL ? weight_ : 1;
}

bool Gradient::mark_final(double weight, bool follows_pass) {
  const nb::object present = grad();
  by_hand_ = !follows_pass && (by_hand_ || !result_.is_valid());
  arrived_ = stepped_ = overlaps = false;
  retake_result(present, false);
  weight_ = weight;
  if (weight == 1) return false;
  // Casting or moving a parameter gives it another accumulator.
  nb::object kind = nb::make_tuple(nb::getattr(parameter_, HVD_NAME(dtype)),
                                   nb::getattr(parameter_, HVD_NAME(device)));
  const bool is_hooked = hooked_kind_.is_valid() && hooked_kind_.equal(kind);
  hooked_kind_ = std::move(kind);
  return !is_hooked;
}

void Gradient::mark_stepped() {
  stepped_ = true;
  sample_ = nb::none();
  const nb::object present = grad();
  if (present.is_none()) return;
  version_ = version_of(present);  // Some optimizers modify the gradient.
  if (weight_ == 1) return;
  const auto sample = autograd_.checksum(present, false);
  sample_ = sample ? nb::object(nb::int_(*sample)) : autograd_.sample_of(present);
}

void Gradient::mark_cleared() {
  arrived_ = false;
  result_.reset();
}

bool Gradient::release_result(nb::handle grad) {
  result_.reset();
  return is_changed(grad);
}

void Gradient::retake_result(nb::handle grad, bool is_changed) {
  result_ = nb::weakref(grad);
  version_ = version_of(grad) - (is_changed ? 1 : 0);
}

}  // namespace hvd::python
