# What every exponential kernel shares: the sum of exp(z - m), with m the row's maximum.
#
# That sum is kept as `top`, the number of entries equal to m, and `below`, the rest. Its logarithm
# is then log1p(below) for a single winner, which keeps its digits however small it is.
#
# m is never below the lowest finite number, so a row of -inf needs no special case: it sums to 0.

from xentops.kernels.rows.coefficients cimport per_row, row_sum, row_vector
from xentops.kernels.rows.logits cimport RESCALE, SHIFT, Logits
from xentops.kernels.rows.sources cimport Inputs, Place, read
from xentops.kernels.rows.sum_loop cimport Sums
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.math cimport (
    LIFT, Exp, exp_from, lifted_exp_parts, log_of_sum, unlift, vexp, vexpm1,
)
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of, total
from xentops.kernels.simd.vec cimport (
    Mask, Vec, add_product_where, add_where, any_lane, larger, select,
)

cdef struct ExpSums:
    Vec max
    Sum top  # weight of the entries equal to the maximum
    Sum below  # exp(z - max) of the others, lifted

# After `measure_max`, replace z by the lifted exp(z - m); its whole sum goes to work.second.
cdef void exponentiate(Work* work) noexcept nogil

# After `measure_max`, sum the tile for `exp_sums_of`; with `keep`, also replace z as above.
cdef void sum_exponentials(Work* work, bint keep) noexcept nogil

# See that X's buffer holds the lifted exp(z - m); True if it is yet to be `rescaled`.
cdef bint recall_exponentials(Work* work, const Logits* logits) noexcept nogil

# A Measure and a Merge, for a kernel whose statistics are ExpSums and whose options are Logits.
cdef void measure_log_sum(Work* work, void* stats) noexcept nogil
cdef void merge_lifted(Work* work, void* stats, void* later) noexcept nogil


cdef inline Vec lower_exp_term(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil:
    """Count the entries below the maximum, and sum their exponentials."""
    cdef Vec z = read(tiles.z, at)
    cdef Exp e = lifted_exp_parts(z - row[SHIFT])
    cdef Mask lower = z != row[SHIFT]  # not their difference, which is NaN for a winner of +inf
    sums.first = add_where(lower, sums.first, Vec(1.0))
    sums.second = add_product_where(lower, sums.second, e.slope * e.r + 1.0, e.power)
    return exp_from(e)


cdef inline ExpSums exp_sums_of(Work* work, Py_ssize_t g) noexcept nogil:
    """Collect what `lower_exp_term` summed for vector number g of the rows, once."""
    cdef Vec entries = Vec(<double>(work.tile.pitch if work.tile.along else work.tile.lines))
    cdef ExpSums sums
    sums.max = row_vector(work, SHIFT, g)
    sums.top = sum_of(entries - per_row(work, work.first, g, False))
    sums.below = row_sum(work, work.second, g)
    return sums


cdef inline Vec rescaled(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    return read(tiles.z, at) * row[RESCALE]


cdef inline Vec drop_to(Vec old_max, Vec new_max) noexcept nogil:
    """old_max - new_max, which is 0 if both are +inf."""
    return select(old_max == new_max, Vec(0.0), old_max - new_max)


cdef inline Vec demoted(ExpSums* stats, Vec drop, int lift) noexcept nogil:
    """All of a part's entries as seen from a larger maximum."""
    return (total(stats.top) + total(stats.below) * unlift(lift)) * vexp(drop, lift)


cdef inline void merge_exp_sums(ExpSums* stats, ExpSums* later, int lift) noexcept nogil:
    cdef Vec zero = Vec(0.0), new_max = larger(stats.max, later.max)
    cdef Vec drop = drop_to(stats.max, new_max), whole, change
    cdef Mask beaten = drop < 0.0, far = drop < -0.5
    if any_lane(beaten):
        # A rising row rescales the sum once per block. Adding sum * expm1(drop) costs an error in
        # proportion to the rise, where multiplying by exp(drop) would cost a rounding each time.
        whole = demoted(stats, drop, lift)
        accumulate(&stats.below, select(beaten, total(stats.top) * (1 / unlift(lift)), zero))
        change = select(beaten, total(stats.below) * vexpm1(drop), zero)
        accumulate(&stats.below, change)
        stats.below.value = select(far, whole, stats.below.value)
        stats.below.error = select(far, zero, stats.below.error)
        stats.top.value = select(beaten, zero, stats.top.value)
        stats.top.error = select(beaten, zero, stats.top.error)
    drop = drop_to(later.max, new_max)
    beaten = drop < 0.0
    accumulate(&stats.top, select(beaten, zero, total(later.top)))
    accumulate(&stats.below, select(beaten, demoted(later, drop, lift), total(later.below)))
    stats.max = new_max


cdef inline Vec nan_if_infinite(Vec x) noexcept nogil:
    """0 for a finite maximum. Probabilities are undefined beside +inf."""
    return x - x


cdef inline Vec log_sum(ExpSums* sums) noexcept nogil:
    """log(sum(exp(z - m))), which is NaN beside +inf."""
    cdef Vec below = total(sums.below) * unlift(LIFT)
    return log_of_sum(total(sums.top), below) + nan_if_infinite(sums.max)
