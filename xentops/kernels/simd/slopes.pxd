# What a backward pass computes on vectors.

from libc.math cimport INFINITY

from xentops.kernels.simd.math cimport LIFT, absolute, unlift, vexp
from xentops.kernels.simd.vec cimport Mask, Vec, select


cdef inline Vec strong_quotient(Vec a, Vec b) noexcept nogil:
    """a / b, as the strong product of a and 1 / b."""
    cdef Mask kept = (a != 0.0) & (b != INFINITY) & (b != -INFINITY)
    return select(kept, a, Vec(0.0)) / select(kept, b, Vec(1.0))


cdef inline Vec bell(Vec x, double height) noexcept nogil:
    """height * sigmoid(x) * sigmoid(-x), down to the smallest subnormal number."""
    cdef Vec lifted = vexp(-absolute(x), LIFT)
    cdef Vec whole = lifted * unlift(LIFT) + 1.0
    return lifted / (whole * whole) * (height * unlift(LIFT))
