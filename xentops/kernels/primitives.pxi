# The three loops over a tile: maximum per row, sums per row, and a formula per value.
# Each serves both tilings, and takes its arithmetic as an inline function.

cdef enum:
    CHUNK = 8 * UNROLL  # terms added plainly, in UNROLL sums, before they enter a compensated one
    ALIGNED_LINE = 32  # vectors in a line that is worth aligning
    BAND = 8  # lines whose maxima are taken together, across rows

cdef enum Coefficient:
    A
    B
    C
    D
    E
    RESCALE  # from a block's maximum to the row's
    SHIFT  # the row's maximum

# The tiles that a term or formula reads.
cdef struct Inputs:
    Source z
    Source u
    Source v

cdef struct Pair:
    Vec first
    Vec second

cdef struct RowValues:
    Vec a
    Vec b
    Vec c
    Vec d
    Vec e
    Vec rescale
    Vec shift

ctypedef Vec (*Transform)(void* how, Vec x, Place at) noexcept nogil
# Adds the values at one place to a pair of sums, and returns the one that may be kept.
ctypedef Vec (*Term)(Inputs tiles, Place at, Vec shift, Pair* sums) noexcept nogil
ctypedef Vec (*Formula)(Inputs tiles, Place at, RowValues* row) noexcept nogil

# Options of sum_strips.
cdef enum:
    KEEP = 1  # the term's values replace z
    FETCH = 2  # prefetch meanwhile
    UNPADDED = 4  # a tile may be read in place


cdef inline Inputs pair(Source z, Source u) noexcept nogil:
    cdef Inputs tiles
    tiles.z, tiles.u, tiles.v = z, u, u
    return tiles


cdef inline Inputs only(Source z) noexcept nogil:
    return pair(z, z)


cdef inline real* coefficient(Work* work, Coefficient which) noexcept nogil:
    return work.coefficients[<int>which]


cdef inline void set_rows(Work* work, Coefficient which, Py_ssize_t g, Vec values) noexcept nogil:
    """Set a coefficient for vector number g of the group's rows."""
    store(coefficient(work, which) + g * LANES, values)


cdef inline Vec row_vector(Work* work, Coefficient which, Py_ssize_t g) noexcept nogil:
    return load(coefficient(work, which) + g * LANES)


cdef inline Vec coefficient_at(
    Work* work, Coefficient which, bint along, Py_ssize_t index
) noexcept nogil:
    return Vec(coefficient(work, which)[index]) if along else load(coefficient(work, which) + index)


cdef inline Vec per_row(Work* work, Vec* partials, Py_ssize_t g, bint maximum) noexcept nogil:
    """Turn the strips' partial results into vector number g of the group's rows, once."""
    cdef Py_ssize_t strip
    if not work.tile.along:
        return partials[g]
    for strip in range(work.tile.strips, (g + 1) * LANES):
        partials[strip] = partials[work.tile.strips - 1]
    return max_each(partials + g * LANES) if maximum else sum_each(partials + g * LANES)


cdef inline Sum row_sum(Work* work, Vec* partials, Py_ssize_t g) noexcept nogil:
    return sum_of(per_row(work, partials, g, False))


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


cdef inline void max_strips(Work* work, Transform transform, void* how, Source x) noexcept nogil:
    """Fill X's buffer from x, and put its strips' maxima in work.first. These skip NaN and are
    never below the lowest finite number."""
    cdef Tile tile = work.tile
    cdef Inputs tiles = pair(main_buffer(work), x)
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
        final = is_packed(out.code, out.lane_stride)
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
