# The cost model behind tiling.pxd.

from xentops.kernels.rows.layout cimport (
    INPUT, PER_ROW, Layout, Operand, Side, is_packed, order_axes, spacing,
)
from xentops.kernels.simd.vec cimport LANES, ceil_div, even_step, in_reals, whole_vectors

cdef enum:
    TILE_BYTES = 16384  # stays in the first-level cache beside the data that streams through
    WHOLE_ROW_BYTES = 262144  # a tile this large still beats merging blocks
    BLOCK_BYTES = 32768
    RETAINED_BYTES = 1048576  # beyond the second-level cache, computing exp again is as quick
    CACHED_BYTES = 4194304  # smaller input is not worth prefetching
    MIN_LINE = 12  # values
    MIN_TILE = 192
    MIN_FOLD = 4
    MIN_LINE_BYTES = 256  # shorter runs waste memory bandwidth
    WIDE_LINE_BYTES = 768
    BLOCK_LINES = 32  # fewer make merging costly
    FEW_ROWS = 8  # threads may have to share them, so they are cut sooner
    MIN_SEGMENT_CLASSES = 512
    MAX_SEGMENTS = 64


cdef inline Py_ssize_t most_rows_across() noexcept nogil:
    return min(<Py_ssize_t>MAX_ROWS, MAX_STRIPS * LANES)


cdef inline bint rows_lie_apart(const Layout* layout) noexcept nogil:
    return spacing(layout, layout.classes.cut) < spacing(layout, layout.rows.cut)


cdef void choose_cut(const Layout* layout, Side* side, Py_ssize_t enough) noexcept nogil:
    """Take the innermost axis that is long enough to fill a tile's side, or else the longest."""
    cdef Py_ssize_t length
    cdef int i
    side.cut = layout.ndim
    for i in range(side.ndim - 1, -1, -1):
        length = min(enough, layout.shape[side.dims[i]])
        if side.cut == layout.ndim or layout.shape[side.cut] < length:
            side.cut = side.dims[i]
    side.length = layout.shape[side.cut]


cdef int fold_rows(Layout* layout) noexcept nogil:
    """Fold the innermost row axis if that pays, and return the axis along which rows step."""
    cdef Side* side = &layout.rows
    cdef const Operand* operand
    cdef int i, inner, outer
    layout.fold = 1
    if side.ndim < 2:
        return side.cut
    outer, inner = side.dims[side.ndim - 2], side.dims[side.ndim - 1]
    cdef Py_ssize_t fold = layout.shape[inner]
    # Unfolded, a tile is one fold; or, if that is too short a line, it is gathered value by value.
    cdef Py_ssize_t most = most_rows_across() if fold >= MIN_LINE else 8 * MAX_ROWS
    if fold < MIN_FOLD or layout.shape[outer] < FEW_ROWS:
        return side.cut
    if fold * max(layout.classes.length, 1) > most:
        return side.cut
    if spacing(layout, layout.classes.cut) <= spacing(layout, inner):
        return side.cut
    for i in range(layout.n_bound):  # values per row are always read and written with one stride
        operand = &layout.operands[layout.bound[i]]
        if operand.role == PER_ROW and operand.strides[outer] != fold * operand.strides[inner]:
            return side.cut
    layout.fold, side.cut, side.length = fold, outer, layout.shape[outer]
    side.ndim -= 1
    return inner


cdef void cut_side(const Layout* layout, Side* side, Py_ssize_t most, bint vectors) noexcept nogil:
    """Cut into even pieces of at most `most`, which is whole vectors if they run this way."""
    cdef int i
    side.pieces, side.piece = 1, side.length
    if side.length > most:
        side.piece = even_step(side.length, most)
        if vectors:
            side.piece = whole_vectors(side.piece)
        side.pieces = ceil_div(side.length, side.piece)
    side.count = side.pieces
    for i in range(side.ndim):
        if side.dims[i] != side.cut:
            side.count *= layout.shape[side.dims[i]]


cdef bint prefers_along(const Layout* layout) noexcept nogil:
    """Compare rough cycle counts: per vector, per transposed vector, and per line."""
    cdef double rows = min(layout.rows.length, MAX_ROWS), classes = layout.classes.length
    cdef int shuffles = 2 + (<int>LANES > 4) + (<int>LANES > 8)
    cdef double transpose = shuffles * (layout.n_inputs + layout.n_outputs)
    cdef bint rows_apart = rows_lie_apart(layout)
    cdef double along = whole_vectors(<Py_ssize_t>classes) * (10 + transpose * (not rows_apart))
    cdef double across = whole_vectors(<Py_ssize_t>rows) * (10 + transpose * rows_apart)
    return rows * (along + 13 * LANES) < classes * (across + 4 * LANES)


