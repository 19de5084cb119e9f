// A vector of 64-bit words, for random bits.
#pragma once
#include <cstring>

#include "vec.h"

namespace xo {

constexpr int WORDS = BYTES / 8;
typedef uint64_t Words __attribute__((vector_size(BYTES)));

XO_INLINE Words same_words(uint64_t value) { return value + Words{}; }
XO_INLINE void store_words(void* p, Words a) { memcpy(p, &a, BYTES); }

XO_INLINE Words words_from(uint64_t first) {
    Words numbers;
    for (int i = 0; i < WORDS; i++) numbers[i] = i;
    return first + numbers;
}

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

}  // namespace xo
