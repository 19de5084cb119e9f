# The k largest entries of log_softmax. The driver measures a row as for log_softmax itself; then
# its leaders are found, and only they are sorted.

cimport numpy as cnp
from libc.math cimport INFINITY, NAN, isfinite
from libc.stdint cimport int64_t, uint64_t
from libcpp.utility cimport pair

from xentops.kernels.rows.coefficients cimport coefficient, row_vector, set_rows
from xentops.kernels.rows.driver cimport RowKernel, run_rows
from xentops.kernels.rows.exp_sums cimport ExpSums, log_sum, measure_log_sum, merge_lifted
from xentops.kernels.rows.layout cimport PER_ROW, X, Layout, Operand, bind, has
from xentops.kernels.rows.logits cimport (
    LOGIT_COEFFICIENTS, LOGIT_SLOTS, SHIFT, WHERE, Logits, begin_logits,
)
from xentops.kernels.rows.ranking cimport (
    MOST_SORTED, Leaders, find_leaders, leaders_bytes, sort_across, sorts_across, with_slack,
)
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.whole_rows cimport Row, cut_whole_rows, result_of, row_of
from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.dtypes cimport narrow
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, add_where, ceil_div, lane_numbers, load, real, store,
)

cnp.import_array()

ctypedef pair[real, Py_ssize_t] Entry  # -z and the index, which sort into the wanted order

cdef extern from "<algorithm>" nogil:
    void sort "std::sort" (Entry*, Entry*)

cdef enum:
    VALUES = LOGIT_SLOTS
    INDICES

cdef enum:
    LOG_SUM = LOGIT_COEFFICIENTS

cdef enum:
    MOST_COUNTED = 64 * LANES  # up to here, counting each entry's rank is quicker than sorting

cdef struct Options:
    Logits logits  # first, for `measure_log_sum`
    Py_ssize_t k


cdef inline void store_index(Work* work, Py_ssize_t r, Py_ssize_t rank, int64_t i) noexcept nogil:
    cdef Py_ssize_t step = work.layout.operands[<int>INDICES].class_stride
    (<int64_t*>(result_of(work, INDICES, r) + rank * step))[0] = i


cdef void write_across(Work* work, Py_ssize_t g, Py_ssize_t k) noexcept nogil:
    cdef const Operand* out = &work.layout.operands[<int>VALUES]
    cdef Py_ssize_t i, rank, rows = min(work.tile.rows - g * LANES, <Py_ssize_t>LANES)
    cdef Vec[MOST_SORTED] values, indices
    cdef real[LANES] lanes
    sort_across(work.buffers[X] + g * LANES, work.tile.pitch, work.tile.classes, k, values, indices)
    for rank in range(k):
        store(lanes, (values[rank] - row_vector(work, SHIFT, g)) - row_vector(work, LOG_SUM, g))
        narrow(lanes, result_of(work, VALUES, g * LANES) + rank * out.class_stride, out.code,
               out.row_stride, rows)
        store(lanes, indices[rank])
        for i in range(rows):
            store_index(work, g * LANES + i, rank, <int64_t>lanes[i])


cdef void sort_leaders(const Leaders* leaders, Entry* entries) noexcept nogil:
    cdef Py_ssize_t v, i, first, end, at, n = leaders.n
    cdef const real* z = leaders.z
    cdef real[LANES] ranks
    cdef Vec own, ahead, behind, one = Vec(1.0)
    cdef Mask is_earlier
    if n > MOST_COUNTED:
        for i in range(n):
            entries[i].first, entries[i].second = -z[i], leaders.indices[i]
        sort(entries, entries + n)
        return
    for v in range(ceil_div(n, LANES)):
        first, end = v * LANES, min((v + 1) * LANES, n)
        own, ahead, behind = load(z + first), Vec(0.0), Vec(0.0)
        for i in range(first):
            behind = add_where(own > Vec(z[i]), behind, one)
        for i in range(first, end):
            is_earlier = lane_numbers() > Vec(<real>(i - first))
            ahead = add_where((own < Vec(z[i])) | (is_earlier & (own == Vec(z[i]))), ahead, one)
        for i in range(end, n):
            ahead = add_where(own < Vec(z[i]), ahead, one)
        store(ranks, ahead - behind + <double>first)
        for i in range(first, end):
            at = <Py_ssize_t>ranks[i - first]
            entries[at].first, entries[at].second = -z[i], leaders.indices[i]


