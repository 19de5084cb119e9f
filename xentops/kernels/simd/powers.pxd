# x**y as exp(y log x). exp magnifies the error of its argument up to 750 times, so the logarithm
# and the product are kept as a head and a tail.

from libc.math cimport INFINITY, NAN

from xentops.kernels.simd.arithmetic cimport (
    all_lanes, and_bits, fused_product_minus, lesser, magnitude, with_sign_of,
)
from xentops.kernels.simd.exponentials cimport exp_of_sum, ln2_head, ln2_tail, within_exp_limit
from xentops.kernels.simd.logarithms cimport (
    Mantissa, is_positive_normal, log_at_edges, mantissa_of_normal, mantissa_of_positive,
)
from xentops.kernels.simd.math cimport integer_unit
from xentops.kernels.simd.polynomials cimport power_series
from xentops.kernels.simd.vec cimport (
    FRACTION_BITS, HAS_FMA, Mask, Vec, by_precision, integer_lanes, lane_int, larger, select,
)


cdef inline Vec product_minus(Vec a, Vec b, Vec c) noexcept nogil:
    """a * b - c for c close to a * b, as if the product were exact."""
    if HAS_FMA:
        return fused_product_minus(a, b, c)
    cdef Vec upper_half = integer_lanes(-(<lane_int>1 << (FRACTION_BITS // 2 + 1)))
    cdef Vec a_head = and_bits(a, upper_half), b_head = and_bits(b, upper_half)
    return ((a_head * b_head - c) + (a - a_head) * b_head) + a * (b - b_head)


cdef inline Vec power_of_mantissa(Mantissa m, Vec y) noexcept nogil:
    # log(1 + f) = 2 s + s**3 * (2 / 3 + 2 s**2 / 5 + ...) with s = f / (2 + f)
    cdef Vec s = m.f / (m.f + 2.0)
    cdef Vec twice = s + s, square = s * s
    cdef Vec cube = square * s
    cdef Vec cube_tail = product_minus(square, s, cube) + product_minus(s, s, square) * s
    cdef Vec series = power_series(square) * square + by_precision(
        -1.9868214925130207e-08, 3.700743415417188e-17  # what 2 / 3 loses in rounding
    )
    cdef Vec factor = series + 2.0 / 3
    cdef Vec factor_tail = series - (factor - 2.0 / 3)
    cdef Vec log_f = cube * factor + twice
    cdef Vec tail = product_minus(cube, factor, log_f - twice)
    tail = tail + cube_tail * factor + cube * factor_tail
    # The division left a remainder, which adds remainder / (1 + s).
    tail = tail + product_minus(s, m.f, m.f - twice) * ((s - 1.0) * (square + 1.0))

    cdef Vec whole = m.halvings * -ln2_head()
    cdef Vec rough = whole + log_f
    tail = (tail + (log_f - (rough - whole))) - m.halvings * ln2_tail()
    cdef Vec log_x = rough + tail
    tail = tail - (log_x - rough)

    cdef Vec product = y * log_x
    cdef Vec limited = within_exp_limit(product)
    tail = product_minus(y, log_x, product) + y * tail
    return exp_of_sum(limited, select(limited == product, tail, Vec(0.0)))


cdef inline Mask is_whole(Vec x) noexcept nogil:
    cdef Vec size = lesser(Vec(integer_unit()), magnitude(x))
    return (size + integer_unit()) - integer_unit() == size


cdef inline Vec power_of(Vec x, Vec y) noexcept nogil:
    cdef bint usual = all_lanes(is_positive_normal(x) & (magnitude(y) < INFINITY))
    cdef Vec size = magnitude(x), one = Vec(1.0)
    cdef Vec result = power_of_mantissa(
        mantissa_of_normal(x) if usual else mantissa_of_positive(size), y
    )
    if usual:
        return result
    cdef Mask ordinary = (size > 0.0) & (size < INFINITY)
    result = select(ordinary, result, larger(Vec(0.0), log_at_edges(size) * y))  # 0, inf or NaN
    result = select((y == 0.0) | (size == 1.0), one, result)
    result = select(is_whole(y) & ~is_whole(y * 0.5), with_sign_of(result, x), result)
    return select(ordinary & (x < 0.0) & ~is_whole(y), Vec(NAN), result)
