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

from xentops.kernels.rows.coefficients cimport coefficient, row_sum, set_rows
from xentops.kernels.rows.driver cimport Measure, RowKernel, Write, run_rows
from xentops.kernels.rows.layout cimport (
    DRIVER_SLOTS, INPUT, OUT, OUTPUT, PER_ROW, X, Layout, begin_layout, bind, has,
)
from xentops.kernels.rows.map_loop cimport write_tile
from xentops.kernels.rows.moves cimport store_rows
from xentops.kernels.rows.sources cimport Inputs, Place, pair, read, source_of
from xentops.kernels.rows.sum_loop cimport UNPADDED, Sums, sum_strips, sum_values
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.tiling cimport NOTHING, cut_into_tiles
from xentops.kernels.simd.arrays cimport allocate_like, readable
from xentops.kernels.simd.math cimport Exp, exp_parts, smaller, strong_product
from xentops.kernels.simd.sums cimport Sum, accumulate, total
from xentops.kernels.simd.vec cimport Vec, add_product_where, add_where, by_precision, select

cnp.import_array()

cdef enum:
    FACTORS = DRIVER_SLOTS  # what X is multiplied by: dy, or the weights
    ROW_SUMS

cdef enum:
    SUM


cdef inline Vec product_term(Inputs tiles, Place at, const Vec* _row, Sums* sums) noexcept nogil:
    cdef Vec y = read(tiles.z, at), dy = read(tiles.u, at)
    sums.second = add_product_where((y != 0.0) & (dy != 0.0), sums.second, y, dy)
    return sums.second


cdef inline Vec upstream_term(Inputs tiles, Place at, const Vec* _row, Sums* sums) noexcept nogil:
    sums.second = add_where(read(tiles.z, at) != -INFINITY, sums.second, read(tiles.u, at))
    return sums.second


cdef void collect_sums(Work* work, void* stats) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        (<Sum*>stats)[g] = row_sum(work, work.second, g)


cdef inline Inputs both_operands(Work* work) noexcept nogil:
    return pair(source_of(work, X), source_of(work, FACTORS))


cdef void measure_products(Work* work, void* stats) noexcept nogil:
    if has(work.layout, FACTORS):
        sum_strips(work, product_term, both_operands(work), UNPADDED)
    else:
        sum_values(work, source_of(work, X))
    collect_sums(work, stats)


cdef void measure_upstream(Work* work, void* stats) noexcept nogil:
    sum_strips(work, upstream_term, both_operands(work), UNPADDED)
    collect_sums(work, stats)


cdef void merge_sums(Work* _work, void* stats, void* later) noexcept nogil:
    accumulate(<Sum*>stats, total((<Sum*>later)[0]))


cdef void finish_sums(Work* work, void* stats, bint report) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        set_rows(work, SUM, g, total((<Sum*>stats)[g]))
    if report:
        store_rows(work, ROW_SUMS, coefficient(work, SUM))


cdef inline Vec softmax_grad_formula(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    return strong_product(read(tiles.z, at), read(tiles.u, at) - row[SUM])


cdef void write_softmax_grad(Work* work) noexcept nogil:
    write_tile(work, softmax_grad_formula, both_operands(work), True)


cdef inline Vec log_softmax_grad_formula(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    # Near y = 0 this is (dy - s) - s * expm1(y), which keeps a confident winner's digits.
    cdef Vec y = read(tiles.z, at)
    cdef Vec seen = select(row[SUM] != 0.0, y, Vec(0.0))
    cdef Exp e = exp_parts(smaller(Vec(by_precision(88.37, 709.43)), seen), 0)
    cdef Vec share = e.power * row[SUM]
    return select(y != -INFINITY, (read(tiles.u, at) - share) - share * (e.slope * e.r), Vec(0.0))


cdef void write_log_softmax_grad(Work* work) noexcept nogil:
    write_tile(work, log_softmax_grad_formula, both_operands(work), True)


cdef int run_sums(Layout* layout, Measure measure, Write write) except -1:
    cdef RowKernel kernel = RowKernel(sizeof(Sum), measure, merge_sums, finish_sums, write, 0)
    cut_into_tiles(layout, NOTHING)
    return run_rows(layout, kernel, NULL)


def softmax_grad(
    cnp.ndarray y, cnp.ndarray dy, cnp.ndarray out, cnp.dtype dtype, uint64_t class_axes, bint log
):
    """Return the gradient through softmax, or through log_softmax, in `out` or a new array."""
    cdef Layout layout
    if out is None:
        out = allocate_like(y, dtype)
    y, dy = readable(y), readable(dy)
    begin_layout(&layout, y, class_axes)
    bind(&layout, FACTORS, dy, INPUT)
    bind(&layout, OUT, out, OUTPUT)
    if log:
        run_sums(&layout, measure_upstream, write_log_softmax_grad)
    else:
        run_sums(&layout, measure_products, write_softmax_grad)
    return out


def row_sums(cnp.ndarray x, cnp.ndarray weights, cnp.ndarray out, uint64_t class_axes):
    """Write the sums of x, times the weights if given, to `out`."""
    cdef Layout layout
    x, weights = readable(x), readable(weights)
    begin_layout(&layout, x, class_axes)
    bind(&layout, FACTORS, weights, INPUT)
    bind(&layout, ROW_SUMS, out, PER_ROW)
    layout.keeps_subnormals = True  # it stands in for np.sum
    run_sums(&layout, measure_products, NULL)
