// Compiled with AVX2 and F16C, and called only on a CPU that has them.
#include <immintrin.h>

#include "kernels/vector_reduce.h"

namespace hvd {
namespace {

struct Avx2 {
  static constexpr size_t kBytes = 32;
  static constexpr bool kConvertsHalf = true;
  using Mask = __m256i;

  static bool any(Mask mask) { return _mm256_testz_si256(mask, mask) == 0; }
  static __m256 from_half(const std::byte* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from)));
  }
  static void to_half(std::byte* to, __m256 values) {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(to),
                     _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

void reduce_avx2(const Reduction& reduction, const Operands& operands) {
  vector_reduce<Avx2>(reduction, operands);
}

}  // namespace hvd
