# What every exponential kernel shares: the sum of exp(z - m), with m the row's maximum.
#
# That sum is kept as `top`, the number of entries equal to m, and `below`, the rest. Its logarithm
# is then log1p(below) for a single winner, which keeps its digits however small it is.
#
# m is never below the lowest finite number, so a row of -inf needs no special case: it sums to 0.

from xentops.kernels.rows.driver cimport Job, Stats
from xentops.kernels.rows.map_loop cimport RowValues
from xentops.kernels.rows.primitives cimport Inputs
from xentops.kernels.rows.sources cimport Place, read
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.math cimport unlift, vexp, vexpm1
from xentops.kernels.simd.sums cimport accumulate, total
from xentops.kernels.simd.vec cimport Mask, Vec, any_lane, larger, select

# Replace z by the lifted exp(z - m); its whole sum goes to work.second.
cdef void exponentiate(Work* work) noexcept nogil

# Find `top` and `below`; with `keep`, also replace z by the lifted exp(z - m).
cdef void measure_exp_sums(Work* work, Stats* stats, bint keep) noexcept nogil

# See that X's buffer holds the lifted exp(z - m); True if it is yet to be `rescaled`.
cdef bint recall_exponentials(Job* job, Work* work) noexcept nogil

cdef void merge_lifted(Job* _job, Stats* stats, Stats* later) noexcept nogil

cdef void measure_log_sum(Job* job, Work* work, Stats* stats) noexcept nogil


cdef inline Vec rescaled(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return read(tiles.z, at) * row.rescale


cdef inline Vec drop_to(Vec old_max, Vec new_max) noexcept nogil:
    """old_max - new_max, which is 0 if both are +inf."""
    return select(old_max == new_max, Vec(0.0), old_max - new_max)


cdef inline Vec demoted(Stats* stats, Vec drop, int lift) noexcept nogil:
    """All of a part's entries as seen from a larger maximum."""
    return (total(stats.top) + total(stats.below) * unlift(lift)) * vexp(drop, lift)


cdef inline void merge_exp_sums(Stats* stats, Stats* later, int lift) noexcept nogil:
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
