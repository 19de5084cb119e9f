# The two passes of max and average pooling, and of the gradient of the average.
#
# Each value of the result folds a rectangle of the source: the pixels under a window or, for the
# gradient, the windows over a pixel. So a tile is done in two passes. The pass down folds whole
# rows into one. The pass across folds along rows, a Stretch of results per vector; it costs more,
# so it runs on the pooled rows: last, or first for the gradient. Both clip to the source, so
# padding is never stored, and every layout adds in the same order.

from libc.math cimport INFINITY

from xentops.kernels.boxes.boxes cimport Box
from xentops.kernels.boxes.windows cimport Span, span_of
from xentops.kernels.simd.math cimport rounding_error
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, add_bits, add_where, integer_below, integer_lanes, lane_int, larger, load,
    load_some, permute, prefetch, real, select, store, store_some,
)
from xentops.runtime.threads cimport CACHE_LINE

cdef enum:
    TAP_GROUP = 16  # longer sums are compensated from group to group

cdef enum Folding:
    FOLD_MAX
    FOLD_ARGMAX
    FOLD_MEAN
    FOLD_SHARES  # the gradient of the mean: a sum of values that were divided first

# A running fold. `row` and `column` hold integers, and locate a maximum within the tile.
cdef struct Fold:
    Vec value
    Vec row  # or a sum's rounding error
    Vec column

# The results that one vector takes from a line. Lane i folds `counts[i]` values, a pixel apart,
# from `source + order[i]`. Pixels with more inner planes than lanes repeat this along the planes.
cdef struct Stretch:
    Vec order
    Vec counts
    Vec columns
    Vec divisors
    Py_ssize_t source
    Py_ssize_t target
    Py_ssize_t n
    Py_ssize_t taps

cdef struct PoolLine:
    Span rows  # of the source
    real divisor

cdef struct PoolTile:
    Box source
    Box result
    Py_ssize_t width  # of a row of the source, in values
    Stretch* stretches
    Py_ssize_t n_stretches
    PoolLine* lines  # for one plane
    real* divisors  # of the source's columns
    real* values  # of the lines between the two passes
    real* rows
    const char* ahead
    Py_ssize_t fetches  # cache lines per vector of results


cdef inline bint is_sum(Folding kind) noexcept nogil:
    return kind == FOLD_MEAN or kind == FOLD_SHARES


cdef inline Vec max_or_nan(Vec value, Vec best) noexcept nogil:
    return select(value != value, value, larger(value, best))


cdef inline void add_group(Fold* fold, Vec group) noexcept nogil:
    cdef Vec rounded = fold.value + group
    cdef Vec error = rounding_error(fold.value, group, rounded)
    fold.value, fold.row = rounded, add_where(error == error, fold.row, error)


cdef inline void fold_down_lanes(
    Folding kind, const real* source, Py_ssize_t pitch, Span rows, Py_ssize_t n, bint resume,
    real* values, real* best_rows,
) noexcept nogil:
    """Fold some rows of n <= LANES columns into a line, which `resume` says is already begun."""
    cdef Fold fold
    cdef Vec value, best = Vec(0.0)
    cdef Mask better
    cdef Py_ssize_t tap
    fold.value, fold.row = best, integer_lanes(rows.first)
    if resume:
        fold.value, fold.row = load_some(values, n), load(best_rows)
    if not is_sum(kind):
        best = fold.value if resume else load_some(source, n)
    for tap in range(not (is_sum(kind) or resume), rows.count):
        value = load_some(source + tap * pitch, n)
        if kind == FOLD_ARGMAX:
            better = (value > best) | (value != value)
            best = select(better, value, best)
            fold.row = select(better, integer_lanes(rows.first + tap), fold.row)
        else:
            best = best + value if is_sum(kind) else max_or_nan(value, best)
    if resume and is_sum(kind):
        add_group(&fold, best)
        best = fold.value
    if resume or kind == FOLD_ARGMAX:
        store(best_rows, fold.row)
    store_some(values, n if kind == FOLD_SHARES else LANES, best)


