# softmax and log_softmax, with m the row's maximum and S its sum of exp(z - m):
#
#     softmax = exp(z - m) / S      log_softmax = (z - m) - log S

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from xentops.kernels.rows.driver cimport Job, Stats, run_job
from xentops.kernels.rows.exp_sums cimport (
    exponentiate, measure_log_sum, merge_lifted, nan_if_infinite, recall_exponentials, rescaled,
)
from xentops.kernels.rows.layout cimport OUT, WHERE, X, bind, has
from xentops.kernels.rows.logits cimport begin_logits, fill_outside, measure_max, recall_logits
from xentops.kernels.rows.map_loop cimport Formula, RowValues, map_tile
from xentops.kernels.rows.moves cimport read_tile, store_tile
from xentops.kernels.rows.primitives cimport A, SHIFT, Inputs, only, row_sum, set_rows
from xentops.kernels.rows.sources cimport Place, Source, main_buffer, read
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.tiling cimport RETAINABLE, cut_into_tiles
from xentops.kernels.simd.arrays cimport allocate_like, readable
from xentops.kernels.simd.math cimport LIFT, log_of_sum, not_finite, unlift
from xentops.kernels.simd.sums cimport sum_of, total
from xentops.kernels.simd.vec cimport Vec, any_lane

cnp.import_array()


cdef inline void write_probabilities(
    Work* work, Formula formula, Source values, double absent
) noexcept nogil:
    # In a regular row, absent entries come out right by themselves.
    cdef bint mend = work.irregular and has(work.layout, WHERE)
    if not map_tile(work, formula, only(values), not mend):
        fill_outside(work, work.buffers[<int>X], read_tile(work, WHERE) if mend else NULL, absent)
        store_tile(work)


cdef void measure_softmax(Job* job, Work* work, Stats* stats) noexcept nogil:
    cdef Py_ssize_t g
    measure_max(job, work, NULL, stats)
    exponentiate(work)
    for g in range(work.row_vectors):
        stats[g].top = sum_of(Vec(0.0))
        stats[g].below = row_sum(work, work.second, g)


cdef void finish_softmax(Job* _job, Work* work, Stats* stats, bint _report) noexcept nogil:
    cdef Py_ssize_t g
    cdef Vec factor
    work.irregular = False
    for g in range(work.row_vectors):
        factor = Vec(1.0) / total(stats[g].below)
        work.irregular |= any_lane(not_finite(factor))
        set_rows(work, A, g, factor)
        set_rows(work, SHIFT, g, stats[g].max)


cdef inline Vec softmax_formula(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return read(tiles.z, at) * row.a


cdef inline Vec rescaled_softmax_formula(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return rescaled(tiles, at, row) * row.a


cdef void write_softmax(Job* job, Work* work) noexcept nogil:
    if recall_exponentials(job, work):
        write_probabilities(work, rescaled_softmax_formula, main_buffer(work), 0.0)
    else:
        write_probabilities(work, softmax_formula, main_buffer(work), 0.0)


cdef inline Vec log_sum(Stats* stats) noexcept nogil:
    return log_of_sum(total(stats.top), total(stats.below) * unlift(LIFT))


cdef void finish_log_softmax(Job* _job, Work* work, Stats* stats, bint _report) noexcept nogil:
    cdef Py_ssize_t g
    cdef Vec offset
    work.irregular = False
    for g in range(work.row_vectors):
        offset = log_sum(stats + g) + nan_if_infinite(stats[g].max)
        work.irregular |= any_lane(not_finite(offset))
        set_rows(work, A, g, offset)
        set_rows(work, SHIFT, g, stats[g].max)


cdef inline Vec log_softmax_formula(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return (read(tiles.z, at) - row.shift) - row.a


cdef void write_log_softmax(Job* job, Work* work) noexcept nogil:
    write_probabilities(work, log_softmax_formula, recall_logits(job, work), -INFINITY)


def softmax(
    cnp.ndarray x, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray out, cnp.dtype dtype,
    uint64_t class_axes, double scale, bint log, double softcap=0,
):
    """Return the softmax of x, or its logarithm, in `out` or a new array."""
    cdef Job job
    if out is None:
        out = allocate_like(x, dtype)
    x, bias, where = readable(x), readable(bias), readable(where)
    begin_logits(&job, x, class_axes, scale, bias, where)
    job.merge = merge_lifted
    bind(&job.layout, OUT, out)
    cut_into_tiles(&job.layout, RETAINABLE)
    job.softcap = softcap
    job.measure = measure_log_sum if log else measure_softmax
    job.finish = finish_log_softmax if log else finish_softmax
    job.write = write_log_softmax if log else write_softmax
    run_job(&job)
    return out
