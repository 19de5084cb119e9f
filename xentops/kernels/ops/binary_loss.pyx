# The binary loss. With e = exp(-|z|), and the weights pos_weight * t and 1 - t of the two classes
# called `likely` for the one that z favours and `unlikely` for the other:
#
#     loss = unlikely * |z| + (likely + unlikely) * log1p(e)
#     dloss / dz = sign(z) * (unlikely - likely * e) / (1 + e)
#
# No term of the loss is negative, so a tiny one keeps its digits on either side. Entries do not
# depend on each other, so a tile is done in the row driver's first step.

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport uint64_t
from libc.stdlib cimport free

from xentops.kernels.rows.driver cimport Measure, RowKernel, run_rows
from xentops.kernels.rows.layout cimport (
    DRIVER_SLOTS, INPUT, OUTPUT, SIDE_INPUT, X, Layout, Slot, add_buffer, begin_layout, bind, has,
)
from xentops.kernels.rows.moves cimport View, has_packed_lines, store_tile, view_of
from xentops.kernels.rows.prefetch cimport aim_streams, fetch_for
from xentops.kernels.rows.sources cimport Place, Source, buffered, lines_of, read, vector_in
from xentops.kernels.rows.tiles cimport UNROLL, Work
from xentops.kernels.rows.tiling cimport LOST, cut_into_tiles
from xentops.kernels.rows.totals cimport Totals, as_scalar, divided_total, record_part, shrink
from xentops.kernels.simd.arithmetic cimport all_lanes, magnitude
from xentops.kernels.simd.arrays cimport new_doubles, readable
from xentops.kernels.simd.exponentials cimport decay_of
from xentops.kernels.simd.logarithms cimport log1p_of_fraction
from xentops.kernels.simd.math cimport strong_product, times_unless_zero
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, add_product_where, by_precision, first_lanes, in_reals, real, select,
    store_some,
)

cnp.import_array()

cdef enum:
    LABELS = DRIVER_SLOTS
    WEIGHT
    POS_WEIGHT
    BIAS
    WHERE
    UPSTREAM
    GRADIENT  # the first output
    LOSSES
    PLAIN_LOSSES
    LABEL_GRADIENT
    SLOTS

# What a loop is compiled to look for.
cdef enum:
    WITH_GRADIENT = 1
    WITH_INPUTS = 2
    WITH_OUTPUTS = 4

cdef struct Options:
    double scale
    double smoothing
    double grad_factor
    Totals totals
    bint bad_label

# A tile's operands and constants, in the loop's registers.
cdef struct Pass:
    Source tiles[<int>SLOTS]
    Vec scale
    Vec kept  # 1 - smoothing
    Vec spread  # smoothing / 2
    Vec factor
    Mask good

cdef struct Entries:
    Vec loss
    Vec gradient


cdef inline Mask is_label(Vec y) noexcept nogil:
    return y * (Vec(1.0) - y) > -by_precision(1.2e-38, 2.3e-308)


cdef inline bint given(const Pass* p, Slot slot) noexcept nogil:
    return p.tiles[slot].data != NULL


cdef inline void put(const Pass* p, Slot slot, Place at, Vec values) noexcept nogil:
    store_some(vector_in(p.tiles[slot], at), at.lanes, values)


