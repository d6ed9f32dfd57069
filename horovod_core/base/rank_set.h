#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace hvd {

// A set of small non-negative numbers, which allocates nothing for those below 64.
class RankSet {
 public:
  [[nodiscard]] bool contains(int rank) const {
    const auto index = static_cast<size_t>(rank / 64);
    if (index > high_.size()) return false;
    return ((index == 0 ? low_ : high_[index - 1]) & bit(rank)) != 0;
  }

  void insert(int rank) {
    if (contains(rank)) return;
    word(rank) |= bit(rank);
    ++size_;
  }

  void insert(const RankSet& other) {
    low_ |= other.low_;
    if (high_.size() < other.high_.size()) high_.resize(other.high_.size());
    for (size_t i = 0; i < other.high_.size(); ++i) high_[i] |= other.high_[i];
    recount();
  }

  void erase(int rank) {
    if (!contains(rank)) return;
    word(rank) &= ~bit(rank);
    --size_;
  }

  void erase(const RankSet& other) {
    low_ &= ~other.low_;
    for (size_t i = 0; i < std::min(high_.size(), other.high_.size()); ++i)
      high_[i] &= ~other.high_[i];
    recount();
  }

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }

  // In ascending order.
  [[nodiscard]] std::vector<int> to_vector() const {
    std::vector<int> ranks;
    ranks.reserve(size_);
    for (size_t index = 0; ranks.size() < size_; ++index) {
      for (uint64_t bits = index == 0 ? low_ : high_[index - 1]; bits != 0; bits &= bits - 1) {
        ranks.push_back(static_cast<int>(index) * 64 + std::countr_zero(bits));
      }
    }
    return ranks;
  }

  // Whether both were filled with the same ranks. Only for sets from which none was erased.
  bool operator==(const RankSet&) const = default;

 private:
  static uint64_t bit(int rank) { return uint64_t{1} << (rank % 64); }

  void recount() {
    size_ = static_cast<size_t>(std::popcount(low_));
    for (const uint64_t bits : high_) size_ += static_cast<size_t>(std::popcount(bits));
  }

  uint64_t& word(int rank) {
    const auto index = static_cast<size_t>(rank / 64);
    if (index > high_.size()) high_.resize(index);
    return index == 0 ? low_ : high_[index - 1];
  }

  uint64_t low_ = 0;
  size_t size_ = 0;
  std::vector<uint64_t> high_;
};

}  // namespace hvd
