# Read a tile one vector at a time, from a buffer or from an operand in place.

cdef enum:
    # Across rows, more lines evict each other; far fewer do if they fall into the same cache sets.
    MAX_LINES_IN_PLACE = 32
    SHARED_SET_LINES = 4
    SET_PERIOD = 2048

cdef struct Source:
    const real* data  # NULL if absent
    Py_ssize_t strip_step
    Py_ssize_t step

cdef struct Place:
    Py_ssize_t strip
    Py_ssize_t vector
    bint last  # the line ends inside this vector,
    Py_ssize_t lanes  # after this many values


cdef inline Place place(Py_ssize_t strip, Py_ssize_t vector) noexcept nogil:
    cdef Place at
    at.strip, at.vector, at.last, at.lanes = strip, vector, False, LANES
    return at


cdef inline Place last_place(Py_ssize_t strip, Py_ssize_t vector, Py_ssize_t lanes) noexcept nogil:
    cdef Place at = place(strip, vector)
    at.last, at.lanes = True, lanes
    return at


cdef inline real* vector_in(Source source, Place at) noexcept nogil:
    return <real*>source.data + at.strip * source.strip_step + at.vector * source.step


cdef inline Vec read(Source source, Place at) noexcept nogil:
    """Lanes beyond the line's end are 0 in a last place."""
    if at.last:
        return load_first(vector_in(source, at), at.lanes, Vec(0.0))
    return load(vector_in(source, at))


cdef inline Source buffered(const Work* work, const real* values) noexcept nogil:
    cdef Source source
    source.data, source.strip_step, source.step = values, work.tile.strip_step, work.tile.step
    return source


cdef inline Source main_buffer(const Work* work) noexcept nogil:
    return buffered(work, work.buffers[<int>X])


cdef inline Source source_of(Work* work, Slot slot) noexcept nogil:
    """An operand's tile, in place if vectors can be read there."""
    cdef View view = view_of(work, slot)
    cdef Source source
    cdef Py_ssize_t lines
    source.data = <const real*>view.data
    if has(work.plan, slot) and is_packed(view.code, view.lane_stride):
        if work.tile.along:
            source.strip_step, source.step = in_reals(view.line_stride), LANES
            return source
        lines = SHARED_SET_LINES if view.line_stride % SET_PERIOD == 0 else MAX_LINES_IN_PLACE
        if work.tile.lines <= lines and work.tile.length == work.tile.pitch:
            source.strip_step, source.step = LANES, in_reals(view.line_stride)
            return source
    return buffered(work, read_tile(work, slot))
