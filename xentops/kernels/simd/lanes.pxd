# From the lanes of one vector to a scalar.

from xentops.kernels.simd.math cimport integer_unit
from xentops.kernels.simd.vec cimport LANES, Mask, Vec, lane_numbers, larger, permute, real, store

cdef extern from "lane_bits.h" nogil:
    unsigned lane_bits "xo::lane_bits" (Mask)
    int lowest_bit "__builtin_ctzll" (unsigned long long)


cdef inline real first_lane(Vec values) noexcept nogil:
    cdef real[LANES] lanes
    store(lanes, values)
    return lanes[0]


cdef inline Vec folded(Vec values, int step, bint maximum) noexcept nogil:
    if step >= LANES:
        return values
    cdef Vec others = permute(values, lane_numbers() + (integer_unit() + step))
    return larger(values, others) if maximum else values + others


cdef inline real over_lanes(Vec values, bint maximum) noexcept nogil:
    """Return the lanes' sum, or their maximum."""
    values = folded(folded(values, 8, maximum), 4, maximum)
    return first_lane(folded(folded(values, 2, maximum), 1, maximum))
