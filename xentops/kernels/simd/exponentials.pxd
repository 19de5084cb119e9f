# exp, and the functions that are built on it alone.
#
# Here, in logarithms.pxd and in powers.pxd, `NAME_of` holds over the whole range: within 4 ulp, and
# with NumPy's infinities, NaNs and signed zeros. Subnormal results need keep_subnormals(). Unusual
# values may cost their vector a few more steps, but no lane's result depends on another lane.

from libc.math cimport exp2

from xentops.kernels.simd.arithmetic cimport (
    HAS_SCALE, all_lanes, lesser, magnitude, scale_by_power, with_sign_of,
)
from xentops.kernels.simd.math cimport exponent_bias, integer_unit, vexpm1
from xentops.kernels.simd.polynomials cimport erf_series, exp_series, short_exp_series
from xentops.kernels.simd.vec cimport (
    FRACTION_BITS, LANES, Mask, Vec, by_precision, eight_in_turn, larger, permute, select,
    shift_bits, subtract_bits,
)


cdef inline double ln2_head() noexcept nogil:
    """The first bits of ln 2, so few that a product with any exponent, in eighths, is exact."""
    return by_precision(0.693115234375, 0.6931471803691238)


cdef inline double ln2_tail() noexcept nogil:
    return by_precision(3.194618494530942e-05, 1.9082149292705877e-10)


cdef inline double exp_limit() noexcept nogil:
    """exp is infinite from here up, and 0 from minus this down."""
    return by_precision(105, 750)


cdef inline Vec eighth_powers() noexcept nogil:
    return eight_in_turn(
        1, exp2(0.125), exp2(0.25), exp2(0.375), exp2(0.5), exp2(0.625), exp2(0.75), exp2(0.875)
    )


cdef inline Vec exp_of_sum(Vec x, Vec tail) noexcept nogil:
    """exp(x + tail) for |x| <= exp_limit(). `tail` is a rounding error; -0.0 costs nothing."""
    # x = n ln 2 + r. Where a vector holds the table, n goes in eighths and the series is shorter.
    cdef int step_bits = 3 if <int>LANES >= 8 else 0
    cdef double offset = 1.5 * integer_unit() / (1 << step_bits) + 2 * exponent_bias()
    cdef Vec rounded = x * 1.4426950408889634 + offset
    cdef Vec n = rounded - offset
    cdef Vec r = (x - n * ln2_head()) + (tail - n * ln2_tail())
    cdef Vec result, half
    if step_bits:
        result = permute(eighth_powers(), rounded)
        result = (short_exp_series(r) * r + 1.0) * (r * result) + result
    else:
        result = (exp_series(r) * r + 1.0) * r + 1.0
    if HAS_SCALE:
        return scale_by_power(result, n)
    # 2**n as two factors, which are normal numbers even where it is not.
    half = shift_bits(shift_bits(rounded, -step_bits - 1), FRACTION_BITS)
    return result * half * subtract_bits(
        shift_bits(shift_bits(rounded, -step_bits), FRACTION_BITS), half
    )


cdef inline Vec within_exp_limit(Vec x) noexcept nogil:
    return lesser(Vec(exp_limit()), larger(Vec(-exp_limit()), x))


cdef inline Vec exp_of(Vec x) noexcept nogil:
    return exp_of_sum(within_exp_limit(x), Vec(-0.0))


cdef inline Vec decay_of(Vec x) noexcept nogil:
    """exp(-|x|)"""
    return exp_of_sum(larger(Vec(-exp_limit()), with_sign_of(x, Vec(-1.0))), Vec(-0.0))


cdef inline Vec expm1_of(Vec x) noexcept nogil:
    # Further up, vexpm1 overflows early, or in float32 has too few digits of ln 2.
    cdef Mask usual = ~(x > by_precision(8, 700))
    cdef Vec result = with_sign_of(vexpm1(x), x)
    return result if all_lanes(usual) else select(usual, result, exp_of(x) - 1.0)


cdef inline Vec tanh_of(Vec x) noexcept nogil:
    cdef Vec t = vexpm1(magnitude(x) * -2.0)
    return with_sign_of(t / (t + 2.0), x)


cdef inline Vec sigmoid_of(Vec x) noexcept nogil:
    cdef Vec t = decay_of(x)
    return select(x < 0.0, t, Vec(1.0)) / (t + 1.0)


cdef inline Vec erf_of(Vec x) noexcept nogil:
    """erf(a) = -expm1(log(erfc(a))), whose logarithm one polynomial fits until erf rounds to 1."""
    cdef Vec a = lesser(Vec(by_precision(4, 6)), magnitude(x))
    return with_sign_of(vexpm1(erf_series(a) * a - a), x)
