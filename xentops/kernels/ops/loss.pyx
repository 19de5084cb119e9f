# Turn the statistics of loss_stats.pxi, which has the derivation, into losses and gradients.

cimport numpy as cnp
from libc.math cimport INFINITY, fabs, frexp, isfinite, ldexp
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.stdlib cimport free

from xentops.kernels.rows.coefficients cimport (
    coefficient, coefficient_at, per_row, row_sum, row_vector, set_rows,
)
from xentops.kernels.rows.driver cimport RowKernel, run_rows
from xentops.kernels.rows.exp_sums cimport (
    ExpSums, drop_to, exp_sums_of, log_sum, merge_exp_sums, recall_exponentials, rescaled,
    sum_exponentials,
)
from xentops.kernels.rows.layout cimport (
    INPUT, OUT, OUTPUT, PER_ROW, SIDE_INPUT, X, Layout, Operand, add_buffer, bind, has,
)
from xentops.kernels.rows.logits cimport (
    INSIDE, LOGIT_COEFFICIENTS, LOGIT_SLOTS, SHIFT, SLOPE, WHERE, Logits, begin_logits,
    count_inside, fill_outside, measure_max,
)
from xentops.kernels.rows.map_loop cimport map_tile
from xentops.kernels.rows.moves cimport load_rows, load_tile, read_tile, store_rows, store_tile
from xentops.kernels.rows.sources cimport (
    Inputs, Place, Source, buffered, main_buffer, pair, place, read, read_or, source_of,
)
from xentops.kernels.rows.sum_loop cimport UNPADDED, Sums, sum_strips
from xentops.kernels.rows.tiles cimport Tile, Work, recomputes, tile_vectors
from xentops.kernels.rows.tiling cimport LOST, MAX_ROWS, RETAINABLE, cut_into_tiles
from xentops.kernels.simd.arrays cimport (
    PyArray_Scalar, allocate_like, new_doubles, packed, readable,
)
from xentops.kernels.simd.dtypes cimport native_type, read_one, type_code
from xentops.kernels.simd.math cimport LIFT, not_finite, times_unless_zero, unlift, vexp
from xentops.kernels.simd.sums cimport Sum, accumulate, pairwise_sum, sum_of, total
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, add_product_where, any_lane, ceil_div, lane_numbers, larger, load, real,
    select, store,
)
from xentops.runtime.threads cimport run

cnp.import_array()

include "labels.pxi"
include "loss_stats.pxi"

cdef cnp.dtype NATIVE = cnp.PyArray_DescrFromType(native_type())


cdef void load_label_weights(Options* loss, Work* work, real* kept, real* mass) noexcept nogil:
    """Zero `kept` in ignored rows, and give each other row its label's class weight."""
    cdef const Operand* weights = &work.layout.operands[CLASS_WEIGHT]
    cdef const char* labels = work.group_pointers[INDEX_LABELS]
    cdef Py_ssize_t row, stride = work.layout.operands[INDEX_LABELS].row_stride
    cdef int64_t label, ignore_index = loss.ignore_index
    for row in range(work.row_vectors):
        store(kept + row * LANES, Vec(1.0))
        store(mass + row * LANES, Vec(1.0))
    if loss.ignoring:
        for row in range(work.tile.rows):
            kept[row] = label_of(labels, stride, row) != ignore_index
    if not has(work.layout, CLASS_WEIGHT):
        return
    for row in range(work.tile.rows):
        label = label_of(labels, stride, row)
        if <uint64_t>label < <uint64_t>work.layout.classes.length:
            mass[row] = read_one(weights.data + label * weights.class_stride, weights.code)