cdef void cut_along(Layout* layout) noexcept nogil:
    cdef Py_ssize_t rows = 1, classes = max(layout.classes.length, 1)
    cdef Py_ssize_t whole = WHOLE_ROW_BYTES if layout.rows.length >= FEW_ROWS else 2 * BLOCK_BYTES
    # Rows that are interleaved in memory share cache lines, so they share a tile.
    if spacing(layout, layout.rows.cut) < spacing(layout, layout.classes.cut):
        rows = min(max(layout.rows.length, 1), MAX_STRIPS)
        whole = 2 * BLOCK_BYTES
    if rows * classes > in_reals(whole):
        classes = in_reals(BLOCK_BYTES) // rows
    classes = whole_vectors(classes)
    cut_side(layout, &layout.classes, classes, True)
    rows = min(max(in_reals(TILE_BYTES) // classes, rows), MAX_STRIPS)
    cdef bint many = rows > 2 * LANES
    cut_side(layout, &layout.rows, rows & -<int>LANES if many else rows, many)
    layout.group_rows = whole_vectors(layout.rows.piece)
    layout.tile_size = layout.rows.piece * whole_vectors(layout.classes.piece)


cdef bint inputs_lie_across(const Layout* layout) noexcept nogil:
    cdef const Operand* operand
    cdef int i
    for i in range(layout.n_bound):
        operand = &layout.operands[layout.bound[i]]
        if operand.role == INPUT and not is_packed(operand.code, operand.row_stride):
            return False
    return True


cdef void cut_across(Layout* layout, Leftover leftover) noexcept nogil:
    cdef Py_ssize_t rows, classes = max(layout.classes.length, 1)
    cdef Py_ssize_t length = layout.rows.length * layout.fold
    cdef Py_ssize_t narrowest = min(in_reals(MIN_LINE_BYTES), whole_vectors(length))
    if layout.fold == 1 and rows_lie_apart(layout):
        narrowest = LANES
    # Reading long lines twice is quicker than copying short ones, if nothing is computed twice.
    cdef bint in_place = leftover == NOTHING and layout.fold == 1
    in_place &= inputs_lie_across(layout)
    cdef bint whole = not in_place and classes * narrowest <= in_reals(WHOLE_ROW_BYTES)
    if in_place:
        rows = MAX_ROWS
    elif whole:
        rows = max(narrowest, in_reals(TILE_BYTES) // classes)
    else:
        rows = in_reals(RETAINED_BYTES) // classes
        if not (leftover == RETAINABLE and narrowest <= rows):
            rows = MAX_ROWS if length <= MAX_ROWS else in_reals(WIDE_LINE_BYTES)
    rows = min(max(rows & -<int>LANES, LANES), most_rows_across())
    cut_side(layout, &layout.rows, max(rows // layout.fold, 1), layout.fold == 1)
    rows = layout.group_rows = max(whole_vectors(layout.rows.piece * layout.fold), LANES)
    if in_place:
        classes = LINES_IN_PLACE // 2  # there may be two operands
    elif not whole:
        classes = max(in_reals(BLOCK_BYTES) // rows, BLOCK_LINES)
    cut_side(layout, &layout.classes, classes, False)
    layout.tile_size = rows * layout.classes.piece


cdef void cut_into_tiles(Layout* layout, Leftover leftover) noexcept nogil:
    cdef Operand* operand
    cdef int i
    order_axes(layout)
    choose_cut(layout, &layout.classes, MIN_LINE)
    choose_cut(layout, &layout.rows, MIN_LINE)
    if layout.rows.ndim > 1 and rows_lie_apart(layout):
        # Whole rows are moved, so an outer axis serves as well, and may give larger tiles.
        choose_cut(layout, &layout.rows, max(MIN_LINE, MIN_TILE // max(layout.classes.length, 1)))
    cdef int row_axis = fold_rows(layout)
    for i in range(layout.n_bound):
        operand = &layout.operands[layout.bound[i]]
        operand.row_stride = operand.strides[row_axis]
        operand.fold_stride = operand.strides[layout.rows.cut]
        operand.folded = operand.fold_stride != layout.fold * operand.row_stride
        operand.class_stride = operand.strides[layout.classes.cut]
    # Prefetching hides behind arithmetic; without that, it pays only beyond the last cache.
    layout.prefetches = layout.size > in_reals(CACHED_BYTES) * (2 if leftover == NOTHING else 1)
    layout.along = layout.fold == 1 and prefers_along(layout)
    if layout.along:
        cut_along(layout)
    else:
        cut_across(layout, leftover)
    cdef Py_ssize_t earlier_blocks = (layout.classes.count - 1) * layout.tile_size
    layout.retains = leftover == RETAINABLE and 0 < earlier_blocks <= in_reals(RETAINED_BYTES)

    layout.segments, layout.segment_blocks = 1, 1
    if layout.classes.count > 1:
        layout.segment_blocks = max(
            ceil_div(layout.classes.count, MAX_SEGMENTS),
            ceil_div(MIN_SEGMENT_CLASSES, layout.classes.piece),
        )
        layout.segments = ceil_div(layout.classes.count, layout.segment_blocks)
    if layout.rows.length == 0:
        layout.rows.count = 0