cdef inline Entries entries_at(Pass* p, int features, Place at) noexcept nogil:
    cdef bint inputs = features & WITH_INPUTS
    cdef Vec zero = Vec(0.0), one = Vec(1.0), weight = one, pos_weight = one, factor = p.factor
    cdef Vec z = read(p.tiles[X], at) * p.scale, y = read(p.tiles[<int>LABELS], at)
    cdef Vec negative, inside = one
    cdef Entries result
    if inputs and given(p, BIAS):
        z = z + read(p.tiles[<int>BIAS], at)
    if inputs and given(p, WEIGHT):
        weight = read(p.tiles[<int>WEIGHT], at)
    if inputs and given(p, WHERE):
        inside = read(p.tiles[<int>WHERE], at)
        y, weight = select(inside != 0.0, y, zero), select(inside != 0.0, weight, zero)
    p.good, negative = p.good & is_label(y), one - y
    if inputs:
        y, negative = y * p.kept + p.spread, negative * p.kept + p.spread
    if inputs and given(p, POS_WEIGHT):
        pos_weight = read(p.tiles[<int>POS_WEIGHT], at)
        y = y * pos_weight

    cdef Mask below = z < 0.0
    cdef Vec e = decay_of(z), log_sum = log1p_of_fraction(e)
    cdef Vec unlikely = select(below, y, negative)
    cdef Vec loss = (y + negative) * log_sum if inputs and given(p, POS_WEIGHT) else log_sum
    result.loss = loss = add_product_where(unlikely != 0.0, loss, unlikely, magnitude(z))
    result.gradient = select(below, negative * e - y, negative - y * e) / (e + 1.0)
    if inputs and given(p, UPSTREAM):
        factor = factor * read(p.tiles[<int>UPSTREAM], at)
    if inputs:
        result.loss, factor = times_unless_zero(weight, loss), times_unless_zero(weight, factor)
        result.gradient = strong_product(result.gradient, factor)
    else:
        result.gradient = result.gradient * factor
    if features & WITH_OUTPUTS and given(p, LOSSES):
        put(p, LOSSES, at, result.loss)
    if features & WITH_OUTPUTS and given(p, PLAIN_LOSSES):
        put(p, PLAIN_LOSSES, at, select(inside != 0.0, loss, zero))
    if features & WITH_OUTPUTS and given(p, LABEL_GRADIENT):
        loss = (pos_weight - 1.0) * log_sum - times_unless_zero(select(below, pos_weight, one), z)
        put(p, LABEL_GRADIENT, at, times_unless_zero(factor * p.kept, loss))
    return result


cdef inline void put_gradient(const Pass* p, int features, Place at, Vec values) noexcept nogil:
    if features & WITH_GRADIENT and (not features & WITH_OUTPUTS or given(p, GRADIENT)):
        put(p, GRADIENT, at, values)


