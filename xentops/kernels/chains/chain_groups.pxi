# A group is the sequences that share a line. Its steps come and go a block at a time.

# A place within a group's walk, from which the walk can be repeated.
cdef struct Message:
    real* values  # before the step's emission
    bint is_wide  # with its powers in `exponents`

cdef struct Group:
    Py_ssize_t first  # sequence
    Py_ssize_t members
    Py_ssize_t steps  # of the longest, within this call
    const char* sources[16]
    Py_ssize_t lengths[16]
    Vec last  # each lane's last step
    Vec log_z
    Sum shifted  # what has been taken out of the messages: logarithms
    Vec scaled  # and powers of 4
    Message message
    # The thread's memory. Lines:
    real* initial
    real* own
    real* exponents
    real* states
    real* spare
    # A line per step of a block:
    real* staged  # as the arrays have them
    real* emissions
    real* before  # after the emission
    real* after  # and after the transition
    real* before_powers
    real* after_powers
    char* is_wide  # and a value per step
    real* tops
    Py_ssize_t ready  # steps whose exponentials `emissions` holds
    # A line per state:
    real* products
    real* pairs
    real* totals
    char* kept  # a message per block, or a choice per step and state


cdef inline Py_ssize_t line_size(const Model* model) noexcept nogil:
    return model.width * LANES


