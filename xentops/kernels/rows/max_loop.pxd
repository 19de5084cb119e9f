# Fill a tile, and find the maximum of each strip.

from libc.math cimport INFINITY

from xentops.kernels.rows.layout cimport Slot
from xentops.kernels.rows.sources cimport (
    Inputs, Place, Source, buffered, pair, place, read, vector_in,
)
from xentops.kernels.rows.tiles cimport LINES_AHEAD, Tile, Work
from xentops.kernels.simd.math cimport largest
from xentops.kernels.simd.vec cimport LANES, Vec, first_lanes, larger, prefetch, select, store

cdef enum:
    BAND = 8  # lines that are walked together, across rows

ctypedef Vec (*Transform)(void* how, Vec x, Place at) noexcept nogil


cdef inline Vec keep_largest(
    Transform transform, void* how, Inputs tiles, bint along, Py_ssize_t strip, Py_ssize_t i, int n,
    Vec largest_so_far,
) noexcept nogil:
    """Transform n whole vectors of tiles.u into tiles.z; n is 1 or 2."""
    cdef Vec values[2]
    cdef Place at
    cdef int k
    for k in range(n):
        at = place(along, strip, i + k, False, 0)
        if not along:
            prefetch(vector_in(tiles.u, at) + LINES_AHEAD * tiles.u.pitch)
        values[k] = transform(how, read(tiles.u, at), at)
    for k in range(n):
        store(vector_in(tiles.z, place(along, strip, i + k, False, 0)), values[k])
        largest_so_far = larger(values[k], largest_so_far)
    return largest_so_far


cdef inline void max_band(
    Work* work, Transform transform, void* how, Inputs tiles, Tile tile, bint along,
    Py_ssize_t start, Py_ssize_t stop,
) noexcept nogil:
    cdef Py_ssize_t strip, i, whole, rest = tile.length % LANES
    cdef Vec even, odd, z
    cdef Place at
    for strip in range(tile.strips):
        odd = Vec(-largest())
        even = odd if start == 0 else work.first[strip]
        whole, i = stop, start
        if rest and (along or strip == tile.strips - 1):
            whole = stop - 1 if along else start
        while i + 4 <= whole:
            even = keep_largest(transform, how, tiles, along, strip, i, 2, even)
            odd = keep_largest(transform, how, tiles, along, strip, i + 2, 2, odd)
            i += 4
        for i in range(i, whole):
            odd = keep_largest(transform, how, tiles, along, strip, i, 1, odd)
        for i in range(whole, stop):
            at = place(along, strip, i, True, rest)
            z = transform(how, read(tiles.u, at), at)
            # Across rows, the padding is rows of its own, which should be unremarkable ones.
            z = select(first_lanes(rest), z, Vec(-INFINITY if along else 0.0))
            store(vector_in(tiles.z, at), z)
            even = larger(z, even)
        work.first[strip] = larger(even, odd)


cdef inline void max_strips(
    Work* work, Transform transform, void* how, Source x, Slot buffer
) noexcept nogil:
    """Fill a buffer from x, and put its strips' maxima in work.first. These skip NaN and are
    never below the lowest finite number."""
    cdef Tile tile = work.tile
    cdef Inputs tiles = pair(buffered(work, work.buffers[buffer]), x)
    cdef Py_ssize_t start = 0, stop
    if tile.along:
        max_band(work, transform, how, tiles, tile, True, 0, tile.vectors)
        return
    while True:  # in bands, since the lines of x may lie far apart
        stop = tile.lines if tile.lines - start < 2 * BAND else start + BAND
        max_band(work, transform, how, tiles, tile, False, start, stop)
        if stop == tile.lines:
            return
        start = stop
