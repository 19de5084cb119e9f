# The load step of logits.pxd, with one loop per set of options.

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from xentops.kernels.rows.coefficients cimport per_row, row_vector, set_rows
from xentops.kernels.rows.layout cimport (
    SIDE_INPUT, STAGE, X, Layout, Slot, add_buffer, begin_layout, bind, has, is_packed,
)
from xentops.kernels.rows.max_loop cimport max_strips
from xentops.kernels.rows.moves cimport View, move_across_lines, read_tile, view_of
from xentops.kernels.rows.sources cimport (
    Place, Source, buffered, lines_of, main_buffer, read, source_of, vector_in,
)
from xentops.kernels.rows.sum_loop cimport sum_values
from xentops.kernels.rows.tiles cimport Work, block_maxima, recomputes, tile_vectors
from xentops.kernels.simd.math cimport largest, vtanh
from xentops.kernels.simd.vec cimport (
    LANES, Vec, any_lane, in_reals, load, load_some, nonzero_bytes, real, select, store,
)


cdef Logits begin_logits(
    Layout* layout, cnp.ndarray x, uint64_t class_axes, cnp.ndarray bias, cnp.ndarray where,
    double scale, double softcap,
) noexcept:
    begin_layout(layout, x, class_axes)
    bind(layout, BIAS, bias, SIDE_INPUT)
    bind(layout, WHERE, where, SIDE_INPUT)
    if softcap != 0:
        add_buffer(layout, SLOPE)
    return Logits(X, scale, softcap)


cdef void fill_outside(Work* work, real* values, double fill) noexcept nogil:
    cdef const real* keep = read_tile(work, WHERE)
    cdef Py_ssize_t i, at
    if keep != NULL:
        for i in range(tile_vectors(work)):
            at = i * LANES
            store(values + at, select(load(keep + at) != 0.0, load(values + at), Vec(fill)))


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


cdef bint mask_and_transpose(Work* work, const Logits* logits) noexcept nogil:
    """Load short rows that lie end to end, with -inf outside `where`, which saves transposing that
    too. False if the layout differs, or if a later step would change -inf."""
    cdef View x = view_of(work, logits.source), flags = view_of(work, WHERE)
    cdef Py_ssize_t i, classes = work.tile.classes, size = classes * work.tile.rows
    cdef real* stage = work.buffers[STAGE]
    if work.tile.along or classes < 2 or has(work.layout, BIAS):
        return False
    if not 0 < <real>logits.scale < INFINITY:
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
    return move_across_lines(work, x, work.buffers[logits.source], True)


cdef void load_logits(Work* work, const Logits* logits, const real* keep) noexcept nogil:
    cdef Slot slot = logits.source
    cdef bint flagged = has(work.layout, WHERE) and keep == NULL and logits.softcap == 0
    cdef bint applied = flagged and mask_and_transpose(work, logits)
    cdef Source x = buffered(work, work.buffers[slot]) if applied else lines_of(work, slot)
    cdef Steps steps
    work.loaded[slot].source = NULL
    steps.scale, steps.bias = Vec(logits.scale), lines_of(work, BIAS)
    steps.flags = view_of(work, WHERE)
    if flagged and steps.flags.lane_stride == 1 and not steps.flags.folded:
        max_strips(work, scaled_and_flagged, &steps, x, slot)
        return
    steps.keep = buffered(work, read_tile(work, WHERE) if keep == NULL and not applied else keep)
    if logits.softcap != 0:
        steps.slope = buffered(work, work.buffers[SLOPE])
        steps.cap, steps.per_cap = Vec(logits.softcap), Vec(1 / logits.softcap)
        max_strips(work, capped_and_masked, &steps, x, slot)
    elif steps.keep.data != NULL:
        max_strips(work, scaled_and_masked, &steps, x, slot)
    elif logits.scale != 1 or steps.bias.data != NULL:
        max_strips(work, scaled, &steps, x, slot)
    else:
        max_strips(work, unchanged, NULL, x, slot)


cdef void measure_max(Work* work, const Logits* logits, const real* keep) noexcept nogil:
    cdef Py_ssize_t g
    cdef Vec maxima
    load_logits(work, logits, keep)
    for g in range(work.row_vectors):
        maxima = per_row(work, work.first, g, True)
        set_rows(work, SHIFT, g, maxima)
        if work.retained != NULL:
            store(block_maxima(work) + g * LANES, maxima)


cdef void count_inside(Work* work, bint exactly) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        exactly |= any_lane(row_vector(work, SHIFT, g) == -largest())
        set_rows(work, INSIDE, g, Vec(<double>work.tile.classes))
    if exactly and has(work.layout, WHERE):
        sum_values(work, source_of(work, WHERE))
        for g in range(work.row_vectors):
            set_rows(work, INSIDE, g, per_row(work, work.second, g, False))


cdef Source recall_logits(Work* work, const Logits* logits) noexcept nogil:
    cdef bint changed = has(work.layout, BIAS) or has(work.layout, WHERE)
    if recomputes(work):
        if logits.scale == 1 and logits.softcap == 0 and not changed:
            return lines_of(work, X)
        load_logits(work, logits, NULL)
    return main_buffer(work)
