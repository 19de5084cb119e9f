# Entropy. With m the row's maximum, e = exp(z - m), S = sum(e) and G = sum(e * (m - z)):
#
#     H = log S + G / S          dH / dz = e / S * ((m - z) - G / S)
#
# No term of H is negative, so a tiny entropy keeps its digits.

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from xentops.kernels.rows.coefficients cimport coefficient, row_sum, row_vector, set_rows
from xentops.kernels.rows.driver cimport RowKernel, run_rows
from xentops.kernels.rows.exp_sums cimport (
    ExpSums, demoted, exp_sums_of, log_sum, lower_exp_term, merge_exp_sums,
)
from xentops.kernels.rows.layout cimport OUT, OUTPUT, PER_ROW, Layout, bind
from xentops.kernels.rows.logits cimport (
    INSIDE, LOGIT_COEFFICIENTS, LOGIT_SLOTS, SHIFT, Logits, begin_logits, count_inside, measure_max,
    recall_logits,
)
from xentops.kernels.rows.map_loop cimport write_tile
from xentops.kernels.rows.moves cimport load_rows, store_rows
from xentops.kernels.rows.sources cimport Inputs, Place, main_buffer, only, read
from xentops.kernels.rows.sum_loop cimport FETCH, THREE_SUMS, Sums, sum_strips
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.tiling cimport LOST, RETAINABLE, cut_into_tiles
from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.math cimport (
    LIFT, exp_from, largest, lifted_exp_parts, times_unless_zero, unlift, vexp, vexpm1,
)
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of, total
from xentops.kernels.simd.vec cimport Mask, Vec, larger, select

cnp.import_array()

cdef enum:
    UPSTREAM = LOGIT_SLOTS
    ENTROPIES

cdef enum:
    ENTROPY = LOGIT_COEFFICIENTS
    MEAN_GAP  # G / S
    FACTOR  # the upstream gradient over S

cdef struct Options:
    Logits logits
    double grad_factor

cdef struct Stats:
    ExpSums exps
    Sum gaps  # G, lifted
    Sum inside


cdef inline Vec gap_between(Vec high, Vec low) noexcept nogil:
    """Finite even for -inf, so that a weight of 0 cancels it."""
    return -larger(Vec(-largest()), low - high)


cdef inline Vec entropy_term(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil:
    cdef Vec e = lower_exp_term(tiles, at, row, sums)
    sums.third = sums.third + e * gap_between(row[SHIFT], read(tiles.z, at))
    return e


cdef void measure(Work* work, void* data) noexcept nogil:
    cdef Stats* stats = <Stats*>data
    cdef Py_ssize_t g
    measure_max(work, &(<Options*>work.options).logits, NULL)
    count_inside(work, False)
    sum_strips(work, entropy_term, only(main_buffer(work)), THREE_SUMS | FETCH)
    for g in range(work.row_vectors):
        stats[g].exps = exp_sums_of(work, g)
        stats[g].gaps = row_sum(work, work.third, g)
        stats[g].inside = sum_of(row_vector(work, INSIDE, g))


cdef inline void raise_gaps(Stats* part, Vec new_max) noexcept nogil:
    """Measure G from a larger maximum. As in `merge_exp_sums`, a small rise is added."""
    cdef Vec drop = -gap_between(new_max, part.exps.max), gaps = total(part.gaps)
    cdef Vec rise = -drop * demoted(&part.exps, drop, LIFT)
    cdef Mask far = drop < -0.5
    accumulate(&part.gaps, gaps * vexpm1(drop) + rise)
    part.gaps.value = select(far, gaps * unlift(LIFT) * vexp(drop, LIFT) + rise, part.gaps.value)
    part.gaps.error = select(far, Vec(0.0), part.gaps.error)


cdef void merge(Work* _work, void* data, void* later_data) noexcept nogil:
    cdef Stats* stats = <Stats*>data
    cdef Stats later = (<Stats*>later_data)[0]
    cdef Vec new_max = larger(stats.exps.max, later.exps.max)
    raise_gaps(stats, new_max)
    raise_gaps(&later, new_max)
    accumulate(&stats.gaps, total(later.gaps))
    accumulate(&stats.inside, total(later.inside))
    merge_exp_sums(&stats.exps, &later.exps, LIFT)


cdef void finish(Work* work, void* data, bint report) noexcept nogil:
    cdef Stats* stats = <Stats*>data
    cdef Vec below, whole, gaps, value
    cdef Py_ssize_t g
    load_rows(work, UPSTREAM, (<Options*>work.options).grad_factor, coefficient(work, FACTOR))
    for g in range(work.row_vectors):
        below, gaps = total(stats[g].exps.below), total(stats[g].gaps)
        whole = total(stats[g].exps.top) + below * unlift(LIFT)
        value = log_sum(&stats[g].exps) + gaps * unlift(LIFT) / whole
        # log S underflows before H does.
        value = select((whole == 1.0) & (below < 1.0), (below + gaps) * unlift(LIFT), value)
        set_rows(work, ENTROPY, g, select(total(stats[g].inside) == 0.0, Vec(0.0), value))
        set_rows(work, MEAN_GAP, g, gaps * unlift(LIFT) / whole)
        set_rows(work, FACTOR, g, times_unless_zero(row_vector(work, FACTOR, g), Vec(1.0) / whole))
        set_rows(work, SHIFT, g, stats[g].exps.max)
    if report:
        store_rows(work, ENTROPIES, coefficient(work, ENTROPY))


cdef inline Vec gradient(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    cdef Vec z = read(tiles.z, at), gap = gap_between(row[SHIFT], z)
    cdef Vec share = exp_from(lifted_exp_parts(-gap)) * (gap - row[MEAN_GAP]) * unlift(LIFT)
    return select((z != -INFINITY) & (row[FACTOR] != 0.0), share * row[FACTOR], Vec(0.0))


cdef void write(Work* work) noexcept nogil:
    write_tile(work, gradient, only(recall_logits(work, &(<Options*>work.options).logits)), False)


def entropy(
    cnp.ndarray logits, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray upstream, cnp.ndarray out,
    cnp.ndarray grad, uint64_t class_axes, double scale, double grad_factor,
):
    """Write the rows' entropies to `out`, and dH/dz * upstream * grad_factor to `grad`, if given.

    `upstream` is a float64 per row, or None for 1. A row with nothing inside `where` has an entropy
    of 0, and one whose softmax is NaN has NaN. The gradient is 0 where z is -inf or upstream is 0.
    """
    cdef Layout layout
    cdef Options options
    logits, bias, where = readable(logits), readable(bias), readable(where)
    upstream = readable(upstream)
    options.logits = begin_logits(&layout, logits, class_axes, bias, where, scale, 0)
    options.grad_factor = grad_factor
    bind(&layout, UPSTREAM, upstream, PER_ROW)
    bind(&layout, ENTROPIES, out, PER_ROW)
    bind(&layout, OUT, grad, OUTPUT)
    cut_into_tiles(&layout, LOST if grad is None else RETAINABLE)
    run_rows(&layout, RowKernel(sizeof(Stats), measure, merge, finish, write, 0), &options)
