# The loops of exp_sums.pxd.

from xentops.kernels.rows.coefficients cimport row_vector, set_rows
from xentops.kernels.rows.logits cimport RESCALE, SHIFT, Logits, load_logits, measure_max
from xentops.kernels.rows.sources cimport Inputs, Place, main_buffer, only, read
from xentops.kernels.rows.sum_loop cimport FETCH, KEEP, Sums, sum_strips
from xentops.kernels.rows.tiles cimport Work, block_maxima, recomputes
from xentops.kernels.simd.math cimport LIFT, exp_from, lifted_exp_parts, vexp
from xentops.kernels.simd.vec cimport LANES, Vec, load


cdef inline Vec exp_term(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil:
    cdef Vec e = exp_from(lifted_exp_parts(read(tiles.z, at) - row[SHIFT]))
    sums.second = sums.second + e
    return e


cdef void exponentiate(Work* work) noexcept nogil:
    sum_strips(work, exp_term, only(main_buffer(work)), KEEP | FETCH)


cdef void sum_exponentials(Work* work, bint keep) noexcept nogil:
    if keep:
        sum_strips(work, lower_exp_term, only(main_buffer(work)), KEEP | FETCH)
    else:
        sum_strips(work, lower_exp_term, only(main_buffer(work)), FETCH)


cdef bint recall_exponentials(Work* work, const Logits* logits) noexcept nogil:
    cdef Py_ssize_t g
    cdef Vec drop
    if work.layout.classes.count == 1:
        return False
    if recomputes(work):
        load_logits(work, logits, NULL)
        exponentiate(work)
        return False
    for g in range(work.row_vectors):
        drop = drop_to(load(block_maxima(work) + g * LANES), row_vector(work, SHIFT, g))
        set_rows(work, RESCALE, g, vexp(drop, 0))
    return True


cdef void merge_lifted(Work* _work, void* stats, void* later) noexcept nogil:
    merge_exp_sums(<ExpSums*>stats, <ExpSums*>later, LIFT)


cdef void measure_log_sum(Work* work, void* stats) noexcept nogil:
    cdef Py_ssize_t g
    measure_max(work, <Logits*>work.options, NULL)
    sum_exponentials(work, False)
    for g in range(work.row_vectors):
        (<ExpSums*>stats)[g] = exp_sums_of(work, g)
