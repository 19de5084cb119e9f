# Choose how a plan's rows and classes are cut into tiles.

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
    LINES_IN_PLACE = 32  # walked in strips, more would evict each other
    FEW_ROWS = 8  # threads may have to share them, so they are cut sooner
    MAX_STRIPS = 128
    MAX_ROWS = 512
    MIN_SEGMENT_CLASSES = 512
    MAX_SEGMENTS = 64

# What measuring a tile leaves for writing it.
cdef enum Leftover:
    NOTHING  # but sums, which cost less than moving the tile
    LOST  # if the row has several blocks
    RETAINABLE  # X's buffer


cdef inline Py_ssize_t most_rows_across() noexcept nogil:
    return min(<Py_ssize_t>MAX_ROWS, MAX_STRIPS * LANES)


cdef void choose_cut(const Plan* plan, Side* side, Py_ssize_t enough) noexcept nogil:
    """Take the innermost axis that is long enough to fill a tile's side, or else the longest."""
    cdef int i
    side.cut = plan.ndim
    for i in range(side.ndim - 1, -1, -1):
        if side.cut == plan.ndim or plan.shape[side.cut] < min(enough, plan.shape[side.dims[i]]):
            side.cut = side.dims[i]
    side.length = plan.shape[side.cut]


cdef int fold_rows(Plan* plan) noexcept nogil:
    """Fold the innermost row axis if that pays, and return the axis along which rows step."""
    cdef Side* side = &plan.rows
    cdef const Operand* operand
    cdef int i, inner, outer
    plan.fold = 1
    if side.ndim < 2:
        return side.cut
    outer, inner = side.dims[side.ndim - 2], side.dims[side.ndim - 1]
    cdef Py_ssize_t fold = plan.shape[inner]
    # Unfolded, a tile is one fold; or, if that is too short a line, it is gathered value by value.
    cdef Py_ssize_t most = most_rows_across() if fold >= MIN_LINE else 8 * MAX_ROWS
    if fold < MIN_FOLD or fold * max(plan.classes.length, 1) > most or plan.shape[outer] < FEW_ROWS:
        return side.cut
    if spacing(plan, plan.classes.cut) <= spacing(plan, inner):
        return side.cut
    for i in range(plan.n_bound):  # values per row are always read and written with one stride
        operand = &plan.operands[<int>plan.bound[i]]
        if plan.bound[i] >= LABEL and operand.strides[outer] != fold * operand.strides[inner]:
            return side.cut
    plan.fold, side.cut, side.length = fold, outer, plan.shape[outer]
    side.ndim -= 1
    return inner


cdef void cut_side(const Plan* plan, Side* side, Py_ssize_t most, bint vectors) noexcept nogil:
    """Cut into even pieces of at most `most`, which is whole vectors if they run this way."""
    cdef int i
    side.pieces, side.piece = 1, side.length
    if side.length > most:
        side.piece = ceil_div(side.length, ceil_div(side.length, most))
        if vectors:
            side.piece = whole_vectors(side.piece)
        side.pieces = ceil_div(side.length, side.piece)
    side.count = side.pieces
    for i in range(side.ndim):
        if side.dims[i] != side.cut:
            side.count *= plan.shape[side.dims[i]]


cdef bint prefers_along(const Plan* plan) noexcept nogil:
    """Compare rough cycle counts: per vector, per transposed vector, and per line."""
    cdef double rows = min(plan.rows.length, MAX_ROWS), classes = plan.classes.length
    cdef int shuffles = 2 + (<int>LANES > 4) + (<int>LANES > 8)
    cdef double transpose = shuffles * (1 + has(plan, PARTNER) + has(plan, OUT))
    cdef bint rows_apart = spacing(plan, plan.classes.cut) < spacing(plan, plan.rows.cut)
    cdef double along = whole_vectors(<Py_ssize_t>classes) * (10 + transpose * (not rows_apart))
    cdef double across = whole_vectors(<Py_ssize_t>rows) * (10 + transpose * rows_apart)
    return rows * (along + 13 * LANES) < classes * (across + 4 * LANES)


