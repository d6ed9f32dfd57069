// The encoding of control messages: little-endian values, and sequences behind a 32-bit count.
#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace hvd {

static_assert(std::endian::native == std::endian::little);

class WireWriter {
 public:
  explicit WireWriter(std::string& out) : out_(out) {}

  template <typename T>
  void value(const T& item) {
    static_assert(std::is_trivially_copyable_v<T>);
    out_.append(reinterpret_cast<const char*>(&item), sizeof(T));
  }

  void text(std::string_view text) {
    value(static_cast<uint32_t>(text.size()));
    out_.append(text);
  }

  template <typename T, typename Allocator>
  void values(const std::vector<T, Allocator>& items) {
    value(static_cast<uint32_t>(items.size()));
    out_.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
  }

 private:
  std::string& out_;
};

[[noreturn]] inline void throw_malformed(std::string_view what) {
  throw Error(Status::system_error, concat("malformed control message: ", what));
}

// Never reads, and never allocates, more than the message holds.
class WireReader {
 public:
  explicit WireReader(std::string_view message) : rest_(message) {}

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

  [[nodiscard]] std::string_view rest() const { return rest_; }

  template <typename T>
  T value() {
    T item;
    std::memcpy(&item, take(sizeof(T)).data(), sizeof(T));
    return item;
  }

  std::string_view text() { return take(value<uint32_t>()); }

  template <typename T, typename Allocator>
  void values(std::vector<T, Allocator>& items) {
    const std::string_view bytes = take(value<uint32_t>() * sizeof(T));
    items.resize(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(items.data(), bytes.data(), bytes.size());
  }

 private:
  std::string_view take(size_t size) {
    if (size > rest_.size()) throw_malformed("it ends too soon");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace hvd
