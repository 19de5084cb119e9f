# Reduce a tile's lines into a table with a line per group, and spread a table over a tile.
# Buffers and tables have a spare vector at their end.

# What the next tile needs from memory, and by how many bytes a step in this one advances that.
cdef struct Stream:
    const char* at
    Py_ssize_t pace

cdef enum:
    STREAMS = 4

# How a tile's lines map to a table's.
cdef struct Grouping:
    Py_ssize_t lines
    Py_ssize_t pitch  # of the tile, and of the table unless they are scattered
    Py_ssize_t runs  # of lines that belong to the table's lines in turn, or 0 if they are scattered
    const int32_t* starts  # of the runs; LANES + 1 copies of the tile's end follow
    const lane_int* numbers  # each line's run if all are short, after LANES times -1; else NULL
    real* spare  # a buffer
    const int64_t* ids  # of scattered lines
    const Stream* ahead  # in steps of a scattered line
    Py_ssize_t step  # the table's pitch for scattered lines
    int64_t low  # the id of the table's first line, or minus the line of the first run

cdef enum:
    # A load may wait for the addresses of the stores before it, so this many ids are read first.
    AT_ONCE = 8

ctypedef fused summand:
    real
    Vec


cdef inline void fetch(const Stream* streams, Py_ssize_t steps) noexcept nogil:
    cdef int i
    for i in range(STREAMS):
        prefetch(streams[i].at + steps * streams[i].pace)


cdef inline void add_exactly(summand* value, summand* error, summand term) noexcept nogil:
    """Kahan's sum, which unlike `accumulate` holds for millions of terms in one lane."""
    cdef summand change = term + error[0], rounded = value[0] + change
    cdef summand lost = change - (rounded - value[0])
    value[0] = rounded
    if summand is Vec:
        error[0] = select(not_finite(lost), Vec(0.0), lost)
    else:
        error[0] = lost if fabs(lost) < INFINITY else 0


cdef inline void fold(real* table, real* errors, Py_ssize_t at, Vec term) noexcept nogil:
    """Take a vector into a table of sums or, without `errors`, of maxima that ignore NaN."""
    cdef Vec error, value = load(table + at)
    if errors == NULL:
        value = larger(term, value)
    else:
        error = load(errors + at)
        add_exactly(&value, &error, term)
        store(errors + at, error)
    store(table + at, value)


cdef inline Vec neutral(bint adding) noexcept nogil:
    return Vec(0.0 if adding else -INFINITY)


cdef inline Vec reduce_vectors(
    const real* values, Py_ssize_t n, Py_ssize_t step, Vec first, bint adding
) noexcept nogil:
    cdef Sum s = sum_of(first)
    cdef Py_ssize_t i
    for i in range(n):
        if adding:
            accumulate(&s, load(values + i * step))
        else:
            s.value = larger(load(values + i * step), s.value)
    return total(s) if adding else s.value


cdef inline Vec reduce_run(const real* values, Py_ssize_t n, bint adding) noexcept nogil:
    """Reduce n values to a vector."""
    cdef Py_ssize_t whole = n // LANES
    cdef Vec last = select(first_lanes(n % LANES), load(values + whole * LANES), neutral(adding))
    return reduce_vectors(values, whole, LANES, last, adding)


cdef inline Vec lanes_from(Vec positions) noexcept nogil:
    """Turn whole numbers into an order for `permute`."""
    return positions + 1.5 * integer_unit()


cdef inline Vec combine(Mask same, Vec value, Vec earlier, bint adding) noexcept nogil:
    if adding:
        return add_where(same, value, earlier)
    return select(same, larger(earlier, value), value)


cdef inline void reduce_short_runs(
    Grouping by, const real* values, real* table, bint adding
) noexcept nogil:
    """Scan within the runs and take their ends. No branch depends on a run's length."""
    cdef const real* numbers = <const real*>by.numbers
    cdef Vec value, own, earlier, last = Vec(0.0)
    cdef Mask same
    cdef Py_ssize_t i, at
    cdef int level, step
    for i in range(ceil_div(by.lines, LANES)):
        at = i * LANES
        value, own = load(values + at), load(numbers + at)
        for level in range(4):
            step = 1 << level
            if step < LANES:
                same = ~(integer_below(load(numbers + at - step), own) | first_lanes(step))
                earlier = permute(value, lanes_from(lane_numbers() - step))
                value = combine(same, value, earlier, adding)
        value = combine(~integer_below(integer_lanes(by.numbers[at - 1]), own), value, last, adding)
        last = permute(value, integer_lanes(LANES - 1))
        store(by.spare + at, value if adding else larger(Vec(-largest()), value))
    store(table + by.runs, Vec(1.0))
    for i in range(by.runs):
        table[i] = by.spare[by.starts[i + 1] - 1]


