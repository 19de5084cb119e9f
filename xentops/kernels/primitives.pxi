# The three loops over a tile: maximum per row, sums per row, and a formula per value.
# Each serves both tilings. The last two take their arithmetic as an inline function.

cdef enum:
    CHUNK = 8  # terms added plainly before they enter a compensated sum

cdef enum Coefficient:
    A
    B
    C
    D
    E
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
    Vec shift

# Adds the values at one position to a pair of sums.
ctypedef void (*Term)(Inputs tiles, Py_ssize_t at, Vec shift, Pair* sums) noexcept nogil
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


cdef void max_strips(Work* work, const real* z) noexcept nogil:
    """Maxima go to work.first. They skip NaN and are never below the lowest finite number."""
    cdef Tile tile = work.tile
    cdef Py_ssize_t strip, _, step = tile.step
    cdef const real* p
    cdef Vec a, b, c, d
    for strip in range(tile.strips):
        p = z + strip * tile.strip_step
        a = Vec(-largest())
        b, c, d = a, a, a
        for _ in range(tile.vectors >> 2):
            a, b = larger(load(p), a), larger(load(p + step), b)
            c, d = larger(load(p + 2 * step), c), larger(load(p + 3 * step), d)
            p += 4 * step
        for _ in range(tile.vectors & 3):
            a = larger(load(p), a)
            p += step
        work.first[strip] = larger(larger(a, b), larger(c, d))


# Memory to fetch while the arithmetic runs, one cache line per vector.
cdef struct Ahead:
    const char* data
    Py_ssize_t strip_step
    Py_ssize_t step


cdef inline Ahead look_ahead(const Work* work, Slot slot, bint next_tile) noexcept nogil:
    """The next tile's address is a guess, which is wrong only where an axis ends."""
    cdef const Operand* operand = &work.plan.operands[<int>slot]
    cdef Ahead ahead
    ahead.data, ahead.strip_step, ahead.step = <const char*>work, 0, 0
    if operand.data == NULL or not (next_tile or work.writing):
        return ahead
    cdef bint rows_apart = llabs(operand.class_stride) < llabs(operand.row_stride)
    ahead.data = work.pointers[<int>slot]
    if next_tile and work.first_class + work.tile.classes < work.plan.classes.length:
        ahead.data += work.tile.classes * operand.class_stride
    elif next_tile:
        ahead.data += work.tile.rows * operand.row_stride - work.first_class * operand.class_stride
    ahead.strip_step = operand.row_stride * (1 if work.tile.along and rows_apart else <int>LANES)
    ahead.step = operand.class_stride * (<int>LANES if work.tile.along or rows_apart else 1)
    return ahead


cdef inline void sum_strips(Work* work, Term term, Inputs tiles, bint fetch) noexcept nogil:
    """The term's two sums go to work.first and work.second."""
    cdef Tile tile = work.tile
    cdef Ahead x = look_ahead(work, X, True), out = look_ahead(work, OUT, False)
    cdef Ahead partner = look_ahead(work, PARTNER if has(work.plan, PARTNER) else BIAS, True)
    cdef Py_ssize_t strip, at, i, done
    cdef Sum first, second
    cdef Pair chunk
    cdef Vec shift
    for strip in range(tile.strips):
        shift = coefficient_at(work, SHIFT, tile.along, strip if tile.along else strip * LANES)
        first = second = sum_of(Vec(0.0))
        at, done = strip * tile.strip_step, 0
        while True:
            chunk.first = chunk.second = Vec(0.0)
            for i in range(done, min(done + CHUNK, tile.vectors)):
                if fetch:
                    prefetch(x.data + strip * x.strip_step + i * x.step)
                    prefetch(out.data + strip * out.strip_step + i * out.step)
                    prefetch(partner.data + strip * partner.strip_step + i * partner.step)
                term(tiles, at, shift, &chunk)
                at += tile.step
            if tile.vectors <= CHUNK:
                break
            accumulate(&first, chunk.first)
            accumulate(&second, chunk.second)
            done += CHUNK
            if done >= tile.vectors:
                chunk.first, chunk.second = total(first), total(second)
                break
        work.first[strip], work.second[strip] = chunk.first, chunk.second


cdef inline RowValues row_values(Work* work, bint along, Py_ssize_t index) noexcept nogil:
    cdef RowValues row
    row.a, row.b = coefficient_at(work, A, along, index), coefficient_at(work, B, along, index)
    row.c, row.d = coefficient_at(work, C, along, index), coefficient_at(work, D, along, index)
    row.e = coefficient_at(work, E, along, index)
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
