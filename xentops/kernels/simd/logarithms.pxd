# log, log1p, and the logarithms of sums of exponentials.

from libc.math cimport INFINITY, NAN

from xentops.kernels.simd.arithmetic cimport all_lanes, and_bits, lesser
from xentops.kernels.simd.exponentials cimport decay_of, exp_limit, exp_of_sum
from xentops.kernels.simd.math cimport exponent_bias, integer_unit, largest
from xentops.kernels.simd.polynomials cimport log_series, wide_log_series
from xentops.kernels.simd.vec cimport (
    FRACTION_BITS, Mask, Vec, add_bits, add_where, by_precision, larger, select, shift_bits,
    subtract_bits,
)


# x = (1 + f) / 2**halvings, with 1 + f in [sqrt(1/2), sqrt(2)).
cdef struct Mantissa:
    Vec f
    Vec halvings
    Vec exponent  # the bits of 2**-halvings


cdef inline Mask is_positive_normal(Vec x) noexcept nogil:
    return (x > by_precision(1.1754943508222875e-38, 2.2250738585072014e-308)) & (x < INFINITY)


cdef inline Mantissa mantissa_of_normal(Vec x) noexcept nogil:
    cdef Mantissa m
    cdef Vec one = Vec(1.0), unit = Vec(integer_unit())
    cdef Vec moved = add_bits(x, subtract_bits(one, Vec(0.7071067811865476)))
    m.exponent = and_bits(moved, Vec(INFINITY))
    m.halvings = (unit + exponent_bias()) - add_bits(shift_bits(moved, -<int>FRACTION_BITS), unit)
    m.f = subtract_bits(add_bits(x, one), m.exponent) - 1.0
    return m


cdef inline Mantissa mantissa_of_positive(Vec x) noexcept nogil:
    """For subnormal x too, without `exponent`."""
    cdef Mask small = x < 1.0
    cdef Mantissa m = mantissa_of_normal(select(small, x * integer_unit(), x))
    m.halvings = add_where(small, m.halvings, Vec(<double>FRACTION_BITS))
    return m


cdef inline Vec log_of_mantissa(Mantissa m) noexcept nogil:
    # log(1 + f) = 2 atanh(s) = f - s * (f - 2 s**2 / 3 - 2 s**4 / 5 - ...)
    cdef Vec s = m.f / (m.f + 2.0)
    cdef Vec square = s * s
    return (m.f - s * (m.f - square * log_series(square))) - m.halvings * 0.6931471805599453


cdef inline Vec log_at_edges(Vec x) noexcept nogil:
    """log(x) for x that is not both positive and finite."""
    return select(x == 0.0, Vec(-INFINITY), select(x < 0.0, Vec(NAN), x))


cdef inline Vec log_of(Vec x) noexcept nogil:
    cdef bint usual = all_lanes(is_positive_normal(x))
    cdef Vec result = log_of_mantissa(mantissa_of_normal(x) if usual else mantissa_of_positive(x))
    return result if usual else select((x > 0.0) & (x < INFINITY), result, log_at_edges(x))


cdef inline Vec log1p_of(Vec x) noexcept nogil:
    cdef Vec u = x + 1.0
    cdef Mantissa m = mantissa_of_normal(u)
    # Take f from x itself, which has the digits that 1 + x lost, while 2**halvings is normal.
    cdef Mask moderate = x < largest() / 4
    cdef Vec inverse = subtract_bits(add_bits(Vec(1.0), Vec(1.0)), m.exponent)
    cdef Vec f = x * inverse - (Vec(1.0) - inverse)
    cdef bint usual = all_lanes(moderate & (x > -1.0))
    m.f = f if usual else select(moderate, f, m.f)
    cdef Vec result = log_of_mantissa(m)
    return result if usual else select((u > 0.0) & (u < INFINITY), result, log_at_edges(u))


cdef inline Vec log1p_of_fraction(Vec t) noexcept nogil:
    """log1p(t) for t in [0, 1], where a longer series costs less than taking t apart."""
    cdef Vec s = t / (t + 2.0)
    cdef Vec square = s * s
    return t - s * (t - square * wide_log_series(square))


cdef inline Vec softplus_of(Vec x) noexcept nogil:
    return larger(x, Vec(0.0)) + log1p_of_fraction(decay_of(x))


cdef inline Vec logaddexp_of(Vec a, Vec b) noexcept nogil:
    """Where a negative max(a, b) cancels in the result, the 4 ulp are those of max(a, b)."""
    cdef Vec high = larger(a, b), low = lesser(b, a)  # one of them is NaN if a or b is
    cdef Vec gap = low - high
    cdef Vec lost = select(gap > -exp_limit(), (low - gap) - high, Vec(0.0))
    gap = select(a == b, Vec(0.0), larger(Vec(-exp_limit()), gap))  # equal infinities
    return high + log1p_of_fraction(exp_of_sum(gap, lost))
