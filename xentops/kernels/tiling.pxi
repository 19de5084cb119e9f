# Cut arrays of any rank and layout into tiles.
#
# The reduced axes number the *classes* and the others the *rows*. A tile is a *group* of rows by a
# *block* of classes, and is a two-dimensional strided view of every operand. Vectors run either
# *along* a row or *across* rows. Consecutive blocks form *segments*, which threads may take apart.
# None of this depends on the thread count, so neither do the results' bits.

cdef enum:
    MAX_DIMS = 65  # NumPy's limit, and a spare axis of length 1
    TILE_BYTES = 16384  # stays in the first-level cache beside the data that streams through
    WHOLE_ROW_BYTES = 262144  # a tile this large still beats merging blocks
    BLOCK_BYTES = 32768
    RETAINED_BYTES = 1048576  # beyond the second-level cache, computing exp again is as quick
    CACHED_BYTES = 4194304  # smaller input is not worth prefetching
    MIN_LINE_BYTES = 256  # shorter runs waste memory bandwidth
    WIDE_LINE_BYTES = 768
    BLOCK_LINES = 32  # fewer make merging costly
    LINES_IN_PLACE = 32  # walked in strips, more would evict each other
    FEW_ROWS = 8  # threads may have to share them, so they are cut sooner
    MAX_STRIPS = 128
    MAX_ROWS = 512
    MIN_SEGMENT_CLASSES = 512
    MAX_SEGMENTS = 64

cdef enum Slot:
    # One value per row and class.
    X
    BIAS
    WHERE
    PARTNER  # logsumexp's b, dense labels, or an upstream gradient
    CLASS_WEIGHT
    OUT
    # One value per row.
    LABEL
    WEIGHT
    UPSTREAM
    RESULT
    SECOND_RESULT
    ARGMAX
    SLOTS

# What measuring a tile leaves for writing it.
cdef enum Leftover:
    NOTHING  # but sums, which cost less than moving the tile
    LOST  # if the row has several blocks
    RETAINABLE  # X's buffer

cdef struct Operand:
    char* data  # NULL if absent
    int code
    Py_ssize_t row_stride
    Py_ssize_t class_stride
    Py_ssize_t strides[MAX_DIMS]

# The rows or the classes: one axis is cut into pieces, the others are stepped through.
cdef struct Side:
    int ndim
    int dims[MAX_DIMS]  # outermost first
    int cut
    Py_ssize_t length  # of the cut axis
    Py_ssize_t piece
    Py_ssize_t pieces  # along the cut axis
    Py_ssize_t count  # pieces over all axes

cdef struct Plan:
    int ndim
    uint64_t class_axes  # one bit per axis
    Py_ssize_t size
    Py_ssize_t shape[MAX_DIMS]
    int n_bound
    Slot bound[<int>SLOTS]
    Operand operands[<int>SLOTS]
    Side rows
    Side classes
    bint along
    bint prefetches
    bint retains  # a group's blocks stay in the workspace until they are written
    Py_ssize_t tile_size
    Py_ssize_t segment_blocks
    Py_ssize_t segments


cdef inline bint has(const Plan* plan, Slot slot) noexcept nogil:
    return plan.operands[<int>slot].data != NULL


cdef inline bint is_packed(int code, Py_ssize_t stride) noexcept nogil:
    return code == native_type() and stride == sizeof(real)


cdef inline bint is_class_axis(const Plan* plan, int dim) noexcept nogil:
    return plan.class_axes >> dim & 1


cdef void begin_plan(Plan* plan, cnp.ndarray x, uint64_t class_axes) noexcept:
    cdef int i
    plan.ndim, plan.class_axes, plan.n_bound, plan.size = x.ndim, class_axes, 0, 1
    for i in range(x.ndim):
        plan.shape[i] = x.shape[i]
        plan.size *= x.shape[i]
    plan.shape[x.ndim] = 1
    for i in range(<int>SLOTS):
        plan.operands[i].data = NULL
    bind(plan, X, x)


cdef void bind(Plan* plan, Slot slot, cnp.ndarray array) noexcept:
    """Broadcast `array`, if any, into a slot. Arrays per row may leave out the class axes."""
    if array is None:
        return
    cdef Operand* operand = &plan.operands[<int>slot]
    cdef bint skip_classes = slot >= LABEL and array.ndim < plan.ndim
    cdef int dim, own = array.ndim - 1
    operand.data, operand.code = array.data, type_code(array)
    plan.bound[plan.n_bound] = slot
    plan.n_bound += 1
    operand.strides[plan.ndim] = 0
    for dim in range(plan.ndim - 1, -1, -1):
        operand.strides[dim] = 0
        if own >= 0 and not (skip_classes and is_class_axis(plan, dim)):
            if array.shape[own] != 1:
                operand.strides[dim] = array.strides[own]
            own -= 1