cdef inline void do_lines(Work* work, Pass p, int features) noexcept nogil:
    cdef Options* options = <Options*>work.options
    cdef Py_ssize_t line, i, lines = work.tile.lines, length = work.tile.length
    cdef Sum whole = sum_of(Vec(0.0))
    cdef Vec shrunk = Vec(0.0)
    cdef Entries a, b
    cdef Place at, after
    for line in range(lines):
        i = 0
        while i + 2 * LANES <= length:
            if not i & 2 * LANES:
                fetch_for(work, min((length - i) // LANES, UNROLL))
            at, after = Place(line, i, False, LANES), Place(line, i + LANES, False, LANES)
            a, b = entries_at(&p, features, at), entries_at(&p, features, after)
            put_gradient(&p, features, at, a.gradient)
            put_gradient(&p, features, after, b.gradient)
            accumulate(&whole, a.loss + b.loss)
            shrunk = shrunk + a.loss * shrink() + b.loss * shrink()
            i += 2 * LANES
        while i < length:
            at = Place(line, i, True, min(length - i, LANES))
            a = entries_at(&p, features, at)
            put_gradient(&p, features, at, a.gradient)
            a.loss = select(first_lanes(at.lanes), a.loss, Vec(0.0))
            accumulate(&whole, a.loss)
            shrunk = shrunk + a.loss * shrink()
            i += LANES
    i = work.first_class // max(work.layout.classes.piece, 1)
    record_part(&options.totals, work.group * work.layout.classes.count + i, whole, shrunk)
    if not all_lanes(p.good):
        options.bad_label = True


cdef Source destination(Work* work, Slot slot) noexcept nogil:
    """An output's tile if vectors can be stored there, and otherwise its buffer."""
    if not has(work.layout, slot):
        return buffered(work, NULL)
    cdef View view = view_of(work, slot)
    if has_packed_lines(view):
        return Source(<const real*>view.data, in_reals(view.line_stride))
    return buffered(work, work.buffers[slot])


cdef void do_tile(Work* work, void* _stats) noexcept nogil:
    cdef Options* options = <Options*>work.options
    cdef unsigned present = work.layout.present
    cdef Pass p
    cdef Slot slot
    p.tiles[X] = lines_of(work, X)
    for slot in range(LABELS, SLOTS):
        p.tiles[slot] = lines_of(work, slot) if slot < GRADIENT else destination(work, slot)
    p.scale, p.factor = Vec(options.scale), Vec(options.grad_factor)
    p.kept, p.spread = Vec(1 - options.smoothing), Vec(options.smoothing / 2)
    p.good = first_lanes(LANES)
    work.writing = True
    aim_streams(work, False)
    cdef bint plain = options.smoothing == 0 and not present & (1 << GRADIENT) - (1 << WEIGHT)
    if present >> LOSSES:
        do_lines(work, p, WITH_GRADIENT | WITH_INPUTS | WITH_OUTPUTS)
    elif not given(&p, GRADIENT) and plain:
        do_lines(work, p, 0)
    elif not given(&p, GRADIENT):
        do_lines(work, p, WITH_INPUTS)
    elif plain and options.grad_factor != 0 and isfinite(options.grad_factor):
        do_lines(work, p, WITH_GRADIENT)
    else:
        do_lines(work, p, WITH_GRADIENT | WITH_INPUTS)
    for slot in range(GRADIENT, SLOTS):
        if has(work.layout, slot) and p.tiles[slot].data == work.buffers[slot]:
            store_tile(work, slot, slot)


cdef void check_tile(Work* work, void* _stats) noexcept nogil:
    cdef Source labels = lines_of(work, LABELS), where = lines_of(work, WHERE)
    cdef Mask good = first_lanes(LANES), own
    cdef Py_ssize_t line, i, whole = work.tile.length // LANES
    cdef Place at
    for line in range(work.tile.lines):
        for i in range(work.tile.pitch // LANES):
            at = Place(line, i * LANES, i == whole, work.tile.length % LANES)
            own = is_label(read(labels, at))
            good = good & (own if where.data == NULL else own | (read(where, at) == 0.0))
    if not all_lanes(good):
        (<Options*>work.options).bad_label = True


cdef void skip_merge(Work* _work, void* _stats, void* _later) noexcept nogil:
    pass


cdef void skip_finish(Work* _work, void* _stats, bint _report) noexcept nogil:
    pass


cdef int run_tiles(const Layout* layout, Measure step, Options* options) except -1:
    return run_rows(layout, RowKernel(0, step, skip_merge, skip_finish, NULL, 0), options)


cdef void bind_all(Layout* layout, list arrays, uint64_t axes) noexcept:
    cdef Slot slot
    begin_layout(layout, arrays[0], axes)
    for slot in range(LABELS, LABELS + len(arrays) - 1):
        array = arrays[1 + slot - LABELS]
        if slot < GRADIENT:
            bind(layout, slot, array, INPUT if slot == LABELS else SIDE_INPUT)
        elif array is not None:
            bind(layout, slot, array, OUTPUT)
            add_buffer(layout, slot)
    cut_into_tiles(layout, LOST)
    layout.n_outputs = 0  # nothing is left for the driver's last step


cdef list lay_out(Layout* layout, tuple inputs, tuple outputs):
    """Make one long row if all operands allow it, and otherwise rows along the innermost axis.

    The layout lasts as long as the arrays that are returned.
    """
    cdef list arrays = [readable(x) for x in inputs]
    cdef int ndim = (<cnp.ndarray>arrays[0]).ndim
    arrays += outputs
    bind_all(layout, arrays, ~<uint64_t>0 >> 64 - ndim if ndim else 0)
    if layout.classes.ndim > 1:
        bind_all(layout, arrays, <uint64_t>1 << layout.classes.dims[layout.classes.ndim - 1])
    return arrays


def are_binary_labels(tuple inputs):
    """Tell whether `binary_cross_entropy` would accept the labels among these inputs."""
    cdef Layout layout
    cdef Options options
    _arrays, options.bad_label = lay_out(&layout, inputs, ()), False
    run_tiles(&layout, check_tile, &options)
    return not options.bad_label


def binary_cross_entropy(
    tuple inputs, tuple outputs, tuple settings, double divisor, double grad_factor
):
    """Return the sum of the weighted losses over `divisor`, or None if a label is bad.

    `inputs` are the logits and then those of the slots, which broadcast to them, and `outputs`
    likewise. `settings` is (scale, smoothing, whether labels must be from 0 to 1). The gradients
    are for z and the labels, times `grad_factor`.
    """
    cdef Layout layout
    cdef Options options
    cdef bint checks
    options.scale, options.smoothing, checks = settings
    options.grad_factor, options.bad_label = grad_factor / divisor if divisor != 0 else 0, False
    _arrays = lay_out(&layout, inputs, outputs)
    options.totals.count = layout.rows.count * layout.classes.count
    options.totals.parts = new_doubles(2 * options.totals.count)
    try:
        run_tiles(&layout, do_tile, &options)
        if not (checks and options.bad_label):
            return as_scalar(divided_total(&options.totals, divisor))
    finally:
        free(options.totals.parts)
