# logsumexp = m + log S, with m the row's maximum and S its sum of exp(z - m), weighted or not.

cimport numpy as cnp
from libc.stdint cimport uint64_t

from xentops.kernels.rows.coefficients cimport coefficient, per_row, row_sum, row_vector, set_rows
from xentops.kernels.rows.driver cimport RowKernel, run_rows
from xentops.kernels.rows.exp_sums cimport ExpSums, measure_log_sum, merge_exp_sums, merge_lifted
from xentops.kernels.rows.layout cimport INPUT, PER_ROW, X, Layout, bind, has
from xentops.kernels.rows.logits cimport (
    LOGIT_COEFFICIENTS, LOGIT_SLOTS, SHIFT, WHERE, Logits, begin_logits, fill_outside, measure_max,
)
from xentops.kernels.rows.max_loop cimport max_strips
from xentops.kernels.rows.moves cimport load_tile, read_tile, store_rows
from xentops.kernels.rows.sources cimport Inputs, Place, buffered, main_buffer, pair, read
from xentops.kernels.rows.sum_loop cimport FETCH, Sums, sum_strips
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.tiling cimport LOST, cut_into_tiles
from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.math cimport LIFT, absolute, largest, log_of_sum, unlift, vexp
from xentops.kernels.simd.sums cimport total
from xentops.kernels.simd.vec cimport (
    Mask, Vec, add_where, any_lane, by_precision, larger, real, select,
)

cnp.import_array()

cdef enum:
    # In place of a sign: the weights cancelled or overflowed, so the row's result is not reliable.
    DOUBTFUL = 2

cdef enum:
    WEIGHTS = LOGIT_SLOTS
    RESULTS
    SIGNS

cdef enum:
    RESULT = LOGIT_COEFFICIENTS
    SIGN

cdef struct Options:
    Logits logits  # first, for `measure_log_sum`
    bint doubtful

cdef struct WeightedSums:
    ExpSums exps  # not lifted, since the weights may use up the exponent's range
    Vec heaviest  # the largest |b|


cdef inline Vec weighted_term(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil:
    cdef Vec z = read(tiles.z, at), b = read(tiles.u, at), shift = row[SHIFT]
    sums.first = add_where(z == shift, sums.first, b)
    sums.second = add_where(z != shift, sums.second, b * vexp(z - shift, 0))
    return z


cdef inline Vec magnitude(void* _how, Vec x, Place _at) noexcept nogil:
    return absolute(x)


cdef void measure_weighted_sum(Work* work, void* data) noexcept nogil:
    cdef WeightedSums* stats = <WeightedSums*>data
    cdef const real* b = read_tile(work, WEIGHTS)
    cdef Py_ssize_t g
    if has(work.layout, WHERE):
        fill_outside(work, load_tile(work, WEIGHTS, 0.0), 0.0)
    max_strips(work, magnitude, NULL, buffered(work, b), X)
    for g in range(work.row_vectors):
        stats[g].heaviest = per_row(work, work.first, g, True)
    measure_max(work, <Logits*>work.options, b)
    sum_strips(work, weighted_term, pair(main_buffer(work), buffered(work, b)), FETCH)
    for g in range(work.row_vectors):
        stats[g].exps.max = row_vector(work, SHIFT, g)
        stats[g].exps.top = row_sum(work, work.first, g)
        stats[g].exps.below = row_sum(work, work.second, g)


cdef void merge_weighted_sum(Work* _work, void* data, void* later_data) noexcept nogil:
    cdef WeightedSums* stats = <WeightedSums*>data
    cdef WeightedSums* later = <WeightedSums*>later_data
    stats.heaviest = larger(stats.heaviest, later.heaviest)
    merge_exp_sums(&stats.exps, &later.exps, 0)


cdef inline Mask is_doubtful(WeightedSums* stats, Vec size) noexcept nogil:
    """Tell whether the sum may have overflowed, or is so small that lost digits count."""
    cdef Mask small = size < larger(stats.heaviest, Vec(1.0)) * by_precision(1e-24, 1e-280)
    # Where the peak's weights cancel, those below it may too, and leave only a rounding error.
    cdef Mask cancelled = total(stats.exps.top) == 0.0
    small = small | (cancelled & (size < stats.heaviest * by_precision(1e-2, 1e-4)))
    return (small & (stats.exps.max > -largest())) | (stats.heaviest > by_precision(1e26, 1e296))


cdef void finish_logsumexp(Work* work, void* stats, bint report) noexcept nogil:
    cdef bint weighted = has(work.layout, WEIGHTS), signed = has(work.layout, SIGNS)
    cdef ExpSums* exps
    cdef Vec top, below, whole, sign
    cdef Mask doubtful
    cdef Py_ssize_t g
    if not report:
        return
    for g in range(work.row_vectors):
        exps = &(<WeightedSums*>stats)[g].exps if weighted else <ExpSums*>stats + g
        top = total(exps.top)
        below = total(exps.below) * (1.0 if weighted else unlift(LIFT))
        if signed:
            whole = top + below
            sign = select(whole < 0.0, Vec(-1.0), select(whole > 0.0, Vec(1.0), whole))
            top, below = top * sign, below * sign
            if weighted:
                doubtful = is_doubtful(<WeightedSums*>stats + g, absolute(whole))
                if any_lane(doubtful):
                    sign = select(doubtful, Vec(DOUBTFUL), sign)
                    (<Options*>work.options).doubtful = True
            set_rows(work, SIGN, g, sign)
        set_rows(work, RESULT, g, exps.max + log_of_sum(top, below))
    store_rows(work, RESULTS, coefficient(work, RESULT))
    store_rows(work, SIGNS, coefficient(work, SIGN))


def logsumexp(
    cnp.ndarray x, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray b, cnp.ndarray out,
    cnp.ndarray sign, uint64_t class_axes, double scale,
):
    """Write the logarithm of |sum(b * exp(z))| to `out`, and tell whether any row is doubtful.

    With b, `sign` is required.
    """
    cdef Layout layout
    cdef Options options
    cdef RowKernel kernel = RowKernel(
        sizeof(ExpSums), measure_log_sum, merge_lifted, finish_logsumexp, NULL, 0
    )
    x, bias, where, b = readable(x), readable(bias), readable(where), readable(b)
    options.logits = begin_logits(&layout, x, class_axes, bias, where, scale, 0)
    options.doubtful = False
    bind(&layout, WEIGHTS, b, INPUT)
    bind(&layout, RESULTS, out, PER_ROW)
    bind(&layout, SIGNS, sign, PER_ROW)
    cut_into_tiles(&layout, LOST)
    if b is not None:
        kernel.stats_bytes = sizeof(WeightedSums)
        kernel.measure, kernel.merge = measure_weighted_sum, merge_weighted_sum
    run_rows(&layout, kernel, &options)
    return options.doubtful
