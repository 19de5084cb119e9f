# Lines, which hold one value per state, and their products with the transitions.

cdef enum Layout:
    ACROSS  # a vector per state, whose lanes are different sequences
    ALONG  # one sequence, whose states fill the lanes
    SINGLE  # the same in one vector, which stays in a register from step to step

# A padded (K, K) table. Only rows first[v] to stop[v] matter to vector v of a product.
cdef struct Table:
    real* values
    int* first
    int* stop

cdef struct Model:
    Layout layout
    Py_ssize_t count  # of states
    Py_ssize_t pitch  # of a table's rows
    Py_ssize_t width  # of a line, in vectors
    real* shifts  # each column's largest transition, which counts as part of the emission
    real* caps  # +inf, and -inf for padding
    Table forward  # the shifted transitions: as logarithms for paths, else their exponentials
    Table backward  # its transpose
    real* mantissas  # `forward` without underflow; see Wide
    real* powers


cdef inline Vec of_state(
    Layout layout, const real* line, Vec held, Py_ssize_t state
) noexcept nogil:
    if layout == SINGLE:
        return permute(held, integer_lanes(state))
    return load(line + state * LANES) if layout == ACROSS else Vec(line[state])


cdef inline Vec of_row(Layout layout, const real* row, Py_ssize_t v) noexcept nogil:
    """What a row of a table has for vector v of a line."""
    return Vec(row[v]) if layout == ACROSS else load(row + v * LANES)


cdef inline Vec over_states(Layout layout, Vec x, bint is_max) noexcept nogil:
    """Finish the sum or maximum of a line, whose vectors have been reduced to x."""
    cdef int level
    cdef Vec other
    for level in range(3):
        if layout != ACROSS and 1 << level < LANES:
            other = permute(x, add_bits(lane_numbers() + integer_unit(), integer_lanes(1 << level)))
            x = larger(x, other) if is_max else x + other
    return x if is_max or layout == ACROSS else permute(x, integer_lanes(0))


cdef inline Vec line_sum(Layout layout, const real* line, Py_ssize_t width) noexcept nogil:
    cdef Vec found = Vec(0.0)
    cdef Py_ssize_t v
    for v in range(width):
        found = found + load(line + v * LANES)
    return over_states(layout, found, False)


cdef inline Vec multiply_some(
    Layout layout, const Model* model, const Table* table, const real* line, Vec held, real* to,
    real* choices, Py_ssize_t v, int n, bint is_max
) noexcept nogil:
    """Write n vectors of line @ table, and return the first. Or take maxima of sums, and note
    the lowest state that gives each."""
    cdef Vec[4] found, chosen
    cdef Vec x, term
    cdef int j, first = table.first[v], stop = table.stop[v]
    cdef Py_ssize_t state
    for j in range(1, n):
        first, stop = min(first, table.first[v + j]), max(stop, table.stop[v + j])
    cdef const real* row = table.values + first * model.pitch
    x = of_state(layout, line, held, first)
    for j in range(n):
        found[j] = x + of_row(layout, row, v + j) if is_max else x * of_row(layout, row, v + j)
        chosen[j] = integer_lanes(first)
    for state in range(first + 1, stop):
        row += model.pitch
        x = of_state(layout, line, held, state)
        for j in range(n):
            if is_max:
                term = x + of_row(layout, row, v + j)
                chosen[j] = select(term > found[j], integer_lanes(state), chosen[j])
                found[j] = larger(term, found[j])
            else:
                found[j] = found[j] + x * of_row(layout, row, v + j)
    for j in range(n):
        store(to + (v + j) * LANES, found[j])
        if is_max:
            store(choices + (v + j) * LANES, chosen[j])
    return found[0]


cdef inline Vec multiply(
    Layout layout, const Model* model, const Table* table, const real* line, Vec held, real* to,
    real* choices, bint is_max
) noexcept nogil:
    cdef Py_ssize_t v = 0
    if layout == SINGLE:
        return multiply_some(layout, model, table, line, held, to, choices, 0, 1, is_max)
    while model.width - v >= 4:
        multiply_some(layout, model, table, line, held, to, choices, v, 4, is_max)
        v += 4
    if model.width - v == 3:
        multiply_some(layout, model, table, line, held, to, choices, v, 3, is_max)
    elif model.width - v == 2:
        multiply_some(layout, model, table, line, held, to, choices, v, 2, is_max)
    elif model.width - v == 1:
        multiply_some(layout, model, table, line, held, to, choices, v, 1, is_max)
    return held


