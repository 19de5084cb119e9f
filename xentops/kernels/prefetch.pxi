# Fetch the memory that the next steps need while the arithmetic of this one runs.


cdef inline const char* line_start(const char* address) noexcept nogil:
    return <const char*>(<size_t>address & -<size_t>CACHE_LINE)


cdef void add_stream(Work* work, Slot slot, bint next_tile) noexcept nogil:
    """The next tile's address is a guess, which is wrong only where an axis ends."""
    cdef const Operand* operand = &work.plan.operands[<int>slot]
    cdef Stream* stream = &work.streams[work.n_streams]
    cdef Py_ssize_t inner = operand.class_stride, outer = operand.fold_stride
    cdef Py_ssize_t length = work.tile.classes, runs = work.tile.rows
    if work.plan.fold > 1:
        runs //= work.plan.fold
    if operand.data == NULL or (outer == 0 and work.plan.classes.count == 1):
        return
    stream.at = work.pointers[<int>slot]
    if next_tile and work.first_class + length < work.plan.classes.length:
        stream.at += length * inner
    elif next_tile:
        stream.at += runs * outer - work.first_class * inner
    if work.plan.fold > 1:  # the usual layout has each fold's classes end to end
        if inner != work.plan.fold * operand.row_stride:
            return
        inner, length = operand.row_stride, length * work.plan.fold
    elif runs > 1 and llabs(outer) < llabs(inner):
        inner, outer, length, runs = outer, inner, runs, length
    if outer == length * inner:
        length, runs = length * runs, 1
    if not 0 < inner <= CACHE_LINE:
        return
    stream.run, stream.gap, stream.goal = length * inner, outer, stream.at
    stream.end = stream.at + stream.run
    stream.at = line_start(stream.at)
    stream.pace = ceil_div(stream.run * runs, max(tile_vectors(work), 1))
    work.n_streams += 1


cdef void aim_streams(Work* work, bint measuring) noexcept nogil:
    work.n_streams = 0
    if not work.plan.prefetches:
        return
    add_stream(work, X, True)
    add_stream(work, PARTNER, True)
    add_stream(work, BIAS, True)
    add_stream(work, WHERE, True)
    if work.writing:
        add_stream(work, OUT, not measuring)


cdef inline void fetch_for(Work* work, Py_ssize_t vectors) noexcept nogil:
    """Advance each stream by the share of that many vectors. A burst of a fixed number of
    prefetches would be less code to run, but gets a fifth less from memory."""
    cdef Stream* stream = work.streams
    cdef const char* at
    cdef const char* goal
    while stream != work.streams + work.n_streams:
        at, goal = stream.at, stream.goal + stream.pace * vectors
        while at < min(goal, stream.end):
            prefetch(at)
            at += CACHE_LINE
        if at >= stream.end:
            goal += stream.gap - stream.run
            stream.end += stream.gap
            at = line_start(stream.end - stream.run)
        stream.at, stream.goal = at, goal
        stream += 1
