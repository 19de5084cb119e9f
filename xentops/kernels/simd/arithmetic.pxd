# Cython's view of arithmetic.h.

from xentops.kernels.simd.vec cimport Mask, Vec


cdef extern from "arithmetic.h" namespace "xo" nogil:
    enum: HAS_SCALE
    Vec and_bits(Vec, Vec)
    Vec magnitude(Vec)
    Vec with_sign_of(Vec, Vec sign)
    Vec lesser(Vec, Vec)
    bint all_lanes(Mask)
    Vec sqrt_of(Vec)
    Vec fused_product_minus(Vec, Vec, Vec)
    Vec scale_by_power(Vec, Vec n)