cdef inline void fold_down_line(
    Folding kind, const real* source, Py_ssize_t pitch, Span rows, Py_ssize_t width, bint resume,
    real* values, real* best_rows,
) noexcept nogil:
    cdef Py_ssize_t at = 0
    while width - at >= LANES:
        fold_down_lanes(kind, source + at, pitch, rows, LANES, resume, values + at, best_rows + at)
        at += LANES
    if at < width:
        fold_down_lanes(
            kind, source + at, pitch, rows, width - at, resume, values + at, best_rows + at
        )


cdef inline void fold_down_tall(
    Folding kind, const real* source, Py_ssize_t pitch, Span rows, Span held, Py_ssize_t width,
    real* values, real* best_rows,
) noexcept nogil:
    """Fold the rows that are held, of a span of several groups."""
    cdef Py_ssize_t at, row, end = rows.first + rows.count
    cdef Py_ssize_t stop = min(end, held.first + held.count)
    if held.first <= rows.first:
        for at in range(width):
            values[at] = 0 if is_sum(kind) else -INFINITY
            (<lane_int*>best_rows)[at] = 0 if is_sum(kind) else rows.first
    for row from max(rows.first, held.first) <= row < stop by TAP_GROUP:
        fold_down_line(
            kind, source + (row - held.first) * pitch, pitch,
            span_of(row, min(stop - row, <Py_ssize_t>TAP_GROUP)), width, True, values, best_rows,
        )
    if is_sum(kind) and stop == end:
        for at in range(width):
            values[at] += best_rows[at]


cdef inline void fold_down(
    Folding kind, const PoolTile* tile, const real* source, const Py_ssize_t* pitches, Span held,
    Py_ssize_t width, real* values,
) noexcept nogil:
    """Fill the lines from the rows `held`, which are all of the tile's unless it has one line."""
    cdef Py_ssize_t _plane, line, pitch = pitches[1], count = tile.result.size[1]
    cdef Py_ssize_t usual = 1 if kind == FOLD_SHARES else 3
    cdef const PoolLine* lines = tile.lines
    cdef real* best_rows = tile.rows
    cdef const real* top
    cdef Span rows
    for _plane in range(tile.result.size[0]):
        for line in range(count):
            rows = lines[line].rows
            top = source + rows.first * pitch
            if rows.count == usual:
                fold_down_line(
                    kind, top, pitch, span_of(rows.first, usual), width, False, values, best_rows
                )
            elif rows.count == 2:
                fold_down_line(
                    kind, top, pitch, span_of(rows.first, 2), width, False, values, best_rows
                )
            elif rows.count <= TAP_GROUP:
                fold_down_line(kind, top, pitch, rows, width, False, values, best_rows)
            else:
                fold_down_tall(kind, source, pitch, rows, held, width, values, best_rows)
            values += width
            best_rows += width
        source += pitches[0]


cdef inline Vec load_tap(const Stretch* stretch, bint wide, const real* line) noexcept nogil:
    return load(line) if wide else permute(load(line), stretch.order)


cdef inline void fold_tap(
    Folding kind, bint wide, Fold* fold, const Stretch* stretch, const real* values,
    const real* best_rows, Py_ssize_t tap,
) noexcept nogil:
    cdef Vec row, value = load_tap(stretch, wide, values)
    cdef Mask better, earlier, inside = integer_below(integer_lanes(tap), stretch.counts)
    if is_sum(kind):
        fold.value = fold.value + value if wide else add_where(inside, fold.value, value)
    elif kind == FOLD_MAX:
        value = max_or_nan(value, fold.value)
        fold.value = value if wide else select(inside, value, fold.value)
    else:
        # In reading order the first maximum wins, but the last NaN, as in PyTorch.
        row = load_tap(stretch, wide, best_rows)
        earlier = integer_below(row, fold.row)
        better = (value > fold.value) | ((value == fold.value) & earlier)
        better = better | ((value != value) & ~((fold.value != fold.value) & earlier))
        if not wide:
            better = better & inside
        fold.value, fold.row = select(better, value, fold.value), select(better, row, fold.row)
        fold.column = select(better, integer_lanes(tap), fold.column)


