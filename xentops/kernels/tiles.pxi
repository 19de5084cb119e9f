# A thread's workspace, and the load and store steps between operands and its tiles.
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
    return plan.tile_size + LANES + whole_vectors(plan.rows.piece) if plan.retains else 0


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
    work.tile.rows = min(plan.rows.piece, plan.rows.length - start)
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


# An operand's part of the current tile.
cdef struct View:
    char* data
    int code
    Py_ssize_t lane_stride
    Py_ssize_t line_stride


cdef inline View view_of(const Work* work, Slot slot) noexcept nogil:
    cdef const Operand* operand = &work.plan.operands[<int>slot]
    cdef View view
    view.data, view.code = work.pointers[<int>slot], operand.code
    view.lane_stride = operand.class_stride if work.tile.along else operand.row_stride
    view.line_stride = operand.row_stride if work.tile.along else operand.class_stride
    return view


cdef void pad_lines(const Tile* tile, real* values, double fill) noexcept nogil:
    cdef Py_ssize_t line, pitch = tile.pitch
    cdef real* last = values + pitch - LANES
    cdef Mask valid = first_lanes(tile.length - (pitch - LANES))
    if tile.length != pitch:
        for line in range(tile.lines):
            store(last + line * pitch, select(valid, load(last + line * pitch), Vec(fill)))


cdef bint move_across_lines(Work* work, View view, real* values, bint loading) noexcept nogil:
    """Load or store by transposing, if that is how the operand lies in memory."""
    cdef Tile tile = work.tile
    cdef Py_ssize_t i, pitch = tile.lines
    cdef real* memory = work.buffers[<int>STAGE]
    cdef bint direct = is_packed(view.code, view.line_stride)
    # Other dtypes and strides pass through the stage, in one run or in one run per lane.
    cdef bint one_run = view.lane_stride == tile.lines * view.line_stride
    cdef Py_ssize_t runs = 0 if direct else 1 if one_run else tile.length
    cdef Py_ssize_t run_length = tile.lines * (tile.length if one_run else 1)
    if tile.lines == 1 or not 0 < llabs(view.line_stride) < llabs(view.lane_stride):
        return False
    if not (direct or one_run or tile.lines >= 16):
        return False
    if direct:
        memory, pitch = <real*>view.data, in_reals(view.lane_stride)
    for i in range(runs if loading else 0):
        widen(view.data + i * view.lane_stride, view.code, view.line_stride, memory + i * pitch,
              run_length)
    i = 0
    while i < tile.lines:
        (gather_transposed if loading else scatter_transposed)(
            memory + i, pitch, tile.length, values + i * tile.pitch, tile.pitch,
            min(<Py_ssize_t>LANES, tile.lines - i),
        )
        i += LANES
    for i in range(0 if loading else runs):
        narrow(memory + i * pitch, view.data + i * view.lane_stride, view.code, view.line_stride,
               run_length)
    return True


cdef inline bint is_one_run(const Tile* tile, View view) noexcept nogil:
    """Tell whether short lines lie end to end, so that one vectorised loop can convert them."""
    return tile.length < LONG_LINE and view.line_stride == tile.length * view.lane_stride != 0


cdef real* load_tile(Work* work, Slot slot, double fill) noexcept nogil:
    """Bring an operand into its buffer, padded with `fill`, for the caller to change."""
    cdef Tile tile = work.tile
    cdef View view = view_of(work, slot)
    cdef real* values = work.buffers[<int>slot]
    cdef Py_ssize_t line, i, whole = tile.length // LANES, rest = tile.length % LANES
    cdef const real* source
    cdef real* to
    cdef Vec constant
    work.loaded[<int>slot].source = NULL
    if not is_packed(view.code, view.lane_stride) and is_one_run(&tile, view):
        to = work.buffers[<int>STAGE]
        widen(view.data, view.code, view.lane_stride, to, tile.lines * tile.length)
        view.data, view.code = <char*>to, native_type()
        view.lane_stride, view.line_stride = sizeof(real), tile.length * sizeof(real)
    if is_packed(view.code, view.lane_stride):
        for line in range(tile.lines):
            source, to = <real*>(view.data + line * view.line_stride), values + line * tile.pitch
            for i in range(whole):
                prefetch(<char*>(source + i * LANES) + LINES_AHEAD * view.line_stride)
                store(to + i * LANES, load(source + i * LANES))
            if rest:
                store(to + whole * LANES, load_first(source + whole * LANES, rest, Vec(fill)))
        return values
    if view.lane_stride == 0 and tile.length > 0:
        for line in range(tile.lines):
            constant = Vec(read_one(view.data + line * view.line_stride, view.code))
            for i in range(tile.pitch // LANES):
                store(values + line * tile.pitch + i * LANES, constant)
    elif not move_across_lines(work, view, values, True):
        for line in range(tile.lines):
            widen(view.data + line * view.line_stride, view.code, view.lane_stride,
                  values + line * tile.pitch, tile.length)
    pad_lines(&tile, values, fill)
    return values


cdef const real* read_tile(Work* work, Slot slot) noexcept nogil:
    """An operand's tile, padded with zeros; NULL if the operand is absent."""
    cdef Loaded* loaded = &work.loaded[<int>slot]
    if not has(work.plan, slot):
        return NULL
    if not (
        loaded.source == work.pointers[<int>slot]
        and loaded.lines == work.tile.lines
        and loaded.length == work.tile.length
    ):
        load_tile(work, slot, 0.0)
        loaded.source = work.pointers[<int>slot]
        loaded.lines, loaded.length = work.tile.lines, work.tile.length
    return work.buffers[<int>slot]


cdef void store_tile(Work* work) noexcept nogil:
    """Write X's buffer to OUT."""
    cdef real* values = work.buffers[<int>X]
    cdef View view = view_of(work, OUT)
    cdef real* stage = work.buffers[<int>STAGE]
    cdef Tile tile = work.tile
    cdef Py_ssize_t line, i
    if is_one_run(&tile, view):
        for line in range(tile.lines):  # each line's padding is overwritten by the next
            for i in range(tile.pitch // LANES):
                store(stage + line * tile.length + i * LANES,
                      load(values + line * tile.pitch + i * LANES))
        narrow(stage, view.data, view.code, view.lane_stride, tile.lines * tile.length)
    elif not move_across_lines(work, view, values, False):
        for line in range(tile.lines):
            narrow(values + line * tile.pitch, view.data + line * view.line_stride, view.code,
                   view.lane_stride, tile.length)


cdef void store_rows(const Work* work, Slot slot, const real* values) noexcept nogil:
    """Write one value per row of the group, if the slot is wanted."""
    cdef const Operand* operand = &work.plan.operands[<int>slot]
    if operand.data != NULL:
        narrow(values, work.group_pointers[<int>slot], operand.code, operand.row_stride,
               work.tile.rows)
