# Sums whose accuracy does not depend on the number of terms.

from xentops.kernels.simd.vec cimport Vec, add_where

# A running sum that also collects its rounding errors, so that its accuracy does not depend on
# the number of terms.
cdef struct Sum:
    Vec value
    Vec error

cdef double pairwise_sum(const double* values, Py_ssize_t n) noexcept nogil


cdef inline Sum sum_of(Vec first) noexcept nogil:
    cdef Sum s
    s.value = first
    s.error = Vec(0.0)
    return s


cdef inline void accumulate(Sum* s, Vec term) noexcept nogil:
    cdef Vec rounded = s.value + term
    # Exact unless the term outweighs the sum, which same-signed terms can do only by doubling it.
    s.error = s.error + (term - (rounded - s.value))
    s.value = rounded


cdef inline Vec total(Sum s) noexcept nogil:
    """An infinite value makes the error NaN or infinite, which must not spoil it."""
    return add_where(s.error - s.error == 0.0, s.value, s.error)
