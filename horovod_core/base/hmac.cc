#include "base/hmac.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "base/resources.h"

namespace hvd {
namespace {

constexpr size_t kBlock = 64;

// The standard's constants: the first 32 bits of the fractions of the first primes' roots.
template <size_t Count>
std::array<uint32_t, Count> roots_of_primes(int degree) {
  using Wide = unsigned __int128;
  std::array<uint32_t, Count> fractions{};
  for (uint32_t number = 2, found = 0; found < Count; ++number) {
    uint32_t factor = 2;
    while (number % factor != 0) ++factor;
    if (factor < number) continue;
    uint64_t root = 0;
    for (uint64_t bit = uint64_t{1} << 36; bit != 0; bit >>= 1) {
      Wide power = 1;
      for (int i = 0; i < degree; ++i) power *= root | bit;
      if (power <= Wide{number} << (32 * degree)) root |= bit;
    }
    fractions[found++] = static_cast<uint32_t>(root);
  }
  return fractions;
}

using State = std::array<uint32_t, 8>;

void absorb(State& state, std::string_view block) {
  using std::rotr;
  static const auto kRounds = roots_of_primes<64>(3);
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < kBlock; ++i) {
    words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  }
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t early = words[i - 15];
    const uint32_t late = words[i - 2];
    words[i] = words[i - 16] + (rotr(early, 7) ^ rotr(early, 18) ^ early >> 3) + words[i - 7] +
               (rotr(late, 17) ^ rotr(late, 19) ^ late >> 10);
  }
  State mixed = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = mixed;
    const uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[i] + words[i];
    const uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    mixed = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += mixed[i];
}

template <typename Word>
void append_big_endian(std::string& bytes, Word word) {
  for (size_t i = sizeof(Word); i-- > 0;) bytes += static_cast<char>(word >> (8 * i));
}

std::string sha256(std::string message) {
  static const State kStart = roots_of_primes<8>(2);
  const uint64_t bits = message.size() * 8;
  message += '\x80';
  while ((message.size() + sizeof(bits)) % kBlock != 0) message += '\0';
  append_big_endian(message, bits);
  State state = kStart;
  for (size_t at = 0; at < message.size(); at += kBlock) {
    absorb(state, std::string_view(message).substr(at, kBlock));
  }
  std::string digest;
  for (const uint32_t word : state) append_big_endian(digest, word);
  return digest;
}

std::string to_hexadecimal(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) {
    text += kDigits[static_cast<uint8_t>(byte) / 16];
    text += kDigits[static_cast<uint8_t>(byte) % 16];
  }
  return text;
}

}  // namespace

std::string hmac(std::string_view key, std::string_view message) {
  std::string block = key.size() > kBlock ? sha256(std::string(key)) : std::string(key);
  block.resize(kBlock);
  const auto hash_behind = [&](char pad, std::string_view rest) {
    std::string padded = block;
    for (char& byte : padded) byte = static_cast<char>(byte ^ pad);
    return sha256(padded.append(rest));
  };
  return to_hexadecimal(hash_behind('\x5c', hash_behind('\x36', message)));
}

bool same_secret(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  volatile int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

std::string random_secret() {
  std::string bytes;
  for (int half = 0; half < 2; ++half) append_big_endian(bytes, random_word());
  return to_hexadecimal(bytes);
}

}  // namespace hvd