cdef inline Fold fold_across_lanes(
    Folding kind, bint wide, const Stretch* stretch, const real* values, const real* best_rows,
    Py_ssize_t inner, Py_ssize_t taps,
) noexcept nogil:
    cdef Fold fold, group
    cdef Py_ssize_t tap, first
    fold.value = fold.row = fold.column = Vec(0.0)
    if is_sum(kind) and taps > TAP_GROUP:
        for first from 0 <= first < taps by TAP_GROUP:
            group.value = Vec(0.0)
            for tap in range(first, min(first + TAP_GROUP, taps)):
                fold_tap(kind, wide, &group, stretch, values + tap * inner, NULL, tap)
            add_group(&fold, group.value)
        fold.value = fold.value + fold.row
        return fold
    if not is_sum(kind):  # every window has a first column
        fold.value = load_tap(stretch, wide, values)
    if kind == FOLD_ARGMAX:
        fold.row = load_tap(stretch, wide, best_rows)
    for tap in range(not is_sum(kind), taps):
        fold_tap(kind, wide, &fold, stretch, values + tap * inner, best_rows + tap * inner, tap)
    return fold


# Where the pass across writes: dense arrays, a line after the other.
cdef struct Folded:
    real* values
    real* rows
    real* columns


cdef inline void store_fold(
    Folding kind, Fold fold, const Stretch* stretch, real divisor, Folded to, Py_ssize_t at,
    Py_ssize_t n,
) noexcept nogil:
    if kind == FOLD_MEAN:
        fold.value = fold.value / (stretch.divisors * Vec(divisor))
    store_some(to.values + at, n, fold.value)
    if kind == FOLD_ARGMAX:
        store_some(to.rows + at, n, fold.row)
        store_some(to.columns + at, n, add_bits(fold.column, stretch.columns))


cdef inline void fold_stretch(
    Folding kind, bint wide, PoolTile* tile, Stretch stretch, Py_ssize_t taps, const real* values,
    Py_ssize_t count, Folded to,
) noexcept nogil:
    cdef Py_ssize_t _plane, line, at, _i, width = tile.width, fetches = tile.fetches
    cdef Py_ssize_t inner = tile.result.size[3], pitch = tile.result.size[2] * inner
    cdef Py_ssize_t target = stretch.target
    cdef Py_ssize_t planes = inner if wide else 1  # one vector holds a narrow pixel's planes
    cdef const real* rows = tile.rows + stretch.source
    cdef const PoolLine* lines = tile.lines
    cdef const char* ahead = tile.ahead
    cdef Fold fold
    values += stretch.source
    for _plane in range(tile.result.size[0]):
        for line in range(count):
            for at from 0 <= at < planes by LANES:
                for _i in range(fetches):
                    prefetch(ahead)
                    ahead += CACHE_LINE
                fold = fold_across_lanes(kind, wide, &stretch, values + at, rows + at, inner, taps)
                store_fold(
                    kind, fold, &stretch, lines[line].divisor if kind == FOLD_MEAN else 1, to,
                    target + at, min(inner - at, <Py_ssize_t>LANES) if wide else stretch.n,
                )
            values += width
            rows += width
            target += pitch
    tile.ahead = ahead


cdef inline void fold_stretches(
    Folding kind, bint wide, PoolTile* tile, const real* values, Py_ssize_t count, Folded to
) noexcept nogil:
    cdef Py_ssize_t i, usual = 1 if kind == FOLD_SHARES else 3
    cdef Stretch* stretch
    for i in range(tile.n_stretches):
        stretch = tile.stretches + i
        if stretch.taps == usual:
            fold_stretch(kind, wide, tile, stretch[0], usual, values, count, to)
        elif stretch.taps == 2:
            fold_stretch(kind, wide, tile, stretch[0], 2, values, count, to)
        else:
            fold_stretch(kind, wide, tile, stretch[0], stretch.taps, values, count, to)


cdef inline void fold_across(
    Folding kind, PoolTile* tile, const real* values, Py_ssize_t count, Folded to
) noexcept nogil:
    """Fold along `count` lines per plane."""
    if tile.result.size[3] >= LANES:
        fold_stretches(kind, True, tile, values, count, to)
    else:
        fold_stretches(kind, False, tile, values, count, to)
