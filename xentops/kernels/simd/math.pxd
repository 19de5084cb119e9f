# exp, log and tanh on vectors, for the ranges that log-space kernels need.

from libc.math cimport INFINITY, exp2, ldexp

from xentops.kernels.simd.vec cimport (
    FRACTION_BITS, HAS_FMA, LANES, Mask, Vec, add_bits, by_precision, eight_in_turn, larger,
    permute, real, select, shift_bits, subtract_bits,
)

cdef enum:
    # Sums of exponentials are kept 2**LIFT times too large, so that terms just below the smallest
    # normal number still count, and those that do not are far below its last digit.
    LIFT = 2 * FRACTION_BITS


cdef inline double largest() noexcept nogil:
    return by_precision(3.4028234663852886e38, 1.7976931348623157e308)


cdef inline double unlift(int lift) noexcept nogil:
    return ldexp(1.0, -lift)


cdef inline double exponent_bias() noexcept nogil:
    return by_precision(127, 1023)


cdef inline double integer_unit() noexcept nogil:
    """From here to twice this, neighbouring floats are 1 apart."""
    return by_precision(8388608.0, 4503599627370496.0)


cdef inline Vec add_ln2_times(Vec n, Vec x, double factor) noexcept nogil:
    """x + factor * n * ln 2. The first part of ln 2 is short, so its product is exact."""
    if HAS_FMA and sizeof(real) == 4:  # float32 holds ln 2 to 0.02 eps, and the product is exact
        return x + n * (factor * 0.6931471805599453)
    x = x + n * (factor * by_precision(0.693145751953125, 0.6931471803691238))
    return x + n * (factor * by_precision(1.4286068203094173e-06, 1.9082149292705877e-10))


cdef inline Vec absolute(Vec x) noexcept nogil:
    return larger(-x, x)


cdef inline Vec smaller(Vec a, Vec b) noexcept nogil:
    """Like `larger`, this gives b when either is NaN."""
    return select(a < b, a, b)


cdef inline Mask not_finite(Vec x) noexcept nogil:
    return x - x != 0.0


cdef inline Vec times_unless_zero(Vec weight, Vec x) noexcept nogil:
    """weight * x, where a zero weight also cancels infinity and NaN."""
    return select(weight != 0.0, weight * x, Vec(0.0))


cdef inline Vec strong_product(Vec a, Vec b) noexcept nogil:
    """a * b, where either being 0 also cancels infinity and NaN."""
    return select(b != 0.0, a, Vec(0.0)) * select(a != 0.0, b, Vec(0.0))


# exp(x) * 2**lift = power * (1 + r * slope), with x = n ln 2 + r and power = 2**(n + lift).
cdef struct Exp:
    Vec power
    Vec r
    Vec slope


cdef inline Exp exp_parts(Vec x, int lift) noexcept nogil:
    """For x that does not overflow the result. -inf and underflow give a power of exactly 0."""
    cdef Exp e
    cdef Vec p, r, rounded
    cdef double offset = 1.5 * integer_unit() + exponent_bias() + lift
    x = larger(Vec(-0.6931471805599453 * (exponent_bias() + lift)), x)
    rounded = x * 1.4426950408889634 + offset  # its low bits are the exponent field of the power
    r = add_ln2_times(rounded - offset, x, -1)
    # Chebyshev fits of (exp(r) - 1 - r) / r**2 on |r| <= ln(2) / 2.
    if sizeof(real) == 4:
        p = r * 0.0013926203361634337 + 0.008363194882419041
        p = (p * r + 0.0416665544984137) * r + 0.166665768946066
    else:
        p = r * 2.51004110820149e-08 + 2.7620121717381933e-07
        p = (p * r + 2.7557268406190795e-06) * r + 2.4801521225986432e-05
        p = (p * r + 0.00019841269863088255) * r + 0.0013888888917258759
        p = ((p * r + 0.008333333333330055) * r + 0.04166666666662404) * r + 0.16666666666666669
    e.power = shift_bits(rounded, FRACTION_BITS)
    e.r = r
    e.slope = (p * r + 0.5) * r + 1.0
    return e


cdef enum:
    STEP_BITS = 3
    STEPS = 1 << STEP_BITS


