#include "kernels/checksum.h"

#include <array>
#include <bit>
#include <cstring>

namespace hvd {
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

  [[nodiscard]] uint64_t value(uint64_t total) const {
    for (const uint64_t lane : lanes_) total = mix(mix(total, 0), lane);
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

uint64_t checksum(std::span<const std::byte> bytes, Coverage coverage) {
  constexpr size_t kSamples = 16;
  const std::byte* const data = bytes.data();
  const size_t blocks = bytes.size() / Hash::kBlock;
  // Odd, so that the samples do not all fall in one column.
  const size_t step =
      coverage == Coverage::whole || blocks <= kSamples ? 1 : (blocks / kSamples) | 1;
  // The samples are far apart and seldom in the cache, so prefetch them all first.
  for (size_t i = 0; step > 1 && i < blocks; i += step) __builtin_prefetch(data + i * Hash::kBlock);
  Hash hash;
  for (size_t i = 0; i < blocks; i += step) hash.add(data + i * Hash::kBlock, Hash::kBlock);
  if (const size_t rest = bytes.size() % Hash::kBlock) hash.add(data + blocks * Hash::kBlock, rest);
  return hash.value(bytes.size());
}

}  // namespace hvd
