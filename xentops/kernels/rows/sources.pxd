# Read a tile one vector at a time, from a buffer or from an operand in place.

from xentops.kernels.rows.layout cimport X, Slot, has
from xentops.kernels.rows.moves cimport View, has_packed_lines, read_tile, view_of
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.tiling cimport LINES_IN_PLACE
from xentops.kernels.simd.vec cimport LANES, Vec, in_reals, load, load_first, real

cdef struct Source:
    const real* data  # NULL if absent
    Py_ssize_t pitch  # between lines

# The tiles that a term or formula reads, in the order that its caller gave them.
cdef struct Inputs:
    Source z
    Source u
    Source v

cdef struct Place:
    Py_ssize_t line
    Py_ssize_t start  # in the line
    bint last  # the line ends inside this vector,
    Py_ssize_t lanes  # after this many values


cdef inline Place place(
    bint along, Py_ssize_t strip, Py_ssize_t vector, bint last, Py_ssize_t lanes
) noexcept nogil:
    """`along` and `last` are constants wherever speed matters."""
    cdef Place at
    at.line, at.start = (strip if along else vector), (vector if along else strip) * LANES
    at.last, at.lanes = last, (lanes if last else <Py_ssize_t>LANES)
    return at


cdef inline real* vector_in(Source source, Place at) noexcept nogil:
    return <real*>source.data + at.line * source.pitch + at.start


cdef inline Vec read_or(Source source, Place at, Vec beyond) noexcept nogil:
    """In a last place, lanes after the line's end are those of `beyond`."""
    if at.last:
        return load_first(vector_in(source, at), at.lanes, beyond)
    return load(vector_in(source, at))


cdef inline Vec read(Source source, Place at) noexcept nogil:
    return read_or(source, at, Vec(0.0))


cdef inline Source buffered(const Work* work, const real* values) noexcept nogil:
    cdef Source source
    source.data, source.pitch = values, work.tile.pitch
    return source


cdef inline Source main_buffer(const Work* work) noexcept nogil:
    return buffered(work, work.buffers[X])


cdef inline Source lines_of(Work* work, Slot slot) noexcept nogil:
    """An operand's tile for a loop that walks its lines: in place if vectors can be read there."""
    cdef View view = view_of(work, slot)
    cdef Source source
    if not (has(work.layout, slot) and has_packed_lines(view)):
        return buffered(work, read_tile(work, slot))
    source.data, source.pitch = <const real*>view.data, in_reals(view.line_stride)
    return source


cdef inline Source source_of(Work* work, Slot slot) noexcept nogil:
    """As `lines_of`, for a loop that walks the strips."""
    if work.tile.along or work.tile.lines <= LINES_IN_PLACE:
        return lines_of(work, slot)
    return buffered(work, read_tile(work, slot))


cdef inline Inputs pair(Source z, Source u) noexcept nogil:
    cdef Inputs tiles
    tiles.z, tiles.u, tiles.v = z, u, u
    return tiles


cdef inline Inputs only(Source z) noexcept nogil:
    return pair(z, z)