cdef void cut_along(Plan* plan) noexcept nogil:
    cdef Py_ssize_t rows = 1, classes = max(plan.classes.length, 1)
    cdef Py_ssize_t whole = WHOLE_ROW_BYTES if plan.rows.length >= FEW_ROWS else 2 * BLOCK_BYTES
    # Rows that are interleaved in memory share cache lines, so they share a tile.
    if spacing(plan, plan.rows.cut) < spacing(plan, plan.classes.cut):
        rows = min(max(plan.rows.length, 1), MAX_STRIPS)
        whole = 2 * BLOCK_BYTES
    if rows * classes > in_reals(whole):
        classes = in_reals(BLOCK_BYTES) // rows
    classes = whole_vectors(classes)
    cut_side(plan, &plan.classes, classes, True)
    rows = min(max(in_reals(TILE_BYTES) // classes, rows), MAX_STRIPS)
    cut_side(plan, &plan.rows, rows & -<int>LANES if rows > 2 * LANES else rows, rows > 2 * LANES)
    plan.group_rows = whole_vectors(plan.rows.piece)
    plan.tile_size = plan.rows.piece * whole_vectors(plan.classes.piece)


cdef inline bint lies_across(const Plan* plan, Slot slot) noexcept nogil:
    cdef const Operand* operand = &plan.operands[<int>slot]
    return operand.data == NULL or is_packed(operand.code, operand.row_stride)


cdef void cut_across(Plan* plan, Leftover leftover) noexcept nogil:
    cdef Py_ssize_t rows, classes = max(plan.classes.length, 1)
    cdef Py_ssize_t length = plan.rows.length * plan.fold
    cdef Py_ssize_t narrowest = min(in_reals(MIN_LINE_BYTES), whole_vectors(length))
    if plan.fold == 1 and spacing(plan, plan.classes.cut) < spacing(plan, plan.rows.cut):
        narrowest = LANES
    # Reading long lines twice is quicker than copying short ones, if nothing is computed twice.
    cdef bint in_place = leftover == NOTHING and plan.fold == 1
    in_place &= lies_across(plan, X) and lies_across(plan, PARTNER)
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
    cut_side(plan, &plan.rows, max(rows // plan.fold, 1), plan.fold == 1)
    rows = plan.group_rows = max(whole_vectors(plan.rows.piece * plan.fold), LANES)
    if in_place:
        classes = LINES_IN_PLACE // 2  # there may be two operands
    elif not whole:
        classes = max(in_reals(BLOCK_BYTES) // rows, BLOCK_LINES)
    cut_side(plan, &plan.classes, classes, False)
    plan.tile_size = rows * plan.classes.piece


cdef void finish_plan(Plan* plan, Leftover leftover) noexcept nogil:
    cdef Operand* operand
    cdef int i
    collect_axes(plan, &plan.rows, False)
    collect_axes(plan, &plan.classes, True)
    choose_cut(plan, &plan.classes, MIN_LINE)
    choose_cut(plan, &plan.rows, MIN_LINE)
    if plan.rows.ndim > 1 and spacing(plan, plan.classes.cut) < spacing(plan, plan.rows.cut):
        # Whole rows are moved, so an outer axis serves as well, and may give larger tiles.
        choose_cut(plan, &plan.rows, max(MIN_LINE, MIN_TILE // max(plan.classes.length, 1)))
    cdef int row_axis = fold_rows(plan)
    for i in range(plan.n_bound):
        operand = &plan.operands[<int>plan.bound[i]]
        operand.row_stride = operand.strides[row_axis]
        operand.fold_stride = operand.strides[plan.rows.cut]
        operand.folded = operand.fold_stride != plan.fold * operand.row_stride
        operand.class_stride = operand.strides[plan.classes.cut]
    # Prefetching hides behind arithmetic; without that, it pays only beyond the last cache.
    plan.prefetches = plan.size > in_reals(CACHED_BYTES) * (2 if leftover == NOTHING else 1)
    plan.along = plan.fold == 1 and prefers_along(plan)
    if plan.along:
        cut_along(plan)
    else:
        cut_across(plan, leftover)
    cdef Py_ssize_t earlier_blocks = (plan.classes.count - 1) * plan.tile_size
    plan.retains = leftover == RETAINABLE and 0 < earlier_blocks <= in_reals(RETAINED_BYTES)

    plan.segments, plan.segment_blocks = 1, 1
    if plan.classes.count > 1:
        plan.segment_blocks = max(
            ceil_div(plan.classes.count, MAX_SEGMENTS),
            ceil_div(MIN_SEGMENT_CLASSES, plan.classes.piece),
        )
        plan.segments = ceil_div(plan.classes.count, plan.segment_blocks)
    if plan.rows.length == 0:
        plan.rows.count = 0
