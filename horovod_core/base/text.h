// Pieces of messages.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace hvd {

// Writes numbers with to_chars, which no locale changes and which prints doubles exactly.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<typename Part>(const Part& part) {
    if constexpr (std::is_arithmetic_v<Part>) {
      char digits[32];
      text.append(digits, std::to_chars(digits, std::end(digits), part).ptr);
    } else {
      text.append(part);
    }
  };
  (append(parts), ...);
  return text;
}

// "[128, 64]".
template <typename Numbers>
std::string describe_list(const Numbers& numbers) {
  std::string text;
  for (const auto number : numbers) text += concat(text.empty() ? "" : ", ", number);
  return "[" + text + "]";
}

template <typename Texts>
std::string join(const Texts& texts, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& one : texts) text.append(std::exchange(before, separator)).append(one);
  return text;
}

// "rank 2", or "ranks 0-1, 4". The ranks are in ascending order.
std::string describe_ranks(std::span<const int> ranks);

std::vector<std::string_view> split(std::string_view text, char separator);
std::string to_lower(std::string_view text);
size_t edit_distance(std::string_view a, std::string_view b);

// Empty unless the whole of `text`, less surrounding white space, is a finite number.
std::optional<double> parse_number(std::string_view text);

}  // namespace hvd
