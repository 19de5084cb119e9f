# softmax and log_softmax, with m the row's maximum and S its sum of exp(z - m):
#
#     softmax = exp(z - m) / S      log_softmax = (z - m) - log S

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from xentops.kernels.rows.coefficients cimport row_sum, row_vector, set_rows
from xentops.kernels.rows.driver cimport RowKernel, run_rows
from xentops.kernels.rows.exp_sums cimport (
    ExpSums, exponentiate, log_sum, measure_log_sum, merge_lifted, recall_exponentials, rescaled,
)
from xentops.kernels.rows.layout cimport OUT, OUTPUT, X, Layout, bind, has
from xentops.kernels.rows.logits cimport (
    LOGIT_COEFFICIENTS, SHIFT, WHERE, Logits, begin_logits, fill_outside, measure_max,
    recall_logits,
)
from xentops.kernels.rows.map_loop cimport Formula, map_tile
from xentops.kernels.rows.moves cimport store_tile
from xentops.kernels.rows.sources cimport Inputs, Place, Source, main_buffer, only, read
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.tiling cimport RETAINABLE, cut_into_tiles
from xentops.kernels.simd.arrays cimport allocate_like, readable
from xentops.kernels.simd.math cimport not_finite
from xentops.kernels.simd.sums cimport sum_of, total
from xentops.kernels.simd.vec cimport Vec, any_lane

cnp.import_array()

cdef enum:
    PER_SUM = LOGIT_COEFFICIENTS  # 1 / S
    LOG_SUM


cdef inline void write_probabilities(
    Work* work, Formula formula, Source values, double absent
) noexcept nogil:
    # In a regular row, absent entries come out right by themselves.
    cdef bint mend = work.irregular and has(work.layout, WHERE)
    if not map_tile(work, formula, only(values), not mend):
        if mend:
            fill_outside(work, work.buffers[X], absent)
        store_tile(work, X, OUT)


cdef void measure_softmax(Work* work, void* data) noexcept nogil:
    cdef ExpSums* stats = <ExpSums*>data
    cdef Py_ssize_t g
    measure_max(work, <Logits*>work.options, NULL)
    exponentiate(work)
    for g in range(work.row_vectors):
        stats[g].max = row_vector(work, SHIFT, g)
        stats[g].top = sum_of(Vec(0.0))
        stats[g].below = row_sum(work, work.second, g)


cdef void finish_softmax(Work* work, void* data, bint _report) noexcept nogil:
    cdef ExpSums* stats = <ExpSums*>data
    cdef Py_ssize_t g
    cdef Vec factor
    work.irregular = False
    for g in range(work.row_vectors):
        factor = Vec(1.0) / total(stats[g].below)
        work.irregular |= any_lane(not_finite(factor))
        set_rows(work, PER_SUM, g, factor)
        set_rows(work, SHIFT, g, stats[g].max)


cdef inline Vec softmax_formula(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    return read(tiles.z, at) * row[PER_SUM]


cdef inline Vec rescaled_softmax_formula(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    return rescaled(tiles, at, row) * row[PER_SUM]


cdef void write_softmax(Work* work) noexcept nogil:
    if recall_exponentials(work, <Logits*>work.options):
        write_probabilities(work, rescaled_softmax_formula, main_buffer(work), 0.0)
    else:
        write_probabilities(work, softmax_formula, main_buffer(work), 0.0)


cdef void finish_log_softmax(Work* work, void* data, bint _report) noexcept nogil:
    cdef ExpSums* stats = <ExpSums*>data
    cdef Py_ssize_t g
    cdef Vec offset
    work.irregular = False
    for g in range(work.row_vectors):
        offset = log_sum(stats + g)
        work.irregular |= any_lane(not_finite(offset))
        set_rows(work, LOG_SUM, g, offset)
        set_rows(work, SHIFT, g, stats[g].max)


cdef inline Vec log_softmax_formula(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    return (read(tiles.z, at) - row[SHIFT]) - row[LOG_SUM]


cdef void write_log_softmax(Work* work) noexcept nogil:
    cdef Source z = recall_logits(work, <Logits*>work.options)
    write_probabilities(work, log_softmax_formula, z, -INFINITY)


def softmax(
    cnp.ndarray x, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray out, cnp.dtype dtype,
    uint64_t class_axes, double scale, bint log, double softcap=0,
):
    """Return the softmax of x, or its logarithm, in `out` or a new array."""
    cdef Layout layout
    cdef RowKernel kernel = RowKernel(
        sizeof(ExpSums), measure_softmax, merge_lifted, finish_softmax, write_softmax, 0
    )
    if out is None:
        out = allocate_like(x, dtype)
    x, bias, where = readable(x), readable(bias), readable(where)
    cdef Logits logits = begin_logits(&layout, x, class_axes, bias, where, scale, softcap)
    bind(&layout, OUT, out, OUTPUT)
    cut_into_tiles(&layout, RETAINABLE)
    if log:
        kernel.measure, kernel.finish = measure_log_sum, finish_log_softmax
        kernel.write = write_log_softmax
    run_rows(&layout, kernel, &logits)
    return out
