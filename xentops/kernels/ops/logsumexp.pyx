# logsumexp = m + log S, with m the row's maximum and S its sum of exp(z - m), weighted or not.

cimport numpy as cnp
from libc.stdint cimport uint64_t

from xentops.kernels.rows.driver cimport Job, Stats, run_job
from xentops.kernels.rows.exp_sums cimport measure_log_sum, merge_exp_sums, merge_lifted
from xentops.kernels.rows.layout cimport PARTNER, RESULT, SECOND_RESULT, WHERE, bind, has
from xentops.kernels.rows.logits cimport begin_logits, fill_outside, measure_max
from xentops.kernels.rows.max_loop cimport max_strips
from xentops.kernels.rows.moves cimport load_tile, read_tile, store_rows
from xentops.kernels.rows.primitives cimport (
    A, B, Inputs, coefficient, pair, per_row, row_sum, set_rows,
)
from xentops.kernels.rows.sources cimport Place, buffered, main_buffer, read
from xentops.kernels.rows.sum_loop cimport FETCH, Pair, sum_strips
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.tiling cimport LOST, cut_into_tiles
from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.math cimport LIFT, absolute, largest, log_of_sum, unlift, vexp
from xentops.kernels.simd.sums cimport total
from xentops.kernels.simd.vec cimport (
    Mask, Vec, add_where, any_lane, by_precision, larger, real, select,
)

cnp.import_array()


cdef inline Vec weighted_exp_term(Inputs tiles, Place at, Vec shift, Pair* sums) noexcept nogil:
    # Not lifted, since the weights may use up the exponent's range.
    cdef Vec z = read(tiles.z, at), b = read(tiles.u, at)
    sums.first = add_where(z == shift, sums.first, b)
    sums.second = add_where(z != shift, sums.second, b * vexp(z - shift, 0))
    return z


cdef inline Vec magnitude(void* _how, Vec x, Place _at) noexcept nogil:
    return absolute(x)


cdef void measure_weighted_sum(Job* job, Work* work, Stats* stats) noexcept nogil:
    cdef const real* b = read_tile(work, PARTNER)
    cdef Py_ssize_t g
    if has(&job.layout, WHERE):
        fill_outside(work, load_tile(work, PARTNER, 0.0), read_tile(work, WHERE), 0.0)
    max_strips(work, magnitude, NULL, buffered(work, b))
    for g in range(work.row_vectors):
        stats[g].picked = per_row(work, work.first, g, True)
    measure_max(job, work, b, stats)
    sum_strips(work, weighted_exp_term, pair(main_buffer(work), buffered(work, b)), FETCH)
    for g in range(work.row_vectors):
        stats[g].top = row_sum(work, work.first, g)
        stats[g].below = row_sum(work, work.second, g)


cdef void merge_weighted_sum(Job* _job, Stats* stats, Stats* later) noexcept nogil:
    stats.picked = larger(stats.picked, later.picked)
    merge_exp_sums(stats, later, 0)


cdef enum:
    # In place of a sign: the weights cancelled or overflowed, so the row's result is not reliable.
    DOUBTFUL = 2

cdef struct WeightedJob:
    Job job
    bint doubtful


cdef inline Mask is_doubtful(Stats* stats, Vec size) noexcept nogil:
    """Tell whether the sum may have overflowed, or is so small that underflowed terms count."""
    cdef Vec heaviest = stats.picked
    cdef Mask small = size < larger(heaviest, Vec(1.0)) * by_precision(1e-24, 1e-280)
    return (small & (stats.max > -largest())) | (heaviest > by_precision(1e26, 1e296))


cdef void finish_logsumexp(Job* job, Work* work, Stats* stats, bint report) noexcept nogil:
    cdef bint weighted = has(&job.layout, PARTNER), signed = has(&job.layout, SECOND_RESULT)
    cdef Vec top, below, whole, sign
    cdef Mask doubtful
    cdef Py_ssize_t g
    for g in range(work.row_vectors if report else 0):
        top = total(stats[g].top)
        below = total(stats[g].below) * (1.0 if weighted else unlift(LIFT))
        if signed:
            whole = top + below
            sign = select(whole < 0.0, Vec(-1.0), select(whole > 0.0, Vec(1.0), whole))
            top, below = top * sign, below * sign
            if weighted:
                doubtful = is_doubtful(stats + g, absolute(whole))
                if any_lane(doubtful):
                    sign = select(doubtful, Vec(DOUBTFUL), sign)
                    (<WeightedJob*>job).doubtful = True
            set_rows(work, B, g, sign)
        set_rows(work, A, g, stats[g].max + log_of_sum(top, below))
    if report:
        store_rows(work, RESULT, coefficient(work, A))
        store_rows(work, SECOND_RESULT, coefficient(work, B))


def logsumexp(
    cnp.ndarray x, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray b, cnp.ndarray out,
    cnp.ndarray sign, uint64_t class_axes, double scale,
):
    """Write the logarithm of |sum(b * exp(z))| to `out`, and tell whether any row is doubtful.

    With b, `sign` is required.
    """
    cdef WeightedJob weighted
    cdef Job* job = &weighted.job
    weighted.doubtful = False
    x, bias, where, b = readable(x), readable(bias), readable(where), readable(b)
    begin_logits(job, x, class_axes, scale, bias, where)
    job.merge = merge_lifted
    bind(&job.layout, PARTNER, b)
    bind(&job.layout, RESULT, out)
    bind(&job.layout, SECOND_RESULT, sign)
    cut_into_tiles(&job.layout, LOST)
    job.measure, job.finish = measure_log_sum, finish_logsumexp
    if b is not None:
        job.measure, job.merge = measure_weighted_sum, merge_weighted_sum
    run_job(job)
    return weighted.doubtful
