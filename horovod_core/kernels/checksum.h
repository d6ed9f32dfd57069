// A hash that is as fast as memory, and the same in every build. It is no defence against an enemy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace hvd {

enum class Coverage : uint8_t { sample, whole };

uint64_t checksum(std::span<const std::byte> bytes, Coverage coverage);

inline uint64_t checksum(std::string_view text) {
  return checksum(std::as_bytes(std::span(text)), Coverage::whole);
}

}  // namespace hvd
