# Apply a formula to each value of a tile.

from xentops.kernels.rows.layout cimport OUT, X
from xentops.kernels.rows.moves cimport View, has_packed_lines, view_of
from xentops.kernels.rows.prefetch cimport aim_streams, fetch_for
from xentops.kernels.rows.primitives cimport A, B, C, D, E, RESCALE, SHIFT, Inputs, coefficient_at
from xentops.kernels.rows.sources cimport Place
from xentops.kernels.rows.tiles cimport LINES_AHEAD, UNROLL, Work
from xentops.kernels.simd.vec cimport LANES, Vec, in_reals, prefetch, real, store, store_first

cdef enum:
    ALIGNED_LINE = 32  # vectors in a line that is worth aligning

cdef struct RowValues:
    Vec a
    Vec b
    Vec c
    Vec d
    Vec e
    Vec rescale
    Vec shift

ctypedef Vec (*Formula)(Inputs tiles, Place at, RowValues* row) noexcept nogil


cdef inline RowValues row_values(Work* work, bint along, Py_ssize_t index) noexcept nogil:
    cdef RowValues row
    row.a, row.b = coefficient_at(work, A, along, index), coefficient_at(work, B, along, index)
    row.c, row.d = coefficient_at(work, C, along, index), coefficient_at(work, D, along, index)
    row.e = coefficient_at(work, E, along, index)
    row.rescale = coefficient_at(work, RESCALE, along, index)
    row.shift = coefficient_at(work, SHIFT, along, index)
    return row


cdef inline Vec formula_at(
    Work* work, Formula formula, Inputs tiles, bint along, Py_ssize_t line, Py_ssize_t start,
    bint partial, Py_ssize_t lanes, RowValues* row,
) noexcept nogil:
    if not along:
        row[0] = row_values(work, False, start)
    return formula(tiles, Place(line, start, partial, lanes), row)


cdef inline void map_lines(
    Work* work, Formula formula, Inputs tiles, bint fetch, bint along, real* to, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t line, i, lines = work.tile.lines, length = work.tile.length
    cdef RowValues row
    cdef Vec a, b
    for line in range(lines):
        if along:
            row = row_values(work, True, line)
        # A store that straddles two cache lines is slow.
        i = -<size_t>to % sizeof(Vec) // sizeof(real) if length >= ALIGNED_LINE * LANES else 0
        if i:
            store_first(to, i, formula_at(work, formula, tiles, along, line, 0, True, i, &row))
        while i + 2 * LANES <= length:
            if fetch and not i & 2 * LANES:
                fetch_for(work, min((length - i) // LANES, UNROLL))
            a = formula_at(work, formula, tiles, along, line, i, False, LANES, &row)
            b = formula_at(work, formula, tiles, along, line, i + LANES, False, LANES, &row)
            if not along:
                prefetch(to + LINES_AHEAD * pitch + i)
                prefetch(to + LINES_AHEAD * pitch + i + LANES)
            store(to + i, a)
            store(to + i + LANES, b)
            i += 2 * LANES
        if i + LANES <= length:
            store(to + i, formula_at(work, formula, tiles, along, line, i, False, LANES, &row))
            i += LANES
        if i < length:
            a = formula_at(work, formula, tiles, along, line, i, True, length - i, &row)
            store_first(to + i, length - i, a)
        to += pitch


cdef inline bint map_fetching(
    Work* work, Formula formula, Inputs tiles, bint final, bint fetch
) noexcept nogil:
    """Apply a formula. Final values go straight to OUT where its layout allows, giving True;
    otherwise they go to X's buffer."""
    cdef real* to = work.buffers[<int>X]
    cdef Py_ssize_t pitch = work.tile.pitch
    cdef View out
    if final:
        out = view_of(work, OUT)
        final = has_packed_lines(out)
    if final:
        to, pitch = <real*>out.data, in_reals(out.line_stride)
    work.loaded[<int>X].source = NULL
    if fetch:
        aim_streams(work, False)
    if work.tile.along:
        map_lines(work, formula, tiles, fetch, True, to, pitch)
    else:
        map_lines(work, formula, tiles, fetch, False, to, pitch)
    return final


cdef inline bint map_tile(Work* work, Formula formula, Inputs tiles, bint final) noexcept nogil:
    return map_fetching(work, formula, tiles, final, False)
