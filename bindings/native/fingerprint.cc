#include "fingerprint.h"

#include <array>
#include <bit>
#include <cstring>

namespace hvd::python {
namespace {

// Eight independent lanes hash as fast as memory can be read; std::hash is slower.
class Hash {
 public:
  static constexpr size_t kBlock = 64;

  void add(const std::byte* data, size_t size) {
    std::array<uint64_t, kBlock / 8> words{};
    std::memcpy(words.data(), data, size);
    for (size_t i = 0; i < words.size(); ++i) lanes_[i] = mix(lanes_[i], words[i]);
  }

  [[nodiscard]] uint64_t value() const {
    uint64_t total = 0;
    for (const uint64_t lane : lanes_) total = mix(total, lane);
    return total;
  }

 private:
  // The rotation brings a flipped sign bit down to where the multiplication spreads it.
  static uint64_t mix(uint64_t state, uint64_t word) {
    return std::rotl(state ^ word, 27) * 0x9e3779b97f4a7c15 + 1;
  }

  std::array<uint64_t, kBlock / 8> lanes_{};
};

}  // namespace

nb::object fingerprint(const TensorReader& reader, nb::handle tensor, bool whole) {
  std::vector<nb::object> capsules;
  const hvd_tensor view = reader.read(tensor, capsules);
  if (view.device_type != HVD_CPU) throw nb::value_error("the tensor is not in host memory");
  int64_t count = 1;
  int64_t reach = 1;
  for (int32_t i = 0; i < view.ndim; ++i) {
    count *= view.shape[i];
    if (view.strides == nullptr) continue;
    if (view.strides[i] < 0) return nb::none();
    reach += (view.shape[i] - 1) * view.strides[i];
  }
  if (view.strides != nullptr && count != 0 && reach != count) return nb::none();

  constexpr size_t kSamples = 16;
  const auto* const data = static_cast<const std::byte*>(view.data);
  const size_t size = static_cast<size_t>(count) * element_bytes(view);
  const size_t blocks = size / Hash::kBlock;
  // Odd, so that the samples do not all fall in one column.
  const size_t step = whole || blocks <= kSamples ? 1 : (blocks / kSamples) | 1;
  // The samples are far apart and seldom in the cache, so prefetch them all first.
  for (size_t i = 0; step > 1 && i < blocks; i += step) __builtin_prefetch(data + i * Hash::kBlock);
  Hash hash;
  for (size_t i = 0; i < blocks; i += step) hash.add(data + i * Hash::kBlock, Hash::kBlock);
  if (size % Hash::kBlock != 0) hash.add(data + blocks * Hash::kBlock, size % Hash::kBlock);
  return nb::int_(hash.value());
}

}  // namespace hvd::python
