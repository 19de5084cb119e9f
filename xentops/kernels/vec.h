// One native-width vector of `real`. The build defines XO_REAL as float or double, and the
// compiler flags choose the instruction set.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#endif

#define XO_INLINE static inline __attribute__((always_inline))
#define XO_UNROLL _Pragma("GCC unroll 16")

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

// The intrinsic of this precision: XO_X86(_mm512_max) is _mm512_max_ps or _mm512_max_pd.
#define XO_JOIN(a, b, c) a##b##c
#define XO_SUFFIXED(a, b, c) XO_JOIN(a, b, c)
#define XO_SUFFIX_float _ps
#define XO_SUFFIX_double _pd
#define XO_PASTE(a, b) XO_JOIN(a, b, )
#define XO_X86_AND(name, tail) XO_SUFFIXED(name, XO_PASTE(XO_SUFFIX_, XO_REAL), tail)
#define XO_X86(name) XO_X86_AND(name, )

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

template <size_t... I> XO_INLINE Raw numbered(std::index_sequence<I...>) { return Raw{I...}; }
XO_INLINE Vec lane_numbers() { return numbered(EachLane()); }
XO_INLINE Vec load(const real* p) { return (Raw) * (const Unaligned*)p; }
XO_INLINE void store(real* p, Vec a) { *(Unaligned*)p = a.v; }
XO_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }

// Lanes as integers, for taking floats apart.
XO_INLINE Vec fraction_to_exponent(Vec a) { return (Raw)((Bits)a.v << FRACTION_BITS); }
XO_INLINE Vec exponent_to_fraction(Vec a) { return (Raw)((Bits)a.v >> FRACTION_BITS); }
XO_INLINE Vec add_bits(Vec a, Vec b) { return (Raw)((Bits)a.v + (Bits)b.v); }
XO_INLINE Vec subtract_bits(Vec a, Vec b) { return (Raw)((Bits)a.v - (Bits)b.v); }

#if defined(__AVX512F__)
struct Mask { std::conditional_t<LANES == 16, __mmask16, __mmask8> m; };
#define XO_COMPARE(op, code) \
    XO_INLINE Mask operator op(Vec a, Vec b) { return {XO_X86_AND(_mm512_cmp, _mask)(a.v, b.v, code)}; }
XO_INLINE Vec select(Mask k, Vec a, Vec b) { return (Raw)XO_X86(_mm512_mask_blend)(k.m, b.v, a.v); }
XO_INLINE Vec add_where(Mask k, Vec a, Vec b) { return (Raw)XO_X86(_mm512_mask_add)(a.v, k.m, a.v, b.v); }
XO_INLINE Vec add_product_where(Mask k, Vec a, Vec b, Vec c) { return (Raw)XO_X86(_mm512_mask3_fmadd)(b.v, c.v, a.v, k.m); }
XO_INLINE bool any_lane(Mask k) { return k.m != 0; }
XO_INLINE Mask first_lanes(ptrdiff_t n) { return {(decltype(Mask::m))((1u << n) - 1)}; }
#else
struct Mask { Ints m; };
#define XO_COMPARE(op, code) XO_INLINE Mask operator op(Vec a, Vec b) { return {(Ints)(a.v op b.v)}; }
XO_INLINE Vec select(Mask k, Vec a, Vec b) { return (Raw)((k.m & (Ints)a.v) | (~k.m & (Ints)b.v)); }
XO_INLINE Vec add_where(Mask k, Vec a, Vec b) { return a.v + (Raw)(k.m & (Ints)b.v); }
XO_INLINE Vec add_product_where(Mask k, Vec a, Vec b, Vec c) { return add_where(k, a, b * c); }
XO_INLINE bool any_lane(Mask k) {
    lane_int seen = 0;
    XO_UNROLL for (int i = 0; i < LANES; i++) seen |= k.m[i];
    return seen != 0;
}
XO_INLINE Mask first_lanes(ptrdiff_t n) { return {(Ints)(lane_numbers().v < (real)n)}; }
#endif
XO_COMPARE(==, _CMP_EQ_OQ)
XO_COMPARE(!=, _CMP_NEQ_UQ)
XO_COMPARE(<, _CMP_LT_OQ)
XO_COMPARE(>, _CMP_GT_OQ)
XO_INLINE Mask operator&(Mask a, Mask b) { return {(decltype(Mask::m))(a.m & b.m)}; }
XO_INLINE Mask operator|(Mask a, Mask b) { return {(decltype(Mask::m))(a.m | b.m)}; }
XO_INLINE Mask operator~(Mask a) { return {(decltype(Mask::m))~a.m}; }