cdef inline size_t spacing(const Plan* plan, int dim) noexcept nogil:
    """Orders the axes as they lie in memory; broadcast ones count as outermost."""
    return <size_t>llabs(plan.operands[<int>X].strides[dim]) - 1


cdef bint can_merge(Plan* plan, int outer, int inner) noexcept nogil:
    cdef const Py_ssize_t* strides
    cdef int i
    for i in range(plan.n_bound):
        strides = &plan.operands[<int>plan.bound[i]].strides[0]
        if strides[outer] != strides[inner] * plan.shape[inner]:
            return False
    return True


cdef void collect_axes(Plan* plan, Side* side, bint classes) noexcept nogil:
    """Sort and merge one side's axes, and choose the one to cut."""
    cdef int dim, i, n = 0
    for dim in range(plan.ndim):
        if is_class_axis(plan, dim) == classes and plan.shape[dim] != 1:
            if plan.shape[dim] == 0:
                side.dims[0], n = dim, 1
                break
            i = n
            while i > 0 and spacing(plan, side.dims[i - 1]) < spacing(plan, dim):
                side.dims[i] = side.dims[i - 1]
                i -= 1
            side.dims[i] = dim
            n += 1
    side.ndim, side.cut = 0, plan.ndim
    for i in range(n):
        dim = side.dims[i]
        if side.ndim > 0 and can_merge(plan, side.dims[side.ndim - 1], dim):
            side.ndim -= 1
            plan.shape[dim] *= plan.shape[side.dims[side.ndim]]
        side.dims[side.ndim] = dim
        side.ndim += 1
    # The innermost axis that is long enough to fill a tile's side, or else the longest.
    for i in range(side.ndim - 1, -1, -1):
        if side.cut == plan.ndim or plan.shape[side.cut] < min(12, plan.shape[side.dims[i]]):
            side.cut = side.dims[i]
    side.length = plan.shape[side.cut]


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
    cdef double transpose = 4 * (1 + has(plan, PARTNER) + has(plan, OUT))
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
    plan.tile_size = plan.rows.piece * whole_vectors(plan.classes.piece)


cdef inline bint lies_across(const Plan* plan, Slot slot) noexcept nogil:
    cdef const Operand* operand = &plan.operands[<int>slot]
    return operand.data == NULL or is_packed(operand.code, operand.row_stride)


cdef void cut_across(Plan* plan, Leftover leftover) noexcept nogil:
    cdef Py_ssize_t rows, classes = max(plan.classes.length, 1)
    cdef Py_ssize_t narrowest = min(in_reals(MIN_LINE_BYTES), whole_vectors(plan.rows.length))
    if spacing(plan, plan.classes.cut) < spacing(plan, plan.rows.cut):
        narrowest = LANES
    # Reading long lines twice is quicker than copying short ones, if nothing is computed twice.
    cdef bint in_place = leftover == NOTHING and lies_across(plan, X) and lies_across(plan, PARTNER)
    cdef bint whole = not in_place and classes * narrowest <= in_reals(WHOLE_ROW_BYTES)
    if in_place:
        rows = MAX_ROWS
    elif whole:
        rows = max(narrowest, in_reals(TILE_BYTES) // classes)
    else:
        rows = in_reals(RETAINED_BYTES) // classes
        if not (leftover == RETAINABLE and narrowest <= rows):
            rows = MAX_ROWS if plan.rows.length <= MAX_ROWS else in_reals(WIDE_LINE_BYTES)
    rows = min(max(rows & -<int>LANES, LANES), MAX_ROWS, MAX_STRIPS * LANES)
    cut_side(plan, &plan.rows, rows, True)
    rows = max(whole_vectors(plan.rows.piece), LANES)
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
    for i in range(plan.n_bound):
        operand = &plan.operands[<int>plan.bound[i]]
        operand.row_stride = operand.strides[plan.rows.cut]
        operand.class_stride = operand.strides[plan.classes.cut]
    # Prefetching hides behind arithmetic; without that, it pays only beyond the last cache.
    plan.prefetches = plan.size > in_reals(CACHED_BYTES) * (2 if leftover == NOTHING else 1)
    plan.along = prefers_along(plan)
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


cdef Py_ssize_t locate(
    const Plan* plan, const Side* side, Py_ssize_t index, char** pointers
) noexcept nogil:
    """Advance each operand's pointer to piece `index`, and return its start on the cut axis."""
    cdef Py_ssize_t position, extent, start = 0
    cdef int i, k, dim, slot
    for i in range(side.ndim - 1, -1, -1):
        dim, position = side.dims[i], index
        if i > 0:
            extent = side.pieces if dim == side.cut else plan.shape[dim]
            position, index = index % extent, index // extent
        if dim == side.cut:
            position *= side.piece
            start = position
        for k in range(plan.n_bound):
            slot = plan.bound[k]
            pointers[slot] += position * plan.operands[slot].strides[dim]
    return start