cdef inline void scatter(
    Grouping by, Py_ssize_t first, int n, const real* values, real* table, real* errors, bint adding
) noexcept nogil:
    cdef Py_ssize_t[AT_ONCE] places
    cdef real value
    cdef Py_ssize_t i, j
    cdef Vec term
    for i in range(n):
        places[i] = by.ids[first + i] - by.low
    fetch(by.ahead, first)
    if by.pitch > 1:
        for j in range(by.step // LANES):  # the next line's start goes into the table's padding
            for i in range(n):
                term = load(values + (first + i) * by.pitch + j * LANES)
                fold(table, errors, places[i] * by.step + j * LANES, term)
        return
    for i in range(n):
        value = values[first + i]
        if adding:
            add_exactly(table + places[i], errors + places[i], value)
        else:
            table[places[i]] = value if value > table[places[i]] else table[places[i]]


cdef inline void reduce_lines(
    Grouping by, const real* values, real* table, real* errors, bint adding
) noexcept nogil:
    cdef Vec[LANES] runs
    cdef const int32_t* starts
    cdef Vec run
    cdef Py_ssize_t i, j, at, n
    if by.pitch > 1 and by.runs:
        for i in range(by.runs):
            for j in range(by.pitch // LANES):
                at, n = by.starts[i] * by.pitch + j * LANES, by.starts[i + 1] - by.starts[i]
                run = reduce_vectors(values + at, n, by.pitch, neutral(adding), adding)
                fold(table, errors, i * by.pitch + j * LANES, run)
    elif by.numbers != NULL:
        reduce_short_runs(by, values, table, adding)
    elif by.runs:
        for i in range(ceil_div(by.runs, LANES)):
            starts = by.starts + i * LANES
            for j in range(LANES):
                runs[j] = reduce_run(values + starts[j], starts[j + 1] - starts[j], adding)
            fold(table, errors, i * LANES - by.low, sum_each(runs) if adding else max_each(runs))
    else:
        for i in range(by.lines // AT_ONCE):
            scatter(by, i * AT_ONCE, AT_ONCE, values, table, errors, adding)
        for i in range(by.lines // AT_ONCE * AT_ONCE, by.lines):
            scatter(by, i, 1, values, table, errors, adding)


cdef void reduce_maxima(Grouping by, const real* values, real* table) noexcept nogil:
    reduce_lines(by, values, table, NULL, False)


cdef void reduce_sums(Grouping by, const real* values, real* table, real* errors) noexcept nogil:
    if errors != NULL:
        reduce_lines(by, values, table, errors, True)


cdef inline void gather(
    Grouping by, Py_ssize_t first, int n, const real* table, real* values
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef const real* line
    fetch(by.ahead, first)
    for i in range(n if by.pitch == 1 else 0):
        values[first + i] = table[(by.ids[first + i] - by.low) * by.step]
    for i in range(n if by.pitch > 1 else 0):  # each overwrites what the last put beyond its end
        line = table + (by.ids[first + i] - by.low) * by.step
        store(values + (first + i) * by.pitch, load(line))
        for j in range(1, by.step // LANES):
            store(values + (first + i) * by.pitch + j * LANES, load(line + j * LANES))


cdef void spread(Grouping by, const real* table, real* values) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef Vec order
    if by.pitch > 1 and by.runs:
        for i in range(by.runs):
            for j in range(by.starts[i], by.starts[i + 1]):
                copy_reals(table + i * by.pitch, values + j * by.pitch, by.pitch)
    elif by.numbers != NULL:
        for i in range(ceil_div(by.lines, LANES)):
            j = by.numbers[i * LANES]
            order = subtract_bits(load(<const real*>by.numbers + i * LANES), integer_lanes(j))
            store(values + i * LANES, permute(load(table + j), order))
    elif by.runs:
        for i in range(by.runs):
            fill(values + by.starts[i], by.starts[i + 1] - by.starts[i], Vec(table[i - by.low]))
    else:
        store(values + by.lines * by.pitch, Vec(0.0))
        for i in range(by.lines // AT_ONCE):
            gather(by, i * AT_ONCE, AT_ONCE, table, values)
        for i in range(by.lines // AT_ONCE * AT_ONCE, by.lines):
            gather(by, i, 1, table, values)


cdef inline Py_ssize_t number_lines(
    const int64_t* ids, Py_ssize_t first, int n, Py_ssize_t run, lane_int* numbers, int32_t* starts
) noexcept nogil:
    """Go on from `run` for n lines, and return the last one's."""
    cdef int64_t[AT_ONCE + 1] own
    cdef int i
    for i in range(n + 1):
        own[i] = ids[first - 1 + i]
    for i in range(n):
        starts[run + 1] = first + i
        run += own[i + 1] != own[i]
        numbers[first + i] = run
    return run


cdef void find_runs(
    Grouping* by, const int64_t* ids, Py_ssize_t n, int32_t* starts, lane_int* numbers
) noexcept nogil:
    """Find the runs of n sorted ids."""
    cdef Py_ssize_t i, stop, start = 1, run = 0
    cdef int32_t longest = 0
    store(<real*>numbers - LANES, integer_lanes(-1))
    starts[0] = numbers[0] = 0
    while start < n:
        stop = min(start + 16, n)
        if ids[min(start + 32, n) - 1] == ids[start - 1]:  # far ahead, to be predictable
            fill(<real*>numbers + start, 16, integer_lanes(run))
        elif stop - start == 16:
            run = number_lines(ids, start, AT_ONCE, run, numbers, starts)
            run = number_lines(ids, start + AT_ONCE, AT_ONCE, run, numbers, starts)
        else:
            for i in range(start, stop):
                run = number_lines(ids, i, 1, run, numbers, starts)
        start = stop
    by.runs, starts[run + 1] = run + 1, n
    for i in range(run + 1):
        longest = max(longest, starts[i + 1] - starts[i])
    # The scan's sums are not compensated, so a run may only span a few vectors.
    by.numbers = NULL
    if run and longest <= 10 * LANES and n <= 4 * LANES * (run + 1):
        by.numbers = numbers
