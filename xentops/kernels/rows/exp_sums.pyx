# The loops of exp_sums.pxd.

from xentops.kernels.rows.driver cimport Job, Stats
from xentops.kernels.rows.logits cimport load_logits, measure_max
from xentops.kernels.rows.primitives cimport (
    RESCALE, SHIFT, Inputs, only, per_row, row_sum, row_vector, set_rows,
)
from xentops.kernels.rows.sources cimport Place, main_buffer, read
from xentops.kernels.rows.sum_loop cimport FETCH, KEEP, Pair, sum_strips
from xentops.kernels.rows.tiles cimport Work, block_maxima, recomputes
from xentops.kernels.simd.math cimport LIFT, Exp, lifted_exp_parts, vexp
from xentops.kernels.simd.sums cimport sum_of
from xentops.kernels.simd.vec cimport LANES, Mask, Vec, add_product_where, add_where, load


cdef inline Vec exp_term(Inputs tiles, Place at, Vec shift, Pair* sums) noexcept nogil:
    cdef Exp parts = lifted_exp_parts(read(tiles.z, at) - shift)
    cdef Vec e = (parts.slope * parts.r + 1.0) * parts.power
    sums.second = sums.second + e
    return e


cdef void exponentiate(Work* work) noexcept nogil:
    sum_strips(work, exp_term, only(main_buffer(work)), KEEP | FETCH)


cdef inline Vec lower_exp_term(Inputs tiles, Place at, Vec shift, Pair* sums) noexcept nogil:
    """Count the entries below the maximum, and sum their exponentials."""
    cdef Vec z = read(tiles.z, at)
    cdef Exp e = lifted_exp_parts(z - shift)
    cdef Vec fraction = e.slope * e.r + 1.0
    cdef Mask lower = z != shift  # not z - shift, which is NaN for a winner of +inf
    sums.first = add_where(lower, sums.first, Vec(1.0))
    sums.second = add_product_where(lower, sums.second, fraction, e.power)
    return fraction * e.power


cdef void measure_exp_sums(Work* work, Stats* stats, bint keep) noexcept nogil:
    cdef Vec entries = Vec(<double>(work.tile.pitch if work.tile.along else work.tile.lines))
    cdef Py_ssize_t g
    if keep:
        sum_strips(work, lower_exp_term, only(main_buffer(work)), KEEP | FETCH)
    else:
        sum_strips(work, lower_exp_term, only(main_buffer(work)), FETCH)
    for g in range(work.row_vectors):
        stats[g].top = sum_of(entries - per_row(work, work.first, g, False))
        stats[g].below = row_sum(work, work.second, g)


cdef bint recall_exponentials(Job* job, Work* work) noexcept nogil:
    cdef Py_ssize_t g
    cdef Vec drop
    if job.layout.classes.count == 1:
        return False
    if recomputes(work):
        load_logits(job, work, NULL)
        exponentiate(work)
        return False
    for g in range(work.row_vectors):
        drop = drop_to(load(block_maxima(work) + g * LANES), row_vector(work, SHIFT, g))
        set_rows(work, RESCALE, g, vexp(drop, 0))
    return True


cdef void merge_lifted(Job* _job, Stats* stats, Stats* later) noexcept nogil:
    merge_exp_sums(stats, later, LIFT)


cdef void measure_log_sum(Job* job, Work* work, Stats* stats) noexcept nogil:
    measure_max(job, work, NULL, stats)
    measure_exp_sums(work, stats, False)