cdef inline Vec step_table() noexcept nogil:
    """What to add to the bits of n / STEPS, placed in the exponent field, to get 2**(n / STEPS)."""
    return subtract_bits(
        eight_in_turn(1, exp2(0.125), exp2(0.25), exp2(0.375), exp2(0.5), exp2(0.625), exp2(0.75),
                      exp2(0.875)),
        eight_in_turn(1, 1.125, 1.25, 1.375, 1.5, 1.625, 1.75, 1.875),
    )


cdef inline Exp lifted_exp_parts(Vec x) noexcept nogil:
    """exp_parts(x, LIFT) for x <= 0, with a shorter polynomial where one vector holds the table.

    At the lowest x, power is the smallest normal number and r < 0. These are x86 targets, which
    flush the product to 0; fused into a sum that is not 0, it is too small to count.
    """
    cdef Exp e
    cdef Vec p, r, rounded
    cdef double offset = 1.5 * integer_unit() + STEPS * (exponent_bias() + LIFT)
    if <int>LANES < <int>STEPS:
        return exp_parts(x, LIFT)
    x = larger(Vec(-0.6931471805599453 * (exponent_bias() + LIFT - 1 + 0.25 / STEPS)), x)
    rounded = x * (1.4426950408889634 * STEPS) + offset
    r = add_ln2_times(rounded - offset, x, -1.0 / STEPS)
    # Minimax fits on |r| <= ln(2) / 16.
    if sizeof(real) == 4:
        p = r * 0.1666714909998869 + 0.5000647269192806
    else:
        p = (r * 0.00019840753837032976 + 0.0013889782585683296) * r + 0.008333333365340947
        p = ((p * r + 0.041666666569603) * r + 0.16666666666664162) * r + 0.5000000000000299
    e.power = add_bits(
        shift_bits(rounded, FRACTION_BITS - STEP_BITS), permute(step_table(), rounded)
    )
    e.r = r
    e.slope = p * r + 1.0
    return e


cdef inline Vec exp_from(Exp e) noexcept nogil:
    return (e.slope * e.r + 1.0) * e.power


cdef inline Vec vexp(Vec x, int lift) noexcept nogil:
    """exp(x) * 2**lift for x <= 0."""
    return exp_from(exp_parts(x, lift))


cdef inline Vec vexpm1(Vec x) noexcept nogil:
    """exp(x) - 1 for x <= 0."""
    cdef Exp e = exp_parts(x, 0)
    return e.slope * e.r * e.power + (e.power - 1.0)


cdef inline Vec vtanh(Vec x) noexcept nogil:
    cdef Vec t = vexpm1(absolute(x) * -2.0)
    t = t / (t + 2.0)
    return select(x < 0.0, t, -t)


cdef inline Vec rounding_error(Vec a, Vec b, Vec rounded) noexcept nogil:
    """What `rounded`, the computed a + b, misses of the exact sum."""
    cdef Vec b_part = rounded - a
    return (a - (rounded - b_part)) + (b - b_part)


cdef inline Vec log_of_sum(Vec a, Vec b) noexcept nogil:
    """log(a + b) for a + b >= 0, as if the sum were exact: with a = 1 this is log1p(b)."""
    cdef Vec u = a + b
    cdef Vec one = Vec(1.0), unit = Vec(integer_unit())
    # u = 2**k * (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)).
    cdef Vec field = add_bits(u, subtract_bits(one, Vec(0.7071067811865476)))
    field = shift_bits(field, -<int>FRACTION_BITS)
    cdef Vec k = add_bits(field, unit) - (integer_unit() + exponent_bias())
    cdef Vec f = add_bits(subtract_bits(u, shift_bits(field, FRACTION_BITS)), one) - 1.0
    # log(1 + f) = 2 atanh(s) = f - s * (f - 2 s**2 / 3 - 2 s**4 / 5 - ...)
    cdef Vec s = f / (f + 2.0)
    cdef Vec square = s * s, series = Vec(0.0)
    cdef int term
    for term in range(<int>by_precision(4, 10), 0, -1):
        series = (series + 2.0 / (2 * term + 1)) * square
    cdef Vec result = add_ln2_times(k, f + (rounding_error(a, b, u) / u - s * (f - series)), 1)
    return select(u == 0.0, Vec(-INFINITY), select(u < INFINITY, result, u))
