#pragma once

#include <string>
#include <string_view>

namespace hvd {

// `text` as a JSON string, in quotes. A byte that is not part of valid UTF-8 becomes U+FFFD.
std::string json_string(std::string_view text);

}  // namespace hvd
