#pragma once

#include <string>
#include <string_view>

namespace hvd {

// HMAC-SHA-256 (RFC 2104, FIPS 180-4), in hexadecimal. The core may need no library for it.
std::string hmac(std::string_view key, std::string_view message);

// Takes the same time wherever two secrets of one length differ.
bool same_secret(std::string_view a, std::string_view b);

// 128 random bits, in hexadecimal.
std::string random_secret();

}  // namespace hvd
