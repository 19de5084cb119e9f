# The total of a loss, from parts whose bounds do not depend on the threads.
#
# Each part is also summed shrunk, so that a mean is finite even where the plain total is not.

cimport numpy as cnp
from libc.math cimport isfinite

from xentops.kernels.simd.arrays cimport PyArray_Scalar
from xentops.kernels.simd.dtypes cimport native_type
from xentops.kernels.simd.sums cimport Sum, pairwise_sum, total
from xentops.kernels.simd.vec cimport LANES, Vec, real, store

cdef struct Totals:
    double* parts  # `count` plain ones, then as many shrunk ones
    Py_ssize_t count


cdef inline double shrink() noexcept nogil:
    return 2.0 ** -60


cdef inline double sum_lanes(Vec lanes) noexcept nogil:
    cdef real values[LANES]
    cdef double wide[LANES]
    cdef int i
    store(values, lanes)
    for i in range(LANES):
        wide[i] = values[i]
    return pairwise_sum(wide, LANES)


cdef inline void record_part(Totals* totals, Py_ssize_t part, Sum whole, Vec shrunk) noexcept nogil:
    cdef double value = sum_lanes(total(whole))
    totals.parts[part] = value
    totals.parts[totals.count + part] = value * shrink() if isfinite(value) else sum_lanes(shrunk)


cdef inline double divided_total(const Totals* totals, double divisor) noexcept nogil:
    """A divisor of 0 gives 0."""
    cdef double result = pairwise_sum(totals.parts, totals.count) / divisor if divisor != 0 else 0.0
    if not isfinite(result):
        result = pairwise_sum(totals.parts + totals.count, totals.count) / divisor / shrink()
    return result


cdef inline object as_scalar(double value):
    cdef real rounded = <real>value
    return PyArray_Scalar(&rounded, cnp.PyArray_DescrFromType(native_type()), NULL)
