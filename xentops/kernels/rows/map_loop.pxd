# Apply a formula, which must be inline, to each value of a tile.

from xentops.kernels.rows.coefficients cimport load_coefficients
from xentops.kernels.rows.layout cimport OUT, X, Slot
from xentops.kernels.rows.moves cimport View, has_packed_lines, store_tile, view_of
from xentops.kernels.rows.prefetch cimport aim_streams, fetch_for
from xentops.kernels.rows.sources cimport Inputs, Place
from xentops.kernels.rows.tiles cimport LINES_AHEAD, MAX_COEFFICIENTS, UNROLL, Work
from xentops.kernels.simd.vec cimport LANES, Vec, in_reals, prefetch, real, store, store_first

cdef enum:
    ALIGNED_LINE = 32  # vectors in a line that is worth aligning

ctypedef Vec (*Formula)(Inputs tiles, Place at, const Vec* row) noexcept nogil


cdef inline Vec formula_at(
    Work* work, Formula formula, Inputs tiles, bint along, Py_ssize_t line, Py_ssize_t start,
    bint partial, Py_ssize_t lanes, Vec* row,
) noexcept nogil:
    if not along:
        load_coefficients(work, False, start, row)
    return formula(tiles, Place(line, start, partial, lanes), row)


cdef inline void map_lines(
    Work* work, Formula formula, Inputs tiles, bint fetch, bint along, real* to, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t line, i, lines = work.tile.lines, length = work.tile.length
    cdef Vec row[MAX_COEFFICIENTS]
    cdef Vec a, b
    for line in range(lines):
        if along:
            load_coefficients(work, True, line, row)
        # A store that straddles two cache lines is slow.
        i = -<size_t>to % sizeof(Vec) // sizeof(real) if length >= ALIGNED_LINE * LANES else 0
        if i:
            store_first(to, i, formula_at(work, formula, tiles, along, line, 0, True, i, row))
        while i + 2 * LANES <= length:
            if fetch and not i & 2 * LANES:
                fetch_for(work, min((length - i) // LANES, UNROLL))
            a = formula_at(work, formula, tiles, along, line, i, False, LANES, row)
            b = formula_at(work, formula, tiles, along, line, i + LANES, False, LANES, row)
            if not along:
                prefetch(to + LINES_AHEAD * pitch + i)
                prefetch(to + LINES_AHEAD * pitch + i + LANES)
            store(to + i, a)
            store(to + i + LANES, b)
            i += 2 * LANES
        if i + LANES <= length:
            store(to + i, formula_at(work, formula, tiles, along, line, i, False, LANES, row))
            i += LANES
        if i < length:
            a = formula_at(work, formula, tiles, along, line, i, True, length - i, row)
            store_first(to + i, length - i, a)
        to += pitch


cdef inline bint map_into(
    Work* work, Formula formula, Inputs tiles, Slot buffer, Slot output, bint final, bint fetch
) noexcept nogil:
    """Apply a formula. Final values go straight to the output where its layout allows, giving
    True; otherwise they go to the buffer."""
    cdef real* to = work.buffers[buffer]
    cdef Py_ssize_t pitch = work.tile.pitch
    cdef View out
    if final:
        out = view_of(work, output)
        final = has_packed_lines(out)
    if final:
        to, pitch = <real*>out.data, in_reals(out.line_stride)
    work.loaded[buffer].source = NULL
    if fetch:
        aim_streams(work, False)
    if work.tile.along:
        map_lines(work, formula, tiles, fetch, True, to, pitch)
    else:
        map_lines(work, formula, tiles, fetch, False, to, pitch)
    return final


cdef inline bint map_tile(Work* work, Formula formula, Inputs tiles, bint final) noexcept nogil:
    return map_into(work, formula, tiles, X, OUT, final, False)


cdef inline void write_tile(Work* work, Formula formula, Inputs tiles, bint fetch) noexcept nogil:
    """Write a formula's values to OUT. X's buffer may be overwritten."""
    if not map_into(work, formula, tiles, X, OUT, True, fetch):
        store_tile(work, X, OUT)