// `larger` gives b when either is NaN. The partial moves touch only the first n <= LANES items.
#if defined(__AVX512F__)
XO_INLINE Vec larger(Vec a, Vec b) { return (Raw)XO_X86(_mm512_max)(a.v, b.v); }
XO_INLINE Vec load_first(const real* p, ptrdiff_t n, Vec rest) {
    return (Raw)XO_X86(_mm512_mask_loadu)(rest.v, first_lanes(n).m, p);
}
XO_INLINE void store_first(real* p, ptrdiff_t n, Vec a) { XO_X86(_mm512_mask_storeu)(p, first_lanes(n).m, a.v); }
#elif defined(__AVX2__)
XO_INLINE Vec larger(Vec a, Vec b) { return (Raw)XO_X86(_mm256_max)(a.v, b.v); }
XO_INLINE Vec load_first(const real* p, ptrdiff_t n, Vec rest) {
    return select(first_lanes(n), (Raw)XO_X86(_mm256_maskload)(p, (__m256i)first_lanes(n).m), rest);
}
XO_INLINE void store_first(real* p, ptrdiff_t n, Vec a) { XO_X86(_mm256_maskstore)(p, (__m256i)first_lanes(n).m, a.v); }
#else
XO_INLINE Vec larger(Vec a, Vec b) { return a.v > b.v ? a.v : b.v; }
XO_INLINE Vec load_first(const real* p, ptrdiff_t n, Vec rest) {
    XO_UNROLL for (int i = 0; i < LANES; i++) if (i < n) rest.v[i] = p[i];
    return rest;
}
XO_INLINE void store_first(real* p, ptrdiff_t n, Vec a) {
    XO_UNROLL for (int i = 0; i < LANES; i++) if (i < n) p[i] = a.v[i];
}
#endif

// The lanes whose byte is not 0, of the first n <= LANES.
XO_INLINE Mask nonzero_bytes(const char* p, ptrdiff_t n) {
#if defined(__AVX512F__)
    __m128i bytes = _mm_maskz_loadu_epi8(first_lanes(n).m, p);
    return {(decltype(Mask::m))_mm_test_epi8_mask(bytes, bytes)};
#else
#if defined(__AVX2__)
    if (n == LANES) {
        __m256i lanes = LANES == 8 ? _mm256_cvtepu8_epi32(_mm_loadu_si64(p)) : _mm256_cvtepu8_epi64(_mm_loadu_si32(p));
        return {(Ints)((Ints)lanes > 0)};
    }
#endif
    Ints lanes = {};
    XO_UNROLL for (int i = 0; i < LANES; i++) if (i < n) lanes[i] = (uint8_t)p[i];
    return {(Ints)(lanes > 0)};
#endif
}

// Lanes of a (numbered from 0) and b (from LANES), in the order given.
template <size_t... I> XO_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
    return __builtin_shufflevector(a.v, b.v, I...);
#else
    return __builtin_shuffle(a.v, b.v, Ints{I...});
#endif
}

// Swap a's odd groups of S lanes with b's even ones: one step of a transpose.
template <int S, size_t... I> XO_INLINE void exchange(Vec& a, Vec& b, std::index_sequence<I...>) {
    Vec low = shuffle<(I & S ? LANES + I - S : I)...>(a, b);
    b = shuffle<(I & S ? LANES + I : I + S)...>(a, b);
    a = low;
}

// The order of the steps is free; the right one lets the compiler drop work on unused vectors.
template <bool WIDE_FIRST, int S = LANES / 2> XO_INLINE void transpose(Vec* v) {
    if constexpr (S > 0) {
        if (!WIDE_FIRST) transpose<WIDE_FIRST, S / 2>(v);
        XO_UNROLL for (int i = 0; i < LANES; i++) if (!(i & S)) exchange<S>(v[i], v[i + S], EachLane());
        if (WIDE_FIRST) transpose<WIDE_FIRST, S / 2>(v);
    }
}

// Keeps GCC from loading a vector once per use, and from spilling one address per lane.
XO_INLINE void pin(Vec& a, real*& p) {
#if defined(__AVX2__)
    asm("" : "+v"(a.v), "+r"(p));
#endif
}