cdef bint write_along(Work* work, Py_ssize_t r, const Options* options) noexcept nogil:
    cdef const Operand* out = &work.layout.operands[<int>VALUES]
    cdef real shift = coefficient(work, SHIFT)[r], offset = coefficient(work, LOG_SUM)[r]
    cdef Row row = row_of(work, &options.logits, r, shift)
    cdef Py_ssize_t rank, k = options.k
    cdef Entry* entries = <Entry*>(<char*>work.own + leaders_bytes(k, row.whole.n))
    cdef Leaders leaders
    if not find_leaders(&row, k, with_slack(k) if k < 4 * LANES else k, work.own, &leaders):
        return False
    sort_leaders(&leaders, entries)
    for rank in range(k):
        leaders.z[rank] = (-entries[rank].first - shift) - offset
        store_index(work, r, rank, entries[rank].second)
    narrow(leaders.z, result_of(work, VALUES, r), out.code, out.class_stride, k)
    return True


cdef void write_undefined(Work* work, Py_ssize_t r, Py_ssize_t k) noexcept nogil:
    """Such a row's log_softmax is NaN inside `where`, which comes first, and -inf outside."""
    cdef const Operand* out = &work.layout.operands[<int>VALUES]
    cdef const Operand* where = &work.layout.operands[<int>WHERE]
    cdef Py_ssize_t i, rank = 0
    cdef int outside
    cdef real value
    for outside in range(2):
        value = -INFINITY if outside else NAN
        for i in range(work.layout.classes.length):
            if rank == k:
                return
            if outside == (
                has(work.layout, WHERE) and result_of(work, WHERE, r)[i * where.class_stride] == 0
            ):
                narrow(&value, result_of(work, VALUES, r) + rank * out.class_stride, out.code, 0, 1)
                store_index(work, r, rank, i)
                rank += 1


cdef void finish(Work* work, void* data, bint report) noexcept nogil:
    cdef const Options* options = <Options*>work.options
    cdef ExpSums* stats = <ExpSums*>data
    cdef Py_ssize_t g, r
    cdef bint defined
    if not report:
        return
    for g in range(work.row_vectors):
        set_rows(work, LOG_SUM, g, log_sum(stats + g))
        set_rows(work, SHIFT, g, stats[g].max)
        if not work.layout.along:
            write_across(work, g, options.k)
    for r in range(work.tile.rows):
        defined = isfinite(coefficient(work, LOG_SUM)[r])
        if not defined or (work.layout.along and not write_along(work, r, options)):
            write_undefined(work, r, options.k)


def log_softmax_top_k(
    cnp.ndarray logits, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray values,
    cnp.ndarray indices, int axis, double scale,
):
    """Fill `values` and the int64 `indices`, which have k in place of the logits' `axis`."""
    cdef Layout layout
    cdef Options options
    cdef Py_ssize_t n = logits.shape[axis], k = values.shape[axis]
    if cnp.PyArray_SIZE(values) == 0:
        return
    logits, bias, where = readable(logits), readable(bias), readable(where)
    options.logits = begin_logits(&layout, logits, <uint64_t>1 << axis, bias, where, scale, 0)
    options.k = k
    bind(&layout, VALUES, values, PER_ROW)
    bind(&layout, INDICES, indices, PER_ROW)
    cut_whole_rows(&layout, not sorts_across(k, n, min(layout.size // n, LANES)), True)
    cdef size_t own = leaders_bytes(k, n) + min(with_slack(k), n) * sizeof(Entry)
    run_rows(
        &layout, RowKernel(sizeof(ExpSums), measure_log_sum, merge_lifted, finish, NULL, own),
        &options,
    )