# mantissa * 4**power, which has a float's digits at any magnitude. Powers are multiples of 1/2, so
# that no finite logarithm overflows, and -inf stands for 0.
cdef struct Wide:
    Vec mantissa
    Vec power

cdef extern from "math.h":
    const double LN4 "(2 * M_LN2)"


cdef inline Wide wide_exp(Vec x) noexcept nogil:
    cdef Wide w
    w.power = (x * (1 / LN4) + 0.75 * integer_unit()) - 0.75 * integer_unit()
    w.mantissa = vexp(lesser(larger(add_ln2_times(w.power, x, -2), Vec(-0.35)), Vec(0.35)), 0)
    return w


cdef inline Wide wide_of(Vec x, Vec power) noexcept nogil:
    """x * 4**power for a normal x, with a mantissa in [1, 2)."""
    cdef Wide w
    cdef Vec field = add_bits(shift_bits(x, -<int>FRACTION_BITS), Vec(0.5 * integer_unit()))
    w.power = power + (field - 0.5 * (integer_unit() + exponent_bias()))
    w.mantissa = add_bits(subtract_bits(x, and_bits(x, Vec(INFINITY))), Vec(1.0))
    return w


cdef inline Vec four_to(Vec power) noexcept nogil:
    """0 for NaN, and where it underflows."""
    power = larger(power, Vec(-0.5 * exponent_bias()))
    return shift_bits(power + (0.75 * integer_unit() + 0.5 * exponent_bias()), FRACTION_BITS)


cdef void find_rows(const Model* model, Table* table, const real* values, real none) noexcept nogil:
    cdef Py_ssize_t v, first, stop
    cdef bint across = model.layout == ACROSS
    for v in range(model.width):
        first, stop = 0, model.count
        while first + 1 < stop and all_lanes(
            of_row(ACROSS if across else ALONG, values + first * model.pitch, v) == none
        ):
            first += 1
        while first + 1 < stop and all_lanes(
            of_row(ACROSS if across else ALONG, values + (stop - 1) * model.pitch, v) == none
        ):
            stop -= 1
        table.first[v], table.stop[v] = first, stop


cdef void fill_tables(Model* model, bint for_paths, bint goes_back) noexcept nogil:
    """Derive everything from the transitions, which `forward` holds."""
    cdef Py_ssize_t i, j, at, count = model.count, pitch = model.pitch
    cdef real* values = model.forward.values
    cdef Vec top, x
    cdef Wide w
    for i in range(count):
        for j in range(count, pitch):  # padding stays in range if it follows a real state
            values[i * pitch + j] = values[i * pitch + count - 1]
    for j in range(pitch):
        model.caps[j] = INFINITY if j < count else -INFINITY
    for j from 0 <= j < pitch by LANES:
        top = Vec(-INFINITY)
        for i in range(count):
            top = larger(top, lesser(load(values + i * pitch + j), Vec(INFINITY)))
        store(model.shifts + j, top)
        for i in range(count):
            at = i * pitch + j
            x = select(not_finite(top), Vec(0.0), load(values + at) - top)  # the shift says it all
            if not for_paths:
                w = wide_exp(x)
                store(model.mantissas + at, w.mantissa)
                store(model.powers + at, w.power)
                x = w.mantissa * four_to(w.power)
            store(values + at, x)
    find_rows(model, &model.forward, values if for_paths else model.powers, -INFINITY)
    if goes_back and not for_paths:
        memset(model.backward.values, 0, count * pitch * sizeof(real))
        for i from 0 <= i < count by LANES:
            for j from 0 <= j < count by LANES:
                transpose_exactly(
                    values + i * pitch + j, pitch, model.backward.values + j * pitch + i, pitch,
                    min(count - i, <Py_ssize_t>LANES), min(count - j, <Py_ssize_t>LANES),
                )
        find_rows(model, &model.backward, model.backward.values, 0)