cdef inline real* take(char** free, Py_ssize_t n) noexcept nogil:
    cdef real* start = <real*>free[0]
    free[0] += (n * sizeof(real) + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    return start


cdef size_t lay_out(const Job* job, Group* g, char* scratch) noexcept nogil:
    """Share out a thread's memory, and return its size."""
    cdef char* free = scratch
    cdef Py_ssize_t line = line_size(&job.model), block = (job.block + 1) * line + LANES * LANES
    cdef Py_ssize_t square = job.model.count * line if job.result == MARGINALS else 0
    g.initial, g.own, g.exponents = take(&free, line), take(&free, line), take(&free, line)
    g.states, g.spare = take(&free, line), take(&free, (job.model.pitch + 1) * LANES)
    g.staged, g.emissions = take(&free, block), take(&free, block)
    g.before, g.after = take(&free, block), take(&free, block)
    g.before_powers, g.after_powers = take(&free, block), take(&free, block)
    g.is_wide, g.tops = <char*>take(&free, job.block), take(&free, job.block + LANES)
    g.products, g.pairs, g.totals = take(&free, square), take(&free, square), take(&free, square)
    g.kept = free
    if job.result == PATH:
        take(&free, (job.steps + 1) * job.model.count * job.members // 4 + line)
    elif job.result == MARGINALS:
        take(&free, ceil_div(job.steps, job.block) * (2 * line + LANES))
    return free - scratch


cdef void read_line(
    const Job* job, const Group* g, const real* rows, Py_ssize_t pitch, real* line
) noexcept nogil:
    """Read a row of values per sequence."""
    cdef Py_ssize_t lane, i, count = job.model.count
    memset(line, 0, line_size(&job.model) * sizeof(real))
    for lane in range(g.members):
        for i in range(count):
            line[i * job.members + lane] = rows[(g.first + lane) * pitch + i]


cdef void start_group(const Job* job, Group* g, Py_ssize_t number) noexcept nogil:
    cdef Py_ssize_t lane, dim, rest, v
    cdef real[16] last
    g.first, g.steps = number * job.members, 0
    g.members = min(job.members, job.sequences - g.first)
    for lane in range(g.members):
        rest, g.sources[lane] = g.first + lane, job.emissions
        for dim in range(job.batch_axes - 1, 0, -1):
            g.sources[lane] += rest % job.shape[dim] * job.strides[dim]
            rest //= job.shape[dim]
        g.sources[lane] += rest * job.strides[0]
        g.lengths[lane] = job.steps if job.lengths == NULL else job.lengths[g.first + lane]
        g.steps = max(g.steps, min(g.lengths[lane], job.steps))
    for lane in range(LANES):
        last[lane] = g.lengths[lane if lane < g.members else 0] - 1
    g.last, g.log_z = load(last), Vec(0.0)
    g.shifted, g.scaled = sum_of(Vec(0.0)), Vec(0.0)
    if job.initial != NULL:
        read_line(job, g, job.initial, job.initial_pitch, g.initial)
    for v in range(job.model.width):
        store(g.own + v * LANES, Vec(0.0 if job.result == PATH else 1.0))
        if job.initial == NULL:
            store(g.initial + v * LANES, Vec(0.0))
    g.message.values, g.message.is_wide = g.own, False


cdef const real* read_block(
    const Job* job, Group* g, Py_ssize_t start, Py_ssize_t steps
) noexcept nogil:
    """Return the block's emissions, of which a step has one value per state and member."""
    cdef Py_ssize_t count = job.model.count, n = steps * count, lane, t, present, at
    cdef Py_ssize_t step_stride = job.strides[job.batch_axes]
    cdef Py_ssize_t stride = job.strides[job.batch_axes + 1]
    cdef const char* source
    cdef real* to
    for lane in range(g.members):
        present = max(min(g.lengths[lane] - start, steps), 0)
        source, to = g.sources[lane] + start * step_stride, g.staged + lane * n
        if step_stride == count * stride:
            widen(source, job.code, stride, to, present * count)
        else:
            for t in range(present):
                widen(source + t * step_stride, job.code, stride, to + t * count, count)
        if present < steps:
            memset(to + present * count, 0, (steps - present) * count * sizeof(real))
    if job.model.layout != ACROSS:
        return g.staged
    for lane in range(g.members, LANES):
        memcpy(g.staged + lane * n, g.staged, n * sizeof(real))
    for at from 0 <= at < n by LANES:
        transpose_exactly(g.staged + at, n, g.emissions + at * LANES, LANES, LANES, LANES)
    return g.emissions


cdef inline void write_values(
    const Job* job, const real* values, char* array, Py_ssize_t at, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    if job.itemsize == sizeof(real):
        memcpy(<real*>array + at, values, n * sizeof(real))
    else:
        for i in range(n):
            (<float*>array)[at + i] = <float>values[i]


cdef void write_lines(
    const Job* job, Group* g, const real* lines, Py_ssize_t n_lines, char* array, Py_ssize_t start,
    Py_ssize_t of
) noexcept nogil:
    """Write to a packed array of shape (sequences, of, K), from line `start` on."""
    cdef Py_ssize_t count = job.model.count, n = n_lines * count, line = line_size(&job.model)
    cdef Py_ssize_t pitch = whole_vectors(n), at, lane, v
    if job.model.layout == ACROSS:
        for at from 0 <= at < n by LANES:
            transpose_exactly(lines + at * LANES, LANES, g.staged + at, pitch, LANES, LANES)
    else:
        for at in range(n_lines):
            for v from 0 <= v < line by LANES:
                store(g.staged + at * count + v, load(lines + at * line + v))
    for lane in range(g.members):
        at = ((g.first + lane) * of + start) * count
        write_values(job, g.staged + lane * pitch, array, at, n)


cdef inline Vec emission(
    Layout layout, const Model* model, const Group* g, const real* step, bint is_first, Py_ssize_t v
) noexcept nogil:
    """Vector v of a step's scores, with +inf for NaN and -inf for padding."""
    cdef Vec x = load(step + v * LANES)
    x = x + (load(g.initial + v * LANES) if is_first else of_row(layout, model.shifts, v))
    return lesser(x, Vec(INFINITY) if layout == ACROSS else load(model.caps + v * LANES))


cdef inline Vec shift_emissions(
    Layout layout, const Model* model, Group* g, const real* step, bint is_first, real* to
) noexcept nogil:
    """Write a step's scores less their maximum, and return that. If it is not finite, then the
    result is known, and any scores will do."""
    cdef Py_ssize_t v, width = 1 if layout == SINGLE else model.width
    cdef Vec top = Vec(-INFINITY), x
    for v in range(width):
        x = emission(layout, model, g, step, is_first, v)
        store(to + v * LANES, x)
        top = larger(top, x)
    top = over_states(layout, top, True)
    for v in range(width):
        store(to + v * LANES, lesser(load(to + v * LANES) - top, Vec(0.0)))
    return top


cdef inline void add_shift(Sum* shifted, Vec term) noexcept nogil:
    cdef Vec rounded = shifted.value + term
    shifted.error = shifted.error + rounding_error(shifted.value, term, rounded)
    shifted.value = rounded


cdef inline Vec taken_out(const Group* g) noexcept nogil:
    cdef Vec found = total(g.shifted) + g.scaled * LN4
    return select(g.shifted.value < INFINITY, found, Vec(NAN))


cdef void finish_forward(const Job* job, Group* g) noexcept nogil:
    """Write the scores, and what the sequences that go on hand to their next part."""
    cdef real[16] scores
    cdef Py_ssize_t v, lane, i, count = job.model.count
    cdef Vec x
    g.log_z = select(g.last < <double>job.steps, g.log_z, taken_out(g))
    store(scores, g.log_z)
    write_values(job, scores, job.scores, g.first, g.members)
    if job.leaving == NULL:
        return
    for v in range(job.model.width):
        x = load(g.message.values + v * LANES)
        if job.result != PATH:
            x = log_of(x)
        if g.message.is_wide:
            x = x + load(g.exponents + v * LANES) * LN4
        store(g.spare + v * LANES, x + of_row(job.model.layout, job.model.shifts, v))
    for lane in range(g.members):
        for i in range(count):
            job.leaving[(g.first + lane) * count + i] = g.spare[i * job.members + lane]
