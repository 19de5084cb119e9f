// Instructions that the elementary functions need beyond the four operations.
#pragma once
#include "masks.h"
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
#define XO_WIDEST(name) XO_X86(_mm512_##name)
#elif defined(__AVX2__)
#define XO_WIDEST(name) XO_X86(_mm256_##name)
#elif defined(__x86_64__)
#define XO_WIDEST(name) XO_X86(_mm_##name)
#endif

namespace xo {

XO_INLINE Vec and_bits(Vec a, Vec b) { return (Raw)((Bits)a.v & (Bits)b.v); }
XO_INLINE Vec magnitude(Vec a) { return (Raw)((Bits)a.v & ~(Bits)Vec(-0.0).v); }
XO_INLINE Vec with_sign_of(Vec a, Vec sign) {
    return (Raw)((Bits)magnitude(a).v | (Bits)and_bits(sign, -0.0).v);
}

// Gives b when either is NaN.
XO_INLINE Vec lesser(Vec a, Vec b) {
#if defined(__x86_64__)
    return (Raw)XO_WIDEST(min)(a.v, b.v);
#else
    return a.v < b.v ? a.v : b.v;
#endif
}

// The compiler is told to expect true.
XO_INLINE bool all_lanes(Mask k) {
#if defined(__AVX512F__)
    return __builtin_expect(k.m == (RawMask)-1, true);
#elif defined(__x86_64__)
    return __builtin_expect(XO_WIDEST(movemask)((Raw)k.m) == (1 << LANES) - 1, true);
#else
    return __builtin_expect(!any_lane(~k), true);
#endif
}

XO_INLINE Vec sqrt_of(Vec a) {
#if defined(__x86_64__)
    return (Raw)XO_WIDEST(sqrt)(a.v);
#elif defined(__aarch64__)
    return (Raw)(LANES == 4 ? (Bits)vsqrtq_f32((float32x4_t)a.v) : (Bits)vsqrtq_f64((float64x2_t)a.v));
#else
    XO_EACH_LANE(i) a.v[i] = __builtin_sqrt(a.v[i]);
    return a;
#endif
}

// a * b - c, rounded once if HAS_FMA.
XO_INLINE Vec fused_product_minus(Vec a, Vec b, Vec c) {
#if defined(__x86_64__) && defined(__FMA__)
    return (Raw)XO_WIDEST(fmsub)(a.v, b.v, c.v);
#elif defined(__aarch64__)
    c = -c;
    if constexpr (LANES == 4)
        return (Raw)vfmaq_f32((float32x4_t)c.v, (float32x4_t)a.v, (float32x4_t)b.v);
    else return (Raw)vfmaq_f64((float64x2_t)c.v, (float64x2_t)a.v, (float64x2_t)b.v);
#else
    return a * b - c;
#endif
}

// a * 2**floor(n), only if HAS_SCALE.
#if defined(__AVX512F__)
constexpr bool HAS_SCALE = true;
XO_INLINE Vec scale_by_power(Vec a, Vec n) { return (Raw)XO_WIDEST(scalef)(a.v, n.v); }
#else
constexpr bool HAS_SCALE = false;
Vec scale_by_power(Vec a, Vec n);
#endif

}  // namespace xo
