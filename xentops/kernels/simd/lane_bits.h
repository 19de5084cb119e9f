// A mask as an integer, for walking through its lanes.
#pragma once
#include "masks.h"

namespace xo {

XO_INLINE unsigned lane_bits(Mask k) {
#if defined(__AVX512F__)
    return k.m;
#elif defined(__AVX2__)
    return XO_X86(_mm256_movemask)((Raw)k.m);
#elif defined(__x86_64__)
    return XO_X86(_mm_movemask)((Raw)k.m);
#else
    unsigned bits = 0;
    XO_EACH_LANE(i) bits |= k.m[i] & 1 << i;
    return bits;
#endif
}

}  // namespace xo