cdef void store_argmax(const Work* work, Stats* stats) noexcept nogil:
    cdef Py_ssize_t row, stride = work.layout.operands[ARGMAX].row_stride
    for row in range(work.tile.rows):
        (<int64_t*>(work.group_pointers[ARGMAX] + row * stride))[0] = (
            <int64_t>(<real*>&stats[row // LANES].argmax_high)[row % LANES] * ARGMAX_UNIT
            + <int64_t>(<real*>&stats[row // LANES].argmax_low)[row % LANES]
        )


cdef double sum_lanes(Sum lanes) noexcept nogil:
    cdef real values[LANES]
    cdef double wide[LANES]
    cdef int i
    store(values, total(lanes))
    for i in range(LANES):
        wide[i] = values[i]
    return pairwise_sum(wide, LANES)


cdef double SHRINK = 2.0 ** -80


cdef void report_total(
    Options* loss, Work* work, double whole, const real* weighted, const real* plain
) noexcept nogil:
    cdef real weights[MAX_ROWS]
    cdef double shrunk = whole * SHRINK
    cdef Py_ssize_t row
    if not isfinite(whole):
        load_rows(work, WEIGHT, loss.weight_scale, weights)
        shrunk = 0
        for row in range(work.tile.rows):
            if weighted[row] != 0:
                shrunk += weights[row] * (plain[row] * SHRINK)
    loss.totals[work.group], loss.shrunk_totals[work.group] = whole, shrunk


cdef void finish_loss(Work* work, void* data, bint report) noexcept nogil:
    cdef Stats* stats = <Stats*>data
    cdef Options* loss = <Options*>work.options
    cdef bint indexed = has(work.layout, INDEX_LABELS), gradient = has(work.layout, OUT)
    cdef bint masked = has(work.layout, WHERE), irregular = False
    cdef double smoothing = loss.smoothing, z_loss = loss.z_loss, per_unit = 1 / loss.unit
    cdef real* weights = scratch_of(work).weights
    cdef real* kept = scratch_of(work).kept
    cdef real* upstream = scratch_of(work).upstream
    cdef real* label_mass = scratch_of(work).label_mass
    cdef real weighted_losses[MAX_ROWS]
    cdef real plain_losses[MAX_ROWS]
    cdef Vec zero = Vec(0.0), inside = Vec(<double>work.layout.classes.length), share = zero
    cdef Vec top, below, log_s, mass, gap, own_mass, own, value, weight, lse, factor, rest
    cdef Sum group_total = sum_of(zero)
    cdef Py_ssize_t g
    cdef Stats* row

    load_rows(work, WEIGHT, loss.weight_scale, weights)
    if indexed:
        load_label_weights(loss, work, kept, label_mass)
    if gradient:
        load_rows(work, UPSTREAM, loss.grad_factor, upstream)
    for g in range(work.row_vectors):
        row = stats + g
        top, below = total(row.exps.top), total(row.exps.below) * unlift(LIFT)
        if masked:
            inside = total(row.inside)
        # With nothing inside, every log-probability is -inf rather than NaN.
        log_s = select(inside == 0.0, zero, log_sum(&row.exps))
        if indexed:
            mass = load(label_mass + g * LANES)
            gap = times_unless_zero(mass, row.exps.max - row.label_logit)
        else:
            mass, gap = total(row.labels.mass), total(row.labels.gap)
        own_mass, weight = mass, load(weights + g * LANES)
        if smoothing != 0:
            share = select(inside == 0.0, zero, Vec(smoothing) / inside)
            factor = share * per_unit
            gap = times_unless_zero(Vec(1 - smoothing), gap) + factor * total(row.smoothing.gap)
            mass = own_mass * (1 - smoothing) + factor * total(row.smoothing.mass)
        value = gap + mass * log_s
        if z_loss != 0:
            lse = row.exps.max + log_s
            value = value + lse * lse * z_loss
            mass = mass + lse * (2 * z_loss)
        if has(work.layout, CLASS_WEIGHT):
            # Class weights can make a row weightless too, and then its NaN does not count.
            weight = select((own_mass == 0.0) & (value != value), zero, weight)
        if indexed:
            value = times_unless_zero(load(kept + g * LANES), value)
            weight = times_unless_zero(load(kept + g * LANES), weight)
        store(plain_losses + g * LANES, value)
        store(weighted_losses + g * LANES, times_unless_zero(weight, value))
        accumulate(&group_total, times_unless_zero(weight, value))

        if gradient:
            own_mass, rest = own_mass * (1 - smoothing), (top - 1.0) + below
            # A z-loss can cancel U exactly, and the label's share of it must still exist.
            mass = select(mass == 0.0, own_mass * 1e-18, mass)
            factor = times_unless_zero(weight, load(upstream + g * LANES))
            irregular |= any_lane(not_finite(gap + log_s + mass + factor) | (inside == 0.0))
            set_rows(work, MASS, g, mass)
            set_rows(work, REST, g, rest)
            factor = times_unless_zero(factor, Vec(1.0) / (top + below + log_s * 0.0))
            set_rows(work, FACTOR, g, factor)
            set_rows(work, CLASS_SHARE, g, share)
            if indexed:
                own = Vec(1 / unlift(LIFT))
                if smoothing != 0 or z_loss != 0:
                    own = own * times_unless_zero(own_mass, Vec(1.0) / mass)
                value = vexp(row.label_logit - row.exps.max, LIFT)
                set_rows(work, LABEL_EXP, g, (value - own) - own * rest)
            else:
                set_rows(work, LABEL_SHARE, g, Vec(1 - smoothing))
            set_rows(work, SHIFT, g, row.exps.max)
    work.irregular = irregular
    if report:
        report_total(loss, work, sum_lanes(group_total), weighted_losses, plain_losses)
        store_rows(work, LOSSES, weighted_losses)
        store_rows(work, PLAIN_LOSSES, plain_losses)
        if has(work.layout, ARGMAX):
            store_argmax(work, stats)


cdef void replace_index_labels(Work* work, real* e) noexcept nogil:
    cdef Py_ssize_t row, rows = work.tile.rows
    cdef const int32_t* positions = scratch_of(work).label_positions
    if work.layout.classes.count > 1:
        locate_labels(work)
    for row in range(rows):
        e[positions[row]] = coefficient(work, LABEL_EXP)[row]


cdef inline Vec index_gradient(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    return (read(tiles.z, at) * unlift(LIFT)) * (row[MASS] * row[FACTOR])


cdef inline Vec gradient_for(Vec t, Vec e, const Vec* row) noexcept nogil:
    return ((e * unlift(LIFT) * row[MASS] - t) - t * row[REST]) * row[FACTOR]


cdef inline Vec smoothed_gradient(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    return gradient_for(row[CLASS_SHARE], read(tiles.z, at), row)


cdef inline Vec dense_gradient(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    """tiles.u holds the labels' targets and tiles.v the smoothing's; either may be absent."""
    cdef Vec share = row[CLASS_SHARE]
    cdef Vec t = share if tiles.v.data == NULL else read(tiles.v, at) * share
    if tiles.u.data != NULL:
        t = t + read(tiles.u, at) * row[LABEL_SHARE]
    return gradient_for(t, read(tiles.z, at), row)


cdef inline Vec times_slope(Inputs tiles, Place at, const Vec* _row) noexcept nogil:
    return read(tiles.z, at) * read(tiles.u, at)


cdef inline Vec zero_weightless(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    return select(row[FACTOR] == 0.0, Vec(0.0), read(tiles.z, at))


cdef void write_loss(Work* work) noexcept nogil:
    cdef Options* loss = <Options*>work.options
    cdef real* e = work.buffers[X]
    cdef Inputs tiles = pair(main_buffer(work), dense_targets(work))
    cdef bint final = not work.irregular and loss.logits.softcap == 0
    tiles.v = smoothing_targets(loss, work)
    if recall_exponentials(work, &loss.logits):
        map_tile(work, rescaled, tiles, False)
    if has(work.layout, INDEX_LABELS):
        replace_index_labels(work, e)
    if tiles.u.data != NULL or tiles.v.data != NULL:
        final = map_tile(work, dense_gradient, tiles, final)
    elif loss.smoothing != 0:
        final = map_tile(work, smoothed_gradient, tiles, final)
    else:
        final = map_tile(work, index_gradient, tiles, final)
    if final:
        return
    if loss.logits.softcap != 0:
        tiles.u = buffered(work, work.buffers[SLOPE])
        map_tile(work, times_slope, tiles, False)
    if work.irregular:
        map_tile(work, zero_weightless, tiles, False)
    if work.irregular or loss.logits.softcap != 0:
        fill_outside(work, e, 0.0)
    store_tile(work, X, OUT)


cpdef double cross_entropy(
    cnp.ndarray logits, cnp.ndarray labels, cnp.ndarray weights, cnp.ndarray class_weight,
    cnp.ndarray bias, cnp.ndarray where, cnp.ndarray upstream, tuple options, int axis, bint dense,
    double divisor, double grad_factor, cnp.ndarray grad, cnp.ndarray losses,
    cnp.ndarray plain_losses, cnp.ndarray argmax,
) except? -1:
    """Return the sum of the weighted losses over `divisor`, and fill the arrays that are given.

    `options` is (scale, smoothing, softcap or 0, z_loss, ignore_index). Index labels are int64 and
    have been checked, weights and upstream are float64, and class_weight broadcasts to the logits.
    `grad` is the gradient for z times `grad_factor`. `losses` needs a divisor of 1.
    """
    cdef Options loss
    cdef Layout layout
    cdef RowKernel kernel = RowKernel(
        sizeof(Stats), measure_loss, merge_loss, finish_loss, write_loss, sizeof(Scratch)
    )
    cdef double scale, softcap, result
    cdef int exponent = 0
    logits, labels, weights = readable(logits), readable(labels), readable(weights)
    class_weight, bias, where = readable(class_weight), readable(bias), readable(where)
    upstream = readable(upstream)
    scale, loss.smoothing, softcap, loss.z_loss, ignore_index = options
    loss.ignoring = ignore_index is not None
    loss.ignore_index = ignore_index if loss.ignoring else 0
    if weights is not None and isfinite(divisor) and not 1e-9 < fabs(divisor) < 1e12:
        frexp(divisor, &exponent)
    loss.weight_scale = ldexp(1.0, -max(exponent, -1000))
    divisor *= loss.weight_scale
    loss.grad_factor = grad_factor / divisor if divisor != 0 else 0

    loss.logits = begin_logits(&layout, logits, <uint64_t>1 << axis, bias, where, scale, softcap)
    if dense:
        bind(&layout, DENSE_LABELS, labels, INPUT)
    else:
        bind(&layout, INDEX_LABELS, labels, PER_ROW)
    bind(&layout, CLASS_WEIGHT, class_weight, SIDE_INPUT)
    bind(&layout, WEIGHT, weights, PER_ROW)
    bind(&layout, UPSTREAM, upstream, PER_ROW)
    bind(&layout, OUT, grad, OUTPUT)
    bind(&layout, LOSSES, losses, PER_ROW)
    bind(&layout, PLAIN_LOSSES, plain_losses, PER_ROW)
    bind(&layout, ARGMAX, argmax, PER_ROW)
    if loss.smoothing != 0:
        add_buffer(&layout, SMOOTHING_TARGETS)
    cut_into_tiles(&layout, RETAINABLE if grad is not None and softcap == 0 else LOST)
    frexp(max(loss.smoothing / max(layout.classes.length, 1), 1e-12), &exponent)
    loss.unit = ldexp(0.5, exponent)
    cdef Py_ssize_t groups = layout.rows.count
    loss.totals = new_doubles(2 * groups)
    loss.shrunk_totals = loss.totals + groups
    try:
        run_rows(&layout, kernel, &loss)
        result = pairwise_sum(loss.totals, groups) / divisor if divisor != 0 else 0.0
        if not isfinite(result):
            result = pairwise_sum(loss.shrunk_totals, groups) / divisor / SHRINK
        return result if isfinite(<real>result) else <real>result  # NumPy's cast would warn
    finally:
        free(loss.totals)


cdef inline cnp.ndarray converted(array, int code):
    if array is None or cnp.PyArray_TYPE(<cnp.ndarray>array) == code:
        return <cnp.ndarray>array
    return cnp.PyArray_Cast(<cnp.ndarray>array, code)


def reduced_cross_entropy(tuple inputs, cnp.ndarray grad, tuple call):
    """Return (loss,) or (loss, grad), or None if a label is out of range.

    This is `loss_divisor` and then `cross_entropy`, without a small call's steps in Python between
    them. The inputs need no other shape to suit both, and the upstream gradient is one number.
    """
    cdef cnp.ndarray logits, labels, weights, class_weight, bias, where
    cdef tuple options, counting
    cdef bint dense
    cdef int axis
    logits, labels, weights, class_weight, bias, where, upstream = inputs
    options, counting, axis, dense, grad_dtype = call
    weights = converted(weights, cnp.NPY_FLOAT64)
    if not dense:
        labels = converted(labels, cnp.NPY_INT64)
    divisor = loss_divisor(None if dense else labels, weights, class_weight, counting)
    if divisor is None:
        return None
    if grad is None and grad_dtype is not None:
        grad = allocate_like(logits, grad_dtype)
    cdef double factor = 1 if upstream is None else upstream.item()
    cdef real loss = <real>cross_entropy(
        logits, labels, weights, class_weight, bias, where, None, options, axis, dense, divisor,
        factor * <double>options[0], grad, None, None, None,
    )
    scalar = PyArray_Scalar(&loss, NATIVE, NULL)
    return (scalar,) if grad is None else (scalar, grad)
