// Comparisons, and what acts on some lanes only. A mask has a bit per lane with AVX-512, and a
// whole lane elsewhere. Functions that take n <= LANES touch only the first n items in memory.
#pragma once
#include "vec.h"

namespace xo {

#if defined(__AVX512F__)

typedef std::conditional_t<LANES == 16, __mmask16, __mmask8> RawMask;
struct Mask { RawMask m; };
#define XO_COMPARED(a, op, b, code) XO_X86_AND(_mm512_cmp, _mask)(a, b, code)

XO_INLINE Mask first_lanes(ptrdiff_t n) { return {(RawMask)((1u << n) - 1)}; }
XO_INLINE bool any_lane(Mask k) { return k.m != 0; }
XO_INLINE Vec select(Mask k, Vec a, Vec b) { return (Raw)XO_X86(_mm512_mask_blend)(k.m, b.v, a.v); }
XO_INLINE Vec add_where(Mask k, Vec a, Vec b) {
    return (Raw)XO_X86(_mm512_mask_add)(a.v, k.m, a.v, b.v);
}
XO_INLINE Vec add_product_where(Mask k, Vec a, Vec b, Vec c) {
    return (Raw)XO_X86(_mm512_mask3_fmadd)(b.v, c.v, a.v, k.m);
}
XO_INLINE Mask integer_below(Vec a, Vec b) {
    __m512i i = (__m512i)a.v, j = (__m512i)b.v;
    if constexpr (LANES == 16) return {(RawMask)_mm512_cmplt_epi32_mask(i, j)};
    else return {_mm512_cmplt_epi64_mask(i, j)};
}
XO_INLINE Mask nonzero_bytes(const char* p, ptrdiff_t n) {
    __m128i bytes = _mm_maskz_loadu_epi8(first_lanes(n).m, p);
    return {(RawMask)_mm_test_epi8_mask(bytes, bytes)};
}

#else

typedef Ints RawMask;
struct Mask { RawMask m; };
#define XO_COMPARED(a, op, b, code) (Ints)(a op b)

XO_INLINE Mask first_lanes(ptrdiff_t n) { return {(Ints)(lane_numbers().v < (real)n)}; }
XO_INLINE bool any_lane(Mask k) {
    lane_int seen = 0;
    XO_EACH_LANE(i) seen |= k.m[i];
    return seen != 0;
}
XO_INLINE Vec select(Mask k, Vec a, Vec b) { return (Raw)((k.m & (Ints)a.v) | (~k.m & (Ints)b.v)); }
XO_INLINE Vec add_where(Mask k, Vec a, Vec b) { return a.v + (Raw)(k.m & (Ints)b.v); }
XO_INLINE Vec add_product_where(Mask k, Vec a, Vec b, Vec c) { return add_where(k, a, b * c); }
XO_INLINE Mask integer_below(Vec a, Vec b) { return {(Ints)((Ints)a.v < (Ints)b.v)}; }
XO_INLINE Mask nonzero_bytes(const char* p, ptrdiff_t n) {
#if defined(__AVX2__)
    if (n == LANES) {
        __m256i wide = LANES == 8 ? _mm256_cvtepu8_epi32(_mm_loadu_si64(p))
                                  : _mm256_cvtepu8_epi64(_mm_loadu_si32(p));
        return {(Ints)((Ints)wide > 0)};
    }
#endif
    Ints lanes = {};
    XO_EACH_LANE(i) if (i < n) lanes[i] = (uint8_t)p[i];
    return {(Ints)(lanes > 0)};
}

#endif

XO_INLINE Mask operator==(Vec a, Vec b) { return {XO_COMPARED(a.v, ==, b.v, _CMP_EQ_OQ)}; }
XO_INLINE Mask operator!=(Vec a, Vec b) { return {XO_COMPARED(a.v, !=, b.v, _CMP_NEQ_UQ)}; }
XO_INLINE Mask operator<(Vec a, Vec b) { return {XO_COMPARED(a.v, <, b.v, _CMP_LT_OQ)}; }
XO_INLINE Mask operator>(Vec a, Vec b) { return {XO_COMPARED(a.v, >, b.v, _CMP_GT_OQ)}; }
XO_INLINE Mask operator&(Mask a, Mask b) { return {(RawMask)(a.m & b.m)}; }
XO_INLINE Mask operator|(Mask a, Mask b) { return {(RawMask)(a.m | b.m)}; }
XO_INLINE Mask operator~(Mask a) { return {(RawMask)~a.m}; }

XO_INLINE Vec load_first(const real* p, ptrdiff_t n, Vec rest) {
#if defined(__AVX512F__)
    return (Raw)XO_X86(_mm512_mask_loadu)(rest.v, first_lanes(n).m, p);
#elif defined(__AVX2__)
    Mask k = first_lanes(n);
    return select(k, (Raw)XO_X86(_mm256_maskload)(p, (__m256i)k.m), rest);
#else
    XO_EACH_LANE(i) if (i < n) rest.v[i] = p[i];
    return rest;
#endif
}

XO_INLINE void store_first(real* p, ptrdiff_t n, Vec a) {
#if defined(__AVX512F__)
    XO_X86(_mm512_mask_storeu)(p, first_lanes(n).m, a.v);
#elif defined(__AVX2__)
    XO_X86(_mm256_maskstore)(p, (__m256i)first_lanes(n).m, a.v);
#else
    XO_EACH_LANE(i) if (i < n) p[i] = a.v[i];
#endif
}

}  // namespace xo
