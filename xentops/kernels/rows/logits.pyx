# The load step of logits.pxd, with one loop per set of options.

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from xentops.kernels.rows.driver cimport Job, Stats
from xentops.kernels.rows.layout cimport BIAS, WHERE, X, begin_layout, bind, has, is_packed
from xentops.kernels.rows.max_loop cimport max_strips
from xentops.kernels.rows.moves cimport View, move_across_lines, read_tile, view_of
from xentops.kernels.rows.primitives cimport SHIFT, per_row, set_rows
from xentops.kernels.rows.sources cimport (
    Place, Source, buffered, lines_of, main_buffer, read, vector_in,
)
from xentops.kernels.rows.tiles cimport SLOPE, STAGE, Work, block_maxima, recomputes, tile_vectors
from xentops.kernels.simd.math cimport vtanh
from xentops.kernels.simd.vec cimport (
    LANES, Vec, in_reals, load, load_some, nonzero_bytes, real, select, store,
)


cdef void fill_outside(const Work* work, real* z, const real* keep, double fill) noexcept nogil:
    cdef Py_ssize_t i, at
    for i in range(0 if keep == NULL else tile_vectors(work)):
        at = i * LANES
        store(z + at, select(load(keep + at) != 0.0, load(z + at), Vec(fill)))


# The steps from x to z. A tile that is absent is left out.
cdef struct Steps:
    Vec scale
    Source bias
    Source keep
    View flags  # `where` in place
    Source slope  # receives the soft cap's derivative
    Vec cap
    Vec per_cap


cdef inline Vec unchanged(void* _how, Vec x, Place _at) noexcept nogil:
    return x


cdef inline Vec scaled(void* how, Vec x, Place at) noexcept nogil:
    cdef Steps* steps = <Steps*>how
    return x * steps.scale if steps.bias.data == NULL else x * steps.scale + read(steps.bias, at)


cdef inline Vec masked(void* how, Vec z, Place at) noexcept nogil:
    cdef Source keep = (<Steps*>how).keep
    return z if keep.data == NULL else select(read(keep, at) != 0.0, z, Vec(-INFINITY))


cdef inline Vec scaled_and_masked(void* how, Vec x, Place at) noexcept nogil:
    return masked(how, scaled(how, x, at), at)


cdef inline Vec scaled_and_flagged(void* how, Vec x, Place at) noexcept nogil:
    cdef View flags = (<Steps*>how).flags
    cdef char* own = flags.data + at.line * flags.line_stride + at.start
    return select(nonzero_bytes(own, at.lanes), scaled(how, x, at), Vec(-INFINITY))


cdef inline Vec capped_and_masked(void* how, Vec x, Place at) noexcept nogil:
    cdef Steps* steps = <Steps*>how
    cdef Vec t = vtanh(scaled(how, x, at) * steps.per_cap)
    store(vector_in(steps.slope, at), Vec(1.0) - t * t)
    return masked(how, t * steps.cap, at)


cdef inline Vec flagged_values(View x, View flags, Py_ssize_t start, Py_ssize_t n) noexcept nogil:
    cdef Vec values = load_some(<real*>x.data + start, n)
    return select(nonzero_bytes(flags.data + start, n), values, Vec(-INFINITY))


cdef bint mask_and_transpose(Job* job, Work* work) noexcept nogil:
    """Load short rows that lie end to end, with -inf outside `where`, which saves transposing that
    too. False if the layout differs, or if a later step would change -inf."""
    cdef View x = view_of(work, X), flags = view_of(work, WHERE)
    cdef Py_ssize_t i, classes = work.tile.classes, size = classes * work.tile.rows
    cdef real* stage = work.buffers[<int>STAGE]
    if work.tile.along or classes < 2 or has(work.layout, BIAS) or not 0 < <real>job.scale < INFINITY:
        return False
    if not (is_packed(x.code, x.line_stride) and in_reals(x.lane_stride) == classes):
        return False
    if work.layout.fold > 1 or flags.line_stride != 1 or flags.lane_stride != classes:
        return False
    for i in range(size // LANES):
        store(stage + i * LANES, flagged_values(x, flags, i * LANES, LANES))
    i = size - size % LANES
    store(stage + i, flagged_values(x, flags, i, size - i))
    x.data = <char*>stage
    return move_across_lines(work, x, work.buffers[<int>X], True)


cdef void load_logits(Job* job, Work* work, const real* keep) noexcept nogil:
    cdef bint flagged = has(&job.layout, WHERE) and keep == NULL and job.softcap == 0
    cdef bint applied = flagged and mask_and_transpose(job, work)
    cdef Source x = main_buffer(work) if applied else lines_of(work, X)
    cdef Steps steps
    work.loaded[<int>X].source = NULL
    steps.scale, steps.bias = Vec(job.scale), lines_of(work, BIAS)
    steps.flags = view_of(work, WHERE)
    if flagged and steps.flags.lane_stride == 1 and not steps.flags.folded:
        max_strips(work, scaled_and_flagged, &steps, x)
        return
    steps.keep = buffered(work, read_tile(work, WHERE) if keep == NULL and not applied else keep)
    if job.softcap != 0:
        steps.slope = buffered(work, work.buffers[<int>SLOPE])
        steps.cap, steps.per_cap = Vec(job.softcap), Vec(1 / job.softcap)
        max_strips(work, capped_and_masked, &steps, x)
    elif steps.keep.data != NULL:
        max_strips(work, scaled_and_masked, &steps, x)
    elif job.scale != 1 or steps.bias.data != NULL:
        max_strips(work, scaled, &steps, x)
    else:
        max_strips(work, unchanged, NULL, x)


cdef void measure_max(Job* job, Work* work, const real* keep, Stats* stats) noexcept nogil:
    cdef Py_ssize_t g
    load_logits(job, work, keep)
    for g in range(work.row_vectors):
        stats[g].max = per_row(work, work.first, g, True)
        set_rows(work, SHIFT, g, stats[g].max)
        if work.retained != NULL:
            store(block_maxima(work) + g * LANES, stats[g].max)


cdef Source recall_logits(Job* job, Work* work) noexcept nogil:
    cdef bint changed = has(work.layout, BIAS) or has(work.layout, WHERE)
    if recomputes(work):
        if job.scale == 1 and job.softcap == 0 and not changed:
            return lines_of(work, X)
        load_logits(job, work, NULL)
    return main_buffer(work)


cdef void begin_logits(
    Job* job, cnp.ndarray x, uint64_t class_axes, double scale, cnp.ndarray bias, cnp.ndarray where
) noexcept:
    begin_layout(&job.layout, x, class_axes)
    bind(&job.layout, BIAS, bias)
    bind(&job.layout, WHERE, where)
    job.scale, job.softcap = scale, 0
