// Compiled with AVX-512 F, BW, DQ and VL, and called only on a CPU that has them.
#include <immintrin.h>

#include "kernels/vector_reduce.h"

namespace hvd {
namespace {

struct Avx512 {
  static constexpr size_t kBytes = 64;
  static constexpr bool kConvertsHalf = true;
  using Mask = __m512i;
  // The unmasked conversions trip GCC 12's warning about uninitialised values.
  static constexpr __mmask16 kAllLanes = 0xffff;

  static bool any(Mask mask) { return _mm512_test_epi64_mask(mask, mask) != 0; }
  static __m512 from_half(const std::byte* from) {
    return _mm512_maskz_cvtph_ps(kAllLanes,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from)));
  }
  static void to_half(std::byte* to, __m512 values) {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(to),
                        _mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

void reduce_avx512(const Reduction& reduction, const Operands& operands) {
  vector_reduce<Avx512>(reduction, operands);
}

}  // namespace hvd
