# The kernels that need one plain sum s per row:
#
#     softmax_grad      y * (dy - s)      s = sum(y * dy)
#     log_softmax_grad  dy - exp(y) * s   s = sum(dy)
#     row_sums          s itself, of x or of x times weights
#
# An entry of probability 0 is absent: whatever its dy, it adds nothing to s and its gradient is 0.
# A row whose dy is all 0 gets zeros, even if y is NaN.

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from xentops.kernels.rows.driver cimport Job, Stats, run_job
from xentops.kernels.rows.layout cimport OUT, PARTNER, RESULT, X, Slot, begin_layout, bind, has
from xentops.kernels.rows.map_loop cimport RowValues, map_fetching
from xentops.kernels.rows.moves cimport store_rows, store_tile
from xentops.kernels.rows.primitives cimport A, Inputs, coefficient, pair, row_sum, set_rows
from xentops.kernels.rows.sources cimport Place, read, source_of
from xentops.kernels.rows.sum_loop cimport UNPADDED, Pair, sum_strips, sum_values
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.tiling cimport NOTHING, cut_into_tiles
from xentops.kernels.simd.arrays cimport allocate_like, readable
from xentops.kernels.simd.math cimport Exp, exp_parts, smaller, strong_product
from xentops.kernels.simd.sums cimport accumulate, total
from xentops.kernels.simd.vec cimport Vec, add_product_where, add_where, by_precision, select

cnp.import_array()


cdef inline Vec product_term(Inputs tiles, Place at, Vec _shift, Pair* sums) noexcept nogil:
    cdef Vec y = read(tiles.z, at), dy = read(tiles.u, at)
    sums.second = add_product_where((y != 0.0) & (dy != 0.0), sums.second, y, dy)
    return sums.second


cdef inline Vec upstream_term(Inputs tiles, Place at, Vec _shift, Pair* sums) noexcept nogil:
    sums.second = add_where(read(tiles.z, at) != -INFINITY, sums.second, read(tiles.u, at))
    return sums.second


cdef void collect_sums(Work* work, Stats* stats) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        stats[g].below = row_sum(work, work.second, g)


cdef inline Inputs both_operands(Work* work) noexcept nogil:
    return pair(source_of(work, X), source_of(work, PARTNER))


cdef void measure_products(Job* job, Work* work, Stats* stats) noexcept nogil:
    if has(&job.layout, PARTNER):
        sum_strips(work, product_term, both_operands(work), UNPADDED)
    else:
        sum_values(work, source_of(work, X))
    collect_sums(work, stats)


cdef void measure_upstream(Job* _job, Work* work, Stats* stats) noexcept nogil:
    sum_strips(work, upstream_term, both_operands(work), UNPADDED)
    collect_sums(work, stats)


cdef void merge_sums(Job* _job, Stats* stats, Stats* later) noexcept nogil:
    accumulate(&stats.below, total(later.below))


cdef void finish_sums(Job* _job, Work* work, Stats* stats, bint report) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        set_rows(work, A, g, total(stats[g].below))
    if report:
        store_rows(work, RESULT, coefficient(work, A))


cdef inline Vec softmax_grad_formula(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return strong_product(read(tiles.z, at), read(tiles.u, at) - row.a)


cdef void write_softmax_grad(Job* _job, Work* work) noexcept nogil:
    if not map_fetching(work, softmax_grad_formula, both_operands(work), True, True):
        store_tile(work)


cdef inline Vec log_softmax_grad_formula(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    # Near y = 0 this is (dy - s) - s * expm1(y), which keeps a confident winner's digits.
    cdef Vec y = read(tiles.z, at)
    cdef Vec seen = select(row.a != 0.0, y, Vec(0.0))
    cdef Exp e = exp_parts(smaller(Vec(by_precision(88.37, 709.43)), seen), 0)
    cdef Vec share = e.power * row.a
    return select(y != -INFINITY, (read(tiles.u, at) - share) - share * (e.slope * e.r), Vec(0.0))


cdef void write_log_softmax_grad(Job* _job, Work* work) noexcept nogil:
    if not map_fetching(work, log_softmax_grad_formula, both_operands(work), True, True):
        store_tile(work)


cdef void begin_sums(
    Job* job, cnp.ndarray x, cnp.ndarray partner, Slot slot, cnp.ndarray out, uint64_t class_axes
) noexcept:
    begin_layout(&job.layout, x, class_axes)
    bind(&job.layout, PARTNER, partner)
    bind(&job.layout, slot, out)
    cut_into_tiles(&job.layout, NOTHING)
    job.measure, job.merge, job.finish = measure_products, merge_sums, finish_sums


def softmax_grad(
    cnp.ndarray y, cnp.ndarray dy, cnp.ndarray out, cnp.dtype dtype, uint64_t class_axes, bint log
):
    """Return the gradient through softmax, or through log_softmax, in `out` or a new array."""
    cdef Job job
    if out is None:
        out = allocate_like(y, dtype)
    y, dy = readable(y), readable(dy)
    begin_sums(&job, y, dy, OUT, out, class_axes)
    job.write = write_softmax_grad
    if log:
        job.measure, job.write = measure_upstream, write_log_softmax_grad
    run_job(&job)
    return out


def row_sums(cnp.ndarray x, cnp.ndarray weights, cnp.ndarray out, uint64_t class_axes):
    """Write the sums of x, times the weights if given, to `out`."""
    cdef Job job
    x, weights = readable(x), readable(weights)
    begin_sums(&job, x, weights, RESULT, out, class_axes)
    job.layout.keeps_subnormals = True  # it stands in for np.sum
    run_job(&job)
