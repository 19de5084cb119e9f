# How sums.pxd adds a long array.

from xentops.kernels.simd.vec cimport ceil_div


cdef double pairwise_sum(const double* values, Py_ssize_t n) noexcept nogil:
    cdef double a = 0, b = 0, c = 0, d = 0
    cdef Py_ssize_t i
    if n > 16:
        i = ceil_div(n, 32) * 16
        return pairwise_sum(values, i) + pairwise_sum(values + i, n - i)
    for i in range(0, n - 3, 4):
        a, b, c, d = a + values[i], b + values[i + 1], c + values[i + 2], d + values[i + 3]
    for i in range(n & -4, n):
        a += values[i]
    return (a + b) + (c + d)
