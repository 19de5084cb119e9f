// Convert the leading whole groups of n float16 values where the CPU can, and return how many
// values that was.
#pragma once
#include "vec.h"

namespace xo {

XO_INLINE ptrdiff_t widen_halves(const uint16_t* from, real* to, ptrdiff_t n) {
    ptrdiff_t i = 0;
#if defined(__F16C__)
    for (; sizeof(real) == 4 && i + 8 <= n; i += 8) {
        __m128i halves = _mm_loadu_si128((const __m128i*)(from + i));
        _mm256_storeu_ps((float*)to + i, _mm256_cvtph_ps(halves));
    }
#endif
    return i;
}

XO_INLINE ptrdiff_t narrow_to_halves(const real* from, uint16_t* to, ptrdiff_t n) {
    ptrdiff_t i = 0;
#if defined(__F16C__)
    for (; sizeof(real) == 4 && i + 8 <= n; i += 8) {
        __m256 floats = _mm256_loadu_ps((const float*)from + i);
        _mm_storeu_si128((__m128i*)(to + i), _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
    }
#endif
    return i;
}

}  // namespace xo
