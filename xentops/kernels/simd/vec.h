// One native-width vector of `real`, and what acts on each lane alone. The build defines XO_REAL
// as float or double, and the compiler flags choose the instruction set.
#pragma once
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

#define XO_INLINE static inline __attribute__((always_inline))
#define XO_EACH_LANE(i) _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++)

// The intrinsic of this precision: XO_X86(_mm512_max) is _mm512_max_ps or _mm512_max_pd.
#define XO_X86(name) XO_X86_AND(name, )
#define XO_X86_AND(name, tail) XO_JOIN(name, XO_JOIN(XO_SUFFIX_, XO_REAL, ), tail)
#define XO_JOIN(a, b, c) XO_PASTE(a, b, c)
#define XO_PASTE(a, b, c) a##b##c
#define XO_SUFFIX_float _ps
#define XO_SUFFIX_double _pd

namespace xo {

typedef XO_REAL real;
typedef std::conditional_t<sizeof(real) == 4, int32_t, int64_t> lane_int;

#if defined(__AVX512F__)
constexpr int BYTES = 64;
#elif defined(__AVX2__)
constexpr int BYTES = 32;
#else
constexpr int BYTES = 16;
#endif
constexpr int LANES = BYTES / sizeof(real);
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
constexpr bool HAS_FMA = true;
#else
constexpr bool HAS_FMA = false;
#endif
constexpr int FRACTION_BITS = sizeof(real) == 4 ? 23 : 52;

typedef real Raw __attribute__((vector_size(BYTES)));
typedef real Unaligned __attribute__((vector_size(BYTES), aligned(sizeof(real))));
typedef lane_int Ints __attribute__((vector_size(BYTES)));
typedef std::make_unsigned_t<lane_int> Bits __attribute__((vector_size(BYTES)));
typedef std::make_index_sequence<LANES> EachLane;

struct Vec {
    Raw v;
    Vec() = default;
    Vec(Raw raw) : v(raw) {}
    Vec(double value) : v((real)value - Raw{}) {}
};

XO_INLINE Vec operator+(Vec a, Vec b) { return a.v + b.v; }
XO_INLINE Vec operator-(Vec a, Vec b) { return a.v - b.v; }
XO_INLINE Vec operator*(Vec a, Vec b) { return a.v * b.v; }
XO_INLINE Vec operator/(Vec a, Vec b) { return a.v / b.v; }
XO_INLINE Vec operator-(Vec a) { return -a.v; }

// Gives b when either is NaN.
XO_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
    return (Raw)XO_X86(_mm512_max)(a.v, b.v);
#elif defined(__AVX2__)
    return (Raw)XO_X86(_mm256_max)(a.v, b.v);
#else
    return a.v > b.v ? a.v : b.v;
#endif
}

template <size_t... I> XO_INLINE Raw numbered(std::index_sequence<I...>) { return Raw{I...}; }
XO_INLINE Vec lane_numbers() { return numbered(EachLane()); }
template <size_t... I> XO_INLINE Raw in_turn(const double (&eight)[8], std::index_sequence<I...>) {
    return Raw{(real)eight[I % 8]...};
}
template <class... T> XO_INLINE Vec eight_in_turn(T... eight) {
    return in_turn({(double)eight...}, EachLane());
}
XO_INLINE Vec load(const real* p) { return (Raw) * (const Unaligned*)p; }
XO_INLINE void store(real* p, Vec a) { *(Unaligned*)p = a.v; }

// Into the second-level cache, and into the first.
XO_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }
XO_INLINE void prefetch_near(const void* p) { __builtin_prefetch(p, 0, 3); }

// Lanes as integers, for positions and for taking floats apart.
XO_INLINE Vec integer_lanes(lane_int value) { return (Raw)(value + Ints{}); }
XO_INLINE Vec shift_bits(Vec a, int up) { return (Raw)(up > 0 ? (Bits)a.v << up : (Bits)a.v >> -up); }
XO_INLINE Vec add_bits(Vec a, Vec b) { return (Raw)((Bits)a.v + (Bits)b.v); }
XO_INLINE Vec subtract_bits(Vec a, Vec b) { return (Raw)((Bits)a.v - (Bits)b.v); }

}  // namespace xo
