// The floating-point mode of a thread. Subnormal results cost x86 over 100 cycles each, so they
// are flushed to zero while a kernel runs, unless it asks to keep them.
#pragma once
#if defined(__x86_64__)
#include <xmmintrin.h>

static inline unsigned enter_kernel_mode() {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | (mode & _MM_EXCEPT_MASK));
    return mode;
}
static inline void keep_subnormals() { _mm_setcsr(_mm_getcsr() & ~_MM_FLUSH_ZERO_ON); }
static inline void restore_mode(unsigned mode) { _mm_setcsr(mode); }
#else
static inline unsigned enter_kernel_mode() { return 0; }
static inline void keep_subnormals() {}
static inline void restore_mode(unsigned) {}
#endif
