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
    real* z
    const real* u
    const real* v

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

ctypedef Vec (*Transform)(void* how, Vec x, Py_ssize_t at) noexcept nogil
# Adds the values at one position to a pair of sums, and returns the one that may be kept.
ctypedef Vec (*Term)(Inputs tiles, Py_ssize_t at, Vec shift, Pair* sums) noexcept nogil
ctypedef Vec (*Formula)(Inputs tiles, Py_ssize_t at, RowValues* row) noexcept nogil


cdef inline Inputs inputs(real* z, const real* u, const real* v) noexcept nogil:
    cdef Inputs tiles
    tiles.z, tiles.u, tiles.v = z, u, v
    return tiles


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
    Work* work, Transform transform, void* how, const real* x, Py_ssize_t x_step, double padding
) noexcept nogil:
    """Fill X's buffer from the strips of x, which are `x_step` apart, and put their maxima in
    work.first. These skip NaN and are never below the lowest finite number."""
    cdef Tile tile = work.tile
    cdef real* z = work.buffers[<int>X]
    cdef Py_ssize_t strip, at, whole, _, rest = tile.length % LANES, step = tile.step
    cdef const real* p
    cdef Vec even, odd, a, b
    for strip in range(tile.strips):
        at = strip * tile.strip_step
        p = x + (strip * x_step - at)
        even = odd = Vec(-largest())
        whole = tile.vectors
        if rest and (tile.along or strip == tile.strips - 1):
            whole = whole - 1 if tile.along else 0
        for _ in range(whole >> 1):
            a = transform(how, load(p + at), at)
            b = transform(how, load(p + at + step), at + step)
            store(z + at, a)
            store(z + at + step, b)
            even, odd = larger(a, even), larger(b, odd)
            at += 2 * step
        if whole & 1:
            a = transform(how, load(p + at), at)
            store(z + at, a)
            odd = larger(a, odd)
            at += step
        for _ in range(tile.vectors - whole):
            a = transform(how, load_first(p + at, rest, Vec(0.0)), at)
            a = select(first_lanes(rest), a, Vec(padding))
            store(z + at, a)
            even = larger(a, even)
            at += step
        work.first[strip] = larger(even, odd)


cdef inline void add_terms(
    Term term, Inputs tiles, bint keep, Py_ssize_t at, Py_ssize_t step, int n, Vec shift, Pair* sums
) noexcept nogil:
    """Loads come before stores, so that the compiler may interleave the n terms."""
    cdef Vec values[UNROLL]
    cdef int k
    for k in range(n):
        values[k] = term(tiles, at + k * step, shift, sums + (k & 1))
    for k in range(n if keep else 0):
        store(tiles.z + at + k * step, values[k])


cdef inline Pair sum_chunk(
    Work* work, Term term, Inputs tiles, bint keep, bint fetch, Py_ssize_t at, Py_ssize_t step,
    Py_ssize_t n, Vec shift,
) noexcept nogil:
    cdef Pair sums[2]
    sums[0].first = sums[0].second = sums[1].first = sums[1].second = Vec(0.0)
    while n >= UNROLL:
        if fetch:
            fetch_for(work, UNROLL)
        add_terms(term, tiles, keep, at, step, UNROLL, shift, sums)
        at, n = at + UNROLL * step, n - UNROLL
    if fetch and n:
        fetch_for(work, n)
    if n & 2:
        add_terms(term, tiles, keep, at, step, 2, shift, sums)
        at += 2 * step
    if n & 1:
        add_terms(term, tiles, keep, at, step, 1, shift, sums)
    sums[0].first, sums[0].second = sums[0].first + sums[1].first, sums[0].second + sums[1].second
    return sums[0]


cdef inline void sum_strips(
    Work* work, Term term, Inputs tiles, bint keep, bint fetch
) noexcept nogil:
    """The term's two sums go to work.first and work.second. With `keep`, its values replace z."""
    cdef Tile tile = work.tile
    cdef Py_ssize_t strip, at, left, n
    cdef Sum first, second
    cdef Pair chunk
    cdef Vec shift
    if fetch:
        aim_streams(work)
    for strip in range(tile.strips):
        shift = coefficient_at(work, SHIFT, tile.along, strip if tile.along else strip * LANES)
        at, left = strip * tile.strip_step, tile.vectors
        first = second = sum_of(Vec(0.0))
        while True:
            n = min(left, CHUNK)
            chunk = sum_chunk(work, term, tiles, keep, fetch, at, tile.step, n, shift)
            if tile.vectors <= CHUNK:
                break
            accumulate(&first, chunk.first)
            accumulate(&second, chunk.second)
            at, left = at + CHUNK * tile.step, left - CHUNK
            if left <= 0:
                chunk.first, chunk.second = total(first), total(second)
                break
        work.first[strip], work.second[strip] = chunk.first, chunk.second


cdef inline RowValues row_values(Work* work, bint along, Py_ssize_t index) noexcept nogil:
    cdef RowValues row
    row.a, row.b = coefficient_at(work, A, along, index), coefficient_at(work, B, along, index)
    row.c, row.d = coefficient_at(work, C, along, index), coefficient_at(work, D, along, index)
    row.e = coefficient_at(work, E, along, index)
    row.rescale = coefficient_at(work, RESCALE, along, index)
    row.shift = coefficient_at(work, SHIFT, along, index)
    return row


cdef inline void map_lines(
    Work* work, Formula formula, Inputs tiles, bint along, real* to, Py_ssize_t pitch,
    Py_ssize_t length,
) noexcept nogil:
    cdef Py_ssize_t line, i, at, lines = work.tile.lines, own_pitch = work.tile.pitch
    cdef Py_ssize_t whole = length & -<Py_ssize_t>LANES
    cdef RowValues row
    for line in range(lines):
        if along:
            row = row_values(work, True, line)
        at, i = line * own_pitch, 0
        while i < whole:
            if not along:
                row = row_values(work, False, i)
                prefetch(to + (line + LINES_AHEAD) * pitch + i)
            store(to + line * pitch + i, formula(tiles, at + i, &row))
            i += LANES
        if i < length:
            if not along:
                row = row_values(work, False, i)
            store_first(to + line * pitch + i, length - i, formula(tiles, at + i, &row))


cdef inline bint map_tile(Work* work, Formula formula, Inputs tiles, bint final) noexcept nogil:
    """Apply a formula. Final values go straight to OUT where its layout allows, giving True;
    otherwise they replace tiles.z."""
    cdef real* to = tiles.z
    cdef Py_ssize_t pitch = work.tile.pitch, length = work.tile.pitch
    cdef View out
    if final:
        out = view_of(work, OUT)
        final = is_packed(out.code, out.lane_stride)
    if final:
        to, pitch, length = <real*>out.data, in_reals(out.line_stride), work.tile.length
    if work.tile.along:
        map_lines(work, formula, tiles, True, to, pitch, length)
    else:
        map_lines(work, formula, tiles, False, to, pitch, length)
    return final
