# The three loops over a tile: maximum per row, sums per row, and a formula per value.
# Each serves both tilings, and takes its arithmetic as an inline function.

cdef enum:
    CHUNK = 16  # terms added plainly, in two sums, before they enter a compensated one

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


cdef inline void max_strips(
    Work* work, Transform transform, void* how, Source x, double padding
) noexcept nogil:
    """Fill X's buffer from x, and put its strips' maxima in work.first. These skip NaN and are
    never below the lowest finite number."""
    cdef Tile tile = work.tile
    cdef Source z = main_buffer(work)
    cdef Py_ssize_t strip, i, whole, rest = tile.length % LANES
    cdef Vec even, odd, a, b
    for strip in range(tile.strips):
        even = odd = Vec(-largest())
        whole = tile.vectors
        if rest and (tile.along or strip == tile.strips - 1):
            whole = whole - 1 if tile.along else 0
        for i in range(0, whole - 1, 2):
            a = transform(how, read(x, place(strip, i)), place(strip, i))
            b = transform(how, read(x, place(strip, i + 1)), place(strip, i + 1))
            store(vector_in(z, place(strip, i)), a)
            store(vector_in(z, place(strip, i + 1)), b)
            even, odd = larger(a, even), larger(b, odd)
        if whole & 1:
            a = transform(how, read(x, place(strip, whole - 1)), place(strip, whole - 1))
            store(vector_in(z, place(strip, whole - 1)), a)
            odd = larger(a, odd)
        for i in range(whole, tile.vectors):
            a = transform(how, read(x, last_place(strip, i, rest)), last_place(strip, i, rest))
            a = select(first_lanes(rest), a, Vec(padding))
            store(vector_in(z, place(strip, i)), a)
            even = larger(a, even)
        work.first[strip] = larger(even, odd)


cdef inline void add_terms(
    Term term, Inputs tiles, int options, Py_ssize_t strip, Py_ssize_t i, int n, Vec shift,
    Pair* sums,
) noexcept nogil:
    """Loads come before stores, so that the compiler may interleave the n terms."""
    cdef Vec values[UNROLL]
    cdef int k
    for k in range(n):
        values[k] = term(tiles, place(strip, i + k), shift, sums + (k & 1))
    for k in range(n if options & KEEP else 0):
        store(vector_in(tiles.z, place(strip, i + k)), values[k])


cdef inline Pair sum_chunk(
    Work* work, Term term, Inputs tiles, int options, Py_ssize_t strip, Py_ssize_t i, Py_ssize_t n,
    Vec shift,
) noexcept nogil:
    cdef Pair sums[2]
    sums[0].first = sums[0].second = sums[1].first = sums[1].second = Vec(0.0)
    while n >= UNROLL:
        if options & FETCH:
            fetch_for(work, UNROLL)
        add_terms(term, tiles, options, strip, i, UNROLL, shift, sums)
        i, n = i + UNROLL, n - UNROLL
    if options & FETCH and n:
        fetch_for(work, n)
    if n & 2:
        add_terms(term, tiles, options, strip, i, 2, shift, sums)
        i += 2
    if n & 1:
        add_terms(term, tiles, options, strip, i, 1, shift, sums)
    sums[0].first, sums[0].second = sums[0].first + sums[1].first, sums[0].second + sums[1].second
    return sums[0]


cdef inline void sum_strips(Work* work, Term term, Inputs tiles, int options) noexcept nogil:
    """The term's two sums go to work.first and work.second."""
    cdef Tile tile = work.tile
    cdef Py_ssize_t rest = tile.length % LANES if options & UNPADDED and tile.along else 0
    cdef Py_ssize_t strip, i, whole = tile.vectors - (rest != 0)
    cdef Sum first, second
    cdef Pair chunk
    cdef Vec shift
    if options & FETCH:
        aim_streams(work, True)
    for strip in range(tile.strips):
        shift = coefficient_at(work, SHIFT, tile.along, strip if tile.along else strip * LANES)
        first = second = sum_of(Vec(0.0))
        i = 0
        while True:
            chunk = sum_chunk(work, term, tiles, options, strip, i, min(whole - i, CHUNK), shift)
            if whole <= CHUNK:
                break
            accumulate(&first, chunk.first)
            accumulate(&second, chunk.second)
            i += CHUNK
            if i >= whole:
                chunk.first, chunk.second = total(first), total(second)
                break
        if rest:
            term(tiles, last_place(strip, whole, rest), shift, &chunk)
        work.first[strip], work.second[strip] = chunk.first, chunk.second


cdef inline RowValues row_values(Work* work, bint along, Py_ssize_t index) noexcept nogil:
    cdef RowValues row
    row.a, row.b = coefficient_at(work, A, along, index), coefficient_at(work, B, along, index)
    row.c, row.d = coefficient_at(work, C, along, index), coefficient_at(work, D, along, index)
    row.e = coefficient_at(work, E, along, index)
    row.rescale = coefficient_at(work, RESCALE, along, index)
    row.shift = coefficient_at(work, SHIFT, along, index)
    return row


cdef inline Vec formula_at(
    Work* work, Formula formula, Inputs tiles, bint along, Py_ssize_t line, Py_ssize_t i,
    bint last, RowValues* row,
) noexcept nogil:
    """Evaluate vector i of a line."""
    cdef Place at = place(line, i) if along else place(i, line)
    if last:
        at = last_place(at.strip, at.vector, work.tile.length % LANES)
    if not along:
        row[0] = row_values(work, False, i * LANES)
    return formula(tiles, at, row)


cdef inline void map_lines(
    Work* work, Formula formula, Inputs tiles, bint fetch, bint along, real* to, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t line, i, lines = work.tile.lines
    cdef Py_ssize_t whole = work.tile.length // LANES, rest = work.tile.length % LANES
    cdef RowValues row
    cdef Vec a, b
    for line in range(lines):
        if along:
            row = row_values(work, True, line)
        for i in range(0, whole - 1, 2):
            if fetch and i % UNROLL == 0:
                fetch_for(work, min(whole - i, UNROLL))
            a = formula_at(work, formula, tiles, along, line, i, False, &row)
            b = formula_at(work, formula, tiles, along, line, i + 1, False, &row)
            if not along:
                prefetch(to + LINES_AHEAD * pitch + i * LANES)
                prefetch(to + LINES_AHEAD * pitch + (i + 1) * LANES)
            store(to + i * LANES, a)
            store(to + (i + 1) * LANES, b)
        if whole & 1:
            a = formula_at(work, formula, tiles, along, line, whole - 1, False, &row)
            store(to + (whole - 1) * LANES, a)
        if rest:
            a = formula_at(work, formula, tiles, along, line, whole, True, &row)
            store_first(to + whole * LANES, rest, a)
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
