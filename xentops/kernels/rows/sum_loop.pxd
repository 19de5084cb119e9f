# Two sums per strip of a tile.

from xentops.kernels.rows.prefetch cimport aim_streams, fetch_for
from xentops.kernels.rows.primitives cimport SHIFT, Inputs, coefficient_at, only
from xentops.kernels.rows.sources cimport Place, Source, place, read, vector_in
from xentops.kernels.rows.tiles cimport UNROLL, Tile, Work
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of, total
from xentops.kernels.simd.vec cimport LANES, Vec, store

cdef enum:
    CHUNK = 8 * UNROLL  # terms added plainly, in UNROLL sums, before they enter a compensated one

# Options of sum_strips.
cdef enum:
    KEEP = 1  # the term's values replace z
    FETCH = 2  # prefetch meanwhile
    UNPADDED = 4  # a tile may be read in place

cdef struct Pair:
    Vec first
    Vec second

# Adds the values at one place to a pair of sums, and returns the one that may be kept.
ctypedef Vec (*Term)(Inputs tiles, Place at, Vec shift, Pair* sums) noexcept nogil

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
    Term term, Inputs tiles, int options, Run* run, int n, Vec shift, Pair* sums
) noexcept nogil:
    """Add 1, 2 or 4 terms. Loads come before stores, so that the compiler may interleave them."""
    cdef Vec values[UNROLL]
    cdef int k
    # GCC does not always unroll a loop here, and then keeps the sums in memory.
    values[0] = term(tiles, place_in(run, 0), shift, sums)
    if n > 1:
        values[1] = term(tiles, place_in(run, 1), shift, sums + 1)
    if n > 2:
        values[2] = term(tiles, place_in(run, 2), shift, sums + 2)
        values[3] = term(tiles, place_in(run, 3), shift, sums + 3)
    for k in range(n if options & KEEP else 0):
        store(vector_in(tiles.z, place_in(run, k)), values[k])
    run.vector += n


cdef inline Pair sum_chunk(
    Work* work, Term term, Inputs tiles, int options, Run* run, Py_ssize_t n, Vec shift
) noexcept nogil:
    cdef Pair sums[UNROLL]
    cdef int k
    for k in range(UNROLL):
        sums[k].first = sums[k].second = Vec(0.0)
    while n >= UNROLL:
        if options & FETCH:
            fetch_for(work, UNROLL)
        add_terms(term, tiles, options, run, UNROLL, shift, sums)
        n -= UNROLL
    if options & FETCH and n:
        fetch_for(work, n)
    if n & 2:
        add_terms(term, tiles, options, run, 2, shift, sums)
    if n & 1:
        add_terms(term, tiles, options, run, 1, shift, sums + 2)
    sums[0].first = (sums[0].first + sums[1].first) + (sums[2].first + sums[3].first)
    sums[0].second = (sums[0].second + sums[1].second) + (sums[2].second + sums[3].second)
    return sums[0]


cdef inline void sum_strip(
    Work* work, Term term, Inputs tiles, int options, Run run, Py_ssize_t n
) noexcept nogil:
    """Sum n vectors, and along rows also the `run.lanes` values after them."""
    cdef Vec shift = coefficient_at(
        work, SHIFT, run.along, run.strip if run.along else run.strip * LANES
    )
    cdef Sum first = sum_of(Vec(0.0)), second = first
    cdef Pair chunk
    while True:
        chunk = sum_chunk(work, term, tiles, options, &run, min(n - run.vector, CHUNK), shift)
        if n <= CHUNK:
            break
        accumulate(&first, chunk.first)
        accumulate(&second, chunk.second)
        if run.vector == n:
            chunk.first, chunk.second = total(first), total(second)
            break
    if run.along and run.lanes:
        term(tiles, place(True, run.strip, n, True, run.lanes), shift, &chunk)
    work.first[run.strip], work.second[run.strip] = chunk.first, chunk.second


cdef inline void sum_strips(Work* work, Term term, Inputs tiles, int options) noexcept nogil:
    """The term's two sums go to work.first and work.second."""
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


cdef inline Vec plain_term(Inputs tiles, Place at, Vec _shift, Pair* sums) noexcept nogil:
    sums.second = sums.second + read(tiles.z, at)
    return sums.second


cdef inline void sum_values(Work* work, Source values) noexcept nogil:
    """The sums go to work.second."""
    sum_strips(work, plain_term, only(values), UNPADDED)