// Transpose between `items` runs of n values in memory, `pitch` apart, and n vectors `step` apart.
template <bool GATHER, int N>
XO_INLINE void move_block(real* memory, ptrdiff_t pitch, ptrdiff_t items, real* vectors, ptrdiff_t step, ptrdiff_t n, bool whole) {
    Vec v[LANES];
    real* item = memory;
    XO_UNROLL for (int i = 0; i < LANES; i++, item += pitch) {
        if (GATHER) v[i] = i >= items ? Vec(0.0) : whole ? load(item) : load_first(item, n, 0.0);
        else v[i] = i < N && i < n ? load(vectors + i * step) : Vec(0.0);
        if (GATHER) pin(v[i], item);
    }
    transpose<GATHER>(v);
    item = memory;
    XO_UNROLL for (int i = 0; i < LANES; i++, item += pitch) {
        if (GATHER && i < N && i < n) store(vectors + i * step, v[i]);
        if (!GATHER && i < items) whole ? store(item, v[i]) : store_first(item, n, v[i]);
        if (!GATHER) pin(v[i], item);
    }
}

// Between N vectors that hold LANES runs of N values, and N vectors of one value from each run.
// Result J takes its lanes from source K and those after it.
template <bool GATHER, int N, int J, int K, size_t... I>
XO_INLINE Vec regrouped(const Vec* v, Vec so_far, std::index_sequence<I...> lanes) {
    constexpr auto from = [](size_t i) {
        return GATHER ? i * N + J : (J * LANES + i) % N * LANES + (J * LANES + i) / N;
    };
    if constexpr (K == N) return so_far;
    else return regrouped<GATHER, N, J, K + 1>(v, shuffle<(from(I) / LANES == K ? LANES + from(I) % LANES : K == 1 ? from(I) % LANES : I)...>(so_far, v[K]), lanes);
}

// As move_block, for whole vectors of items that lie end to end.
template <bool GATHER, size_t... J>
XO_INLINE void move_packed(real* memory, ptrdiff_t items, real* vectors, ptrdiff_t step, std::index_sequence<J...>) {
    constexpr int N = sizeof...(J);
    for (; items >= LANES; items -= LANES, memory += N * LANES, vectors += LANES) {
        Vec v[N] = {load(GATHER ? memory + J * LANES : vectors + J * step)...};
        (store(GATHER ? vectors + J * step : memory + J * LANES, regrouped<GATHER, N, J, 1>(v, v[0], EachLane())), ...);
    }
}

// As move_block, for any number of items and n <= LANES; the vectors of a line lie side by side.
template <bool GATHER, int N = 2>
static void move_transposed(real* memory, ptrdiff_t pitch, ptrdiff_t items, real* vectors, ptrdiff_t step, ptrdiff_t n) {
    if constexpr (N < LANES)
        if (n > N) return move_transposed<GATHER, N + (N < 6 ? 1 : 2)>(memory, pitch, items, vectors, step, n);
    if constexpr (N <= 6)
        if (pitch == N && n == N) {
            ptrdiff_t done = items & -LANES;
            move_packed<GATHER>(memory, done, vectors, step, std::make_index_sequence<N>());
            items -= done, memory += done * N, vectors += done;
        }
    // Partial moves are slow before AVX-512. A whole one may run on into the next item, if that is
    // only read, or written next.
    ptrdiff_t reach = n == LANES ? 0 : (GATHER ? pitch > 0 : pitch == n) ? LANES / pitch + 1 : items;
    for (; items - reach >= LANES && (BYTES < 64 || N == LANES); items -= LANES, memory += LANES * pitch, vectors += LANES)
        move_block<GATHER, N>(memory, pitch, LANES, vectors, step, n, true);
    for (; items >= LANES; items -= LANES, memory += LANES * pitch, vectors += LANES)
        move_block<GATHER, N>(memory, pitch, LANES, vectors, step, n, false);
    if (items) move_block<GATHER, N>(memory, pitch, items, vectors, step, n, false);
}

// Reduce each of LANES vectors pairwise; lane i of the result belongs to vector i. Destroys v.
template <bool MAX, int S = LANES / 2> XO_INLINE Vec reduce_each(Vec* v) {
    if constexpr (S == 0) return v[0];
    else {
        XO_UNROLL for (int i = 0; i < S; i++) {
            Vec a = v[i], b = v[i + S];
            exchange<S>(a, b, EachLane());
            v[i] = MAX ? larger(a, b) : a + b;
        }
        return reduce_each<MAX, S / 2>(v);
    }
}

