// Convert as many of n float16 values as the CPU has instructions for, and return their number.
#pragma once
#include "masks.h"

namespace xo {

XO_INLINE ptrdiff_t widen_halves(const uint16_t* from, real* to, ptrdiff_t n) {
    ptrdiff_t i = 0;
#if defined(__AVX512F__)
    for (; sizeof(real) == 4 && i < n; i += LANES) {
        __mmask16 some = n - i < LANES ? first_lanes(n - i).m : -1;
        __m512 floats = _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(some, from + i));
        _mm512_mask_storeu_ps(to + i, some, floats);
    }
#elif defined(__F16C__)
    for (; sizeof(real) == 4 && i + LANES <= n; i += LANES)
        _mm256_storeu_ps((float*)to + i, _mm256_cvtph_ps(_mm_loadu_si128((__m128i*)(from + i))));
#endif
    return i < n ? i : n;
}

XO_INLINE ptrdiff_t narrow_to_halves(const real* from, uint16_t* to, ptrdiff_t n) {
    ptrdiff_t i = 0;
#if defined(__AVX512F__)
    for (; sizeof(real) == 4 && i < n; i += LANES) {
        __mmask16 some = n - i < LANES ? first_lanes(n - i).m : -1;
        __m512 floats = _mm512_maskz_loadu_ps(some, from + i);
        _mm256_mask_storeu_epi16(to + i, some, _mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
    }
#elif defined(__F16C__)
    for (; sizeof(real) == 4 && i + LANES <= n; i += LANES) {
        __m256 floats = _mm256_loadu_ps((const float*)from + i);
        _mm_storeu_si128((__m128i*)(to + i), _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
    }
#endif
    return i < n ? i : n;
}

}  // namespace xo
