# Up to three sums per strip of a tile. The term must be inline, and the options a constant.
# Without UNPADDED, every tile is a buffer whose padding adds nothing.

from xentops.kernels.rows.coefficients cimport load_coefficients
from xentops.kernels.rows.prefetch cimport aim_streams, fetch_for
from xentops.kernels.rows.sources cimport Inputs, Place, Source, only, place, read, vector_in
from xentops.kernels.rows.tiles cimport MAX_COEFFICIENTS, UNROLL, Tile, Work
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of, total
from xentops.kernels.simd.vec cimport LANES, Vec, store

cdef enum:
    CHUNK = 8 * UNROLL  # terms added plainly, in UNROLL sums, before they enter a compensated one

# Options of sum_strips.
cdef enum:
    KEEP = 1  # the term's values replace z
    FETCH = 2  # prefetch meanwhile
    UNPADDED = 4  # a tile may be read in place
    THREE_SUMS = 8  # the third is wanted too

cdef struct Sums:
    Vec first
    Vec second
    Vec third

# Adds the values at one place to the sums, and returns the one that may be kept.
ctypedef Vec (*Term)(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil

# Where a run of terms starts.
cdef struct Run:
    bint along
    Py_ssize_t strip
    Py_ssize_t vector
    bint last  # every vector of the run is one that ends its line
    Py_ssize_t lanes


cdef inline Place place_in(const Run* run, int k) noexcept nogil:
    return place(run.along, run.strip, run.vector + k, run.last, run.lanes)


cdef inline void add_terms(
    Term term, Inputs tiles, int options, Run* run, int n, const Vec* row, Sums* sums
) noexcept nogil:
    """Add 1, 2 or 4 terms. Loads come before stores, so that the compiler may interleave them."""
    cdef Vec values[UNROLL]
    cdef int k
    # GCC does not always unroll a loop here, and then keeps the sums in memory.
    values[0] = term(tiles, place_in(run, 0), row, sums)
    if n > 1:
        values[1] = term(tiles, place_in(run, 1), row, sums + 1)
    if n > 2:
        values[2] = term(tiles, place_in(run, 2), row, sums + 2)
        values[3] = term(tiles, place_in(run, 3), row, sums + 3)
    if options & KEEP:
        for k in range(n):
            store(vector_in(tiles.z, place_in(run, k)), values[k])
    run.vector += n


cdef inline Sums sum_chunk(
    Work* work, Term term, Inputs tiles, int options, Run* run, Py_ssize_t n, const Vec* row
) noexcept nogil:
    cdef Sums sums[UNROLL]
    cdef int k
    for k in range(UNROLL):
        sums[k].first = sums[k].second = sums[k].third = Vec(0.0)
    while n >= UNROLL:
        if options & FETCH:
            fetch_for(work, UNROLL)
        add_terms(term, tiles, options, run, UNROLL, row, sums)
        n -= UNROLL
    if options & FETCH and n:
        fetch_for(work, n)
    if n & 2:
        add_terms(term, tiles, options, run, 2, row, sums)
    if n & 1:
        add_terms(term, tiles, options, run, 1, row, sums + 2)
    sums[0].first = (sums[0].first + sums[1].first) + (sums[2].first + sums[3].first)
    sums[0].second = (sums[0].second + sums[1].second) + (sums[2].second + sums[3].second)
    sums[0].third = (sums[0].third + sums[1].third) + (sums[2].third + sums[3].third)
    return sums[0]


cdef inline void sum_strip(
    Work* work, Term term, Inputs tiles, int options, Run run, Py_ssize_t n
) noexcept nogil:
    """Sum n vectors, and along rows also the `run.lanes` values after them."""
    cdef Vec row[MAX_COEFFICIENTS]
    load_coefficients(work, run.along, run.strip if run.along else run.strip * LANES, row)
    cdef Sum first = sum_of(Vec(0.0)), second = first, third = first
    cdef Sums chunk
    while True:
        chunk = sum_chunk(work, term, tiles, options, &run, min(n - run.vector, CHUNK), row)
        if n <= CHUNK:
            break
        accumulate(&first, chunk.first)
        accumulate(&second, chunk.second)
        accumulate(&third, chunk.third)
        if run.vector == n:
            chunk.first, chunk.second, chunk.third = total(first), total(second), total(third)
            break
    if run.along and run.lanes:
        term(tiles, place(True, run.strip, n, True, run.lanes), row, &chunk)
    work.first[run.strip], work.second[run.strip] = chunk.first, chunk.second
    if options & THREE_SUMS:
        work.third[run.strip] = chunk.third


cdef inline void sum_strips(Work* work, Term term, Inputs tiles, int options) noexcept nogil:
    """The term's sums go to work.first, work.second and work.third."""
    cdef Tile tile = work.tile
    cdef Py_ssize_t strip, rest = tile.length % LANES if options & UNPADDED else 0
    if options & FETCH:
        aim_streams(work, True)
    if tile.along:
        for strip in range(tile.strips):
            sum_strip(work, term, tiles, options, Run(True, strip, 0, False, rest),
                      tile.vectors - (rest != 0))
        return
    for strip in range(tile.strips - (rest != 0)):
        sum_strip(work, term, tiles, options, Run(False, strip, 0, False, 0), tile.vectors)
    if rest:
        sum_strip(work, term, tiles, options, Run(False, tile.strips - 1, 0, True, rest),
                  tile.vectors)


cdef inline Vec plain_term(Inputs tiles, Place at, const Vec* _row, Sums* sums) noexcept nogil:
    sums.second = sums.second + read(tiles.z, at)
    return sums.second


cdef inline void sum_values(Work* work, Source values) noexcept nogil:
    """The sums go to work.second."""
    sum_strips(work, plain_term, only(values), UNPADDED)
