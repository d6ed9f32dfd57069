#pragma once

#include <string>
#include <string_view>

namespace hvd {

// HMAC-SHA-256 (RFC 2104, FIPS 180-4), in hexadecimal. Written here so that the core has no
// dependency.
std::string hmac(std::string_view key, std::string_view message);

// Takes the same time wherever two secrets of one length differ.
bool same_secret(std::string_view a, std::string_view b);

// 128 random bits, in hexadecimal.
std::string random_secret();

}  // namespace hvd
