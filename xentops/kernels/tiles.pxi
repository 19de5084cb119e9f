# A thread's workspace, and the tile that it is at.
#
# A tile holds `lines` runs of `length` values, each padded to whole vectors. A line is a row when
# vectors run along rows, and a class when they run across. Reductions walk it in *strips*: the
# vectors that belong to one row, or to one vector of rows.

cdef struct Tile:
    bint along
    Py_ssize_t rows
    Py_ssize_t classes
    Py_ssize_t lines
    Py_ssize_t length
    Py_ssize_t pitch
    Py_ssize_t strips
    Py_ssize_t vectors  # in a strip

cdef enum:
    # Buffers 0 to CLASS_WEIGHT hold those slots' tiles.
    STAGE = <int>CLASS_WEIGHT + 1
    SLOPE
    SMOOTHING
    BUFFERS

# The tile that a buffer holds, so that a broadcast operand is loaded once.
cdef struct Loaded:
    const char* source
    Py_ssize_t lines
    Py_ssize_t length

# Memory to prefetch, in runs of bytes that start `gap` apart.
cdef struct Stream:
    const char* at
    const char* goal  # where the pace would have it
    const char* end  # of the current run
    Py_ssize_t run
    Py_ssize_t gap
    Py_ssize_t pace  # bytes per vector of the tile

cdef enum:
    LINES_AHEAD = 12  # the CPU does not foresee short lines that lie far apart
    LONG_LINE = 512
    UNROLL = 4

cdef struct Work:
    # One partial result per strip.
    Vec first[MAX_STRIPS + 16]
    Vec second[MAX_STRIPS + 16]
    # Values per row, for the row primitives. The odd length spreads them over the cache's sets.
    real coefficients[7][MAX_ROWS + 16]
    int32_t label_positions[MAX_ROWS]
    const Plan* plan
    Tile tile
    Py_ssize_t group
    Py_ssize_t first_class
    Py_ssize_t row_vectors
    char* group_pointers[<int>SLOTS]
    char* pointers[<int>SLOTS]
    real* buffers[<int>BUFFERS]
    Loaded loaded[<int>BUFFERS]
    real* retained  # the group's blocks of X's buffer, each followed by its maxima; or NULL
    Stream streams[5]
    Py_ssize_t n_streams
    bint writing  # the store step comes next
    bint irregular  # some row needs more than the plain formula


cdef inline Py_ssize_t buffer_size(const Plan* plan) noexcept nogil:
    """The vector after a tile is spare; four more keep the buffers in different cache sets."""
    return whole_vectors(plan.tile_size) + 5 * LANES


cdef inline Py_ssize_t retained_size(const Plan* plan) noexcept nogil:
    """The values that one block takes."""
    return plan.tile_size + LANES + plan.group_rows if plan.retains else 0


cdef inline real* block_maxima(const Work* work) noexcept nogil:
    return work.buffers[<int>X] + work.plan.tile_size + LANES


cdef inline bint recomputes(const Work* work) noexcept nogil:
    """Tell whether a block's buffer is lost before it is written."""
    return work.plan.classes.count > 1 and work.retained == NULL


cdef inline Py_ssize_t tile_vectors(const Work* work) noexcept nogil:
    return work.tile.strips * work.tile.vectors


cdef void begin_work(Work* work, const Plan* plan, real* memory) noexcept nogil:
    cdef int i
    work.plan = plan
    work.retained = NULL
    work.tile.along = plan.along
    for i in range(<int>SLOTS):
        work.group_pointers[i] = NULL
    for i in range(<int>BUFFERS):
        work.buffers[i] = memory + i * buffer_size(plan)
        work.loaded[i].source = NULL
        fence(work.buffers[i] + buffer_size(plan) - 4 * LANES, 4 * sizeof(Vec))


cdef void enter_group(Work* work, Py_ssize_t group) noexcept nogil:
    cdef const Plan* plan = work.plan
    cdef int i
    for i in range(plan.n_bound):
        work.group_pointers[<int>plan.bound[i]] = plan.operands[<int>plan.bound[i]].data
    cdef Py_ssize_t start = locate(plan, &plan.rows, group, work.group_pointers)
    work.group = group
    work.tile.rows = min(plan.rows.piece, plan.rows.length - start) * plan.fold
    work.row_vectors = whole_vectors(work.tile.rows) // LANES


cdef void enter_block(Work* work, Py_ssize_t block) noexcept nogil:
    cdef const Plan* plan = work.plan
    cdef Tile* tile = &work.tile
    cdef int i
    for i in range(plan.n_bound):
        work.pointers[<int>plan.bound[i]] = work.group_pointers[<int>plan.bound[i]]
    if work.retained != NULL:
        work.buffers[<int>X] = work.retained + block * retained_size(plan)
    work.first_class = locate(plan, &plan.classes, block, work.pointers)
    tile.classes = min(plan.classes.piece, plan.classes.length - work.first_class)
    tile.lines = tile.rows if tile.along else tile.classes
    tile.length = tile.classes if tile.along else tile.rows
    tile.pitch = whole_vectors(tile.length)
    tile.strips = tile.lines if tile.along else tile.pitch // LANES
    tile.vectors = tile.pitch // LANES if tile.along else tile.lines