// Lane i of the result is lane order[i] of a; `order` holds integers below LANES.
XO_INLINE Vec permute(Vec a, Vec order) {
#if defined(__clang__)
    Raw picked;
    XO_UNROLL for (int i = 0; i < LANES; i++) picked[i] = a.v[((Ints)order.v)[i]];
    return picked;
#else
    return __builtin_shuffle(a.v, (Ints)order.v);
#endif
}
XO_INLINE Vec integer_lanes(lane_int value) { return (Raw)(value + Ints{}); }
XO_INLINE Mask integer_below(Vec a, Vec b) {
#if defined(__AVX512F__)
    if constexpr (LANES == 16) return {(decltype(Mask::m))_mm512_cmplt_epi32_mask((__m512i)a.v, (__m512i)b.v)};
    else return {_mm512_cmplt_epi64_mask((__m512i)a.v, (__m512i)b.v)};
#else
    return {(Ints)((Ints)a.v < (Ints)b.v)};
#endif
}

XO_INLINE Mask nonzero_bytes(const uint8_t* p) {
#if defined(__AVX2__)
    __m128i bytes{};
    memcpy(&bytes, p, LANES);
#endif
#if defined(__AVX512F__)
    return {(decltype(Mask::m))_mm_test_epi8_mask(bytes, bytes)};
#elif defined(__AVX2__)
    return {(Ints)(LANES == 8 ? _mm256_cvtepu8_epi32(bytes) : _mm256_cvtepu8_epi64(bytes)) != 0};
#else
    Ints wide;
    XO_UNROLL for (int i = 0; i < LANES; i++) wide[i] = p[i];
    return {(Ints)(wide != 0)};
#endif
}

// Transpose `runs` runs of n values, both at most LANES, touching nothing else on either side.
XO_INLINE void transpose_exactly(const real* from, ptrdiff_t from_pitch, real* to, ptrdiff_t to_pitch, ptrdiff_t runs, ptrdiff_t n) {
    Vec v[LANES];
    XO_UNROLL for (int i = 0; i < LANES; i++, from += from_pitch)
        v[i] = i >= runs ? Vec(0.0) : n == LANES ? load(from) : load_first(from, n, 0.0);
    transpose<true>(v);
    XO_UNROLL for (int i = 0; i < LANES; i++, to += to_pitch)
        if (i < n) runs == LANES ? store(to, v[i]) : store_first(to, runs, v[i]);
}

// Undo flush-to-zero for the rest of a task.
XO_INLINE void keep_subnormals() {
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() & ~_MM_FLUSH_ZERO_ON);
#endif
}

// A vector of 64-bit words, for random bits.
constexpr int WORDS = BYTES / 8;
typedef uint64_t Words __attribute__((vector_size(BYTES)));
XO_INLINE Words same_words(uint64_t value) { return value + Words{}; }
XO_INLINE Words words_from(uint64_t first) {
    Words numbers;
    XO_UNROLL for (int i = 0; i < WORDS; i++) numbers[i] = i;
    return first + numbers;
}
XO_INLINE void store_words(void* p, Words a) { memcpy(p, &a, BYTES); }
XO_INLINE Words multiply_low_halves(Words a, Words b) {
#if defined(__AVX512F__)
    return (Words)_mm512_mul_epu32((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Words)_mm256_mul_epu32((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
    return (Words)_mm_mul_epu32((__m128i)a, (__m128i)b);
#else
    return (a & 0xffffffff) * (b & 0xffffffff);
#endif
}

// Convert the leading whole groups of n halves where the CPU can, and return how many that was.
XO_INLINE ptrdiff_t widen_halves(const uint16_t* from, real* to, ptrdiff_t n) {
    ptrdiff_t i = 0;
#if defined(__F16C__)
    for (; sizeof(real) == 4 && i + 8 <= n; i += 8)
        _mm256_storeu_ps((float*)to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)(from + i))));
#endif
    return i;
}
XO_INLINE ptrdiff_t narrow_to_halves(const real* from, uint16_t* to, ptrdiff_t n) {
    ptrdiff_t i = 0;
#if defined(__F16C__)
    for (; sizeof(real) == 4 && i + 8 <= n; i += 8)
        _mm_storeu_si128((__m128i*)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps((const float*)from + i), 0));
#endif
    return i;
}

}  // namespace xo
