#pragma once

#include <cstddef>
#include <vector>

namespace hvd {

// Each thread keeps the small blocks that it frees, up to a few megabytes, for its next requests.
// Operations come and go by the thousand, and glibc's own cache holds seven blocks of a size.
void* take_block(size_t bytes);
void give_block(void* block, size_t bytes) noexcept;

// An allocator for what every operation needs.
template <typename T>
struct Recycler {
  using value_type = T;

  Recycler() = default;
  template <typename Other>
  Recycler(const Recycler<Other>& /*other*/) {}

  // NOLINTBEGIN(bugprone-sizeof-expression): a hash table allocates pointers too.
  T* allocate(size_t count) { return static_cast<T*>(take_block(count * sizeof(T))); }
  void deallocate(T* block, size_t count) {
    give_block(static_cast<void*>(block), count * sizeof(T));
  }
  // NOLINTEND(bugprone-sizeof-expression)
  bool operator==(const Recycler&) const = default;
};

template <typename T>
using RecycledVector = std::vector<T, Recycler<T>>;

}  // namespace hvd
