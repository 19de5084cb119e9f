# The forward and backward passes over all paths.
#
# A step is a plain product while every state's message stays far above what may have underflowed
# in it. Any other step is taken with wide numbers, over only the transitions that are possible.
# The backward pass shares out probabilities in the ratios of the forward sums, and needs no checks.

cdef extern from *:
    const double USUAL_LEAST "0x1p-200"
    const double USUAL_MOST "0x1p40"
    const double SAFE_LEAST "0x1p-400"

cdef enum:
    AHEAD = 128  # steps


cdef bint rescale(const Model* model, Group* g, real* line) noexcept nogil:
    """Take a message of unusual size over into the group's own line, if it can be trusted."""
    cdef Py_ssize_t v
    cdef Vec top = Vec(0.0), power
    for v in range(model.width):
        if not all_lanes(load(line + v * LANES) > SAFE_LEAST):
            return False
        top = larger(top, load(line + v * LANES))
    power = wide_of(over_states(model.layout, top, True), Vec(0.0)).power
    g.scaled = g.scaled + power
    for v in range(model.width):
        store(g.own + v * LANES, load(line + v * LANES) * four_to(-power))
    g.message.values = g.own
    return True


cdef Py_ssize_t exponentiate_steps(
    const Model* model, Group* g, const real* emissions, Py_ssize_t t, Py_ssize_t stop
) noexcept nogil:
    """Prepare a SINGLE's steps with a step in each lane, where none is wasted. Return `stop`."""
    cdef Py_ssize_t i, count = model.count
    cdef Vec top, x
    cdef real[16 * 16] lines
    for i in range(LANES):
        store(lines + i * LANES, Vec(0.0))
    while t < stop:
        transpose_exactly(emissions + t * count, count, g.spare, LANES, LANES, LANES)
        top = Vec(-INFINITY)
        for i in range(count):
            x = lesser(load(g.spare + i * LANES) + model.shifts[i], Vec(INFINITY))
            store(lines + i * LANES, x)
            top = larger(top, x)
        for i in range(count):
            store(lines + i * LANES, vexp(lesser(load(lines + i * LANES) - top, Vec(0.0)), 0))
        store(g.tops + t, top)
        transpose_exactly(lines, LANES, g.emissions + t * LANES, LANES, LANES, LANES)
        t += LANES
    return stop


cdef inline Py_ssize_t plain_steps(
    Layout layout, const Model* model, Group* g, const real* emissions, Py_ssize_t start,
    Py_ssize_t t, Py_ssize_t steps
) noexcept nogil:
    """Go on from step t of the block, and return the first step that was not taken."""
    cdef Py_ssize_t v, width = 1 if layout == SINGLE else model.width, line = width * LANES
    cdef Py_ssize_t pitch = line if layout == ACROSS else model.count
    cdef real* message = g.message.values
    cdef real* before
    cdef real* after
    cdef Py_ssize_t ready = g.ready
    cdef Vec top, least, most, scaled = g.scaled, held = load(message)
    cdef Sum shifted = g.shifted
    while t < steps:
        before, after = g.before + t * line, g.after + t * line
        if layout == SINGLE and start + t:
            if t >= ready:
                ready = exponentiate_steps(model, g, emissions, t, min(t + AHEAD, steps))
            top, held = Vec(g.tops[t]), held * load(g.emissions + t * LANES)
            store(before, held)
        else:
            top = shift_emissions(layout, model, g, emissions + t * pitch, start + t == 0, before)
            for v in range(width):
                held = load(message + v * LANES) * vexp(load(before + v * LANES), 0)
                store(before + v * LANES, held)
        held = multiply(layout, model, &model.forward, before, held, after, NULL, False)
        least = most = held if layout == SINGLE else load(after)
        for v in range(1, width):
            least = lesser(least, load(after + v * LANES))
            most = larger(most, load(after + v * LANES))
        if all_lanes(least > USUAL_LEAST) and all_lanes(most < USUAL_MOST):
            message = after
        elif rescale(model, g, after):
            message, held = g.own, load(g.own)
        else:
            break
        add_shift(&shifted, top)
        if not all_lanes(g.last != <double>(start + t)):
            g.shifted = shifted
            note_ends(g, start + t, line_sum(layout, before, width), scaled)
        scaled = g.scaled
        t += 1
    g.shifted, g.message.values, g.ready = shifted, message, ready
    return t


cdef void note_ends(Group* g, Py_ssize_t step, Vec found, Vec power) noexcept nogil:
    """Set log_z where the paths end with a sum of found * 4**power."""
    cdef Wide w = wide_of(found, power)
    cdef Vec log_z = total(g.shifted) + (log_of(w.mantissa) + w.power * LN4)
    log_z = select(g.shifted.value < INFINITY, log_z, Vec(NAN))
    g.log_z = select(g.last == <double>step, log_z, g.log_z)


cdef inline Vec narrowed(
    Layout layout, const Model* model, const real* line, const real* powers, real* to
) noexcept nogil:
    """Write a wide line whose largest power is near 0 as plain numbers, and return their sum."""
    cdef Py_ssize_t v
    for v in range(model.width):
        store(to + v * LANES, load(line + v * LANES) * four_to(load(powers + v * LANES)))
    return line_sum(layout, to, model.width)


cdef inline void wide_step(
    Layout layout, const Model* model, Group* g, const real* emissions, Py_ssize_t start,
    Py_ssize_t t
) noexcept nogil:
    cdef Py_ssize_t v, i, at, width = 1 if layout == SINGLE else model.width, line = width * LANES
    cdef real* before = g.before + t * line
    cdef real* powers = g.before_powers + t * line
    cdef const real* step = emissions + t * (line if layout == ACROSS else model.count)
    cdef Vec peak = Vec(-INFINITY), found, power, held, held_power
    cdef Wide w, e
    cdef bint is_usual = True
    add_shift(&g.shifted, shift_emissions(layout, model, g, step, start + t == 0, before))
    for v in range(width):
        at = v * LANES
        if g.message.is_wide:
            w.mantissa, w.power = load(g.own + at), load(g.exponents + at)
        else:
            w = wide_of(load(g.message.values + at), Vec(0.0))
        e = wide_exp(load(before + at))
        held, held_power = w.mantissa * e.mantissa, w.power + e.power
        store(before + at, held)
        store(powers + at, held_power)
        peak = larger(peak, held_power)
    peak = over_states(layout, peak, True)
    if not all_lanes(magnitude(peak) < 40.0):
        g.scaled = g.scaled + peak
        for v in range(width):  # with no path left, any message will do
            held_power = lesser(load(powers + v * LANES) - peak, Vec(0.0))
            store(powers + v * LANES, held_power)
    if not all_lanes(g.last != <double>(start + t)):
        note_ends(g, start + t, narrowed(layout, model, before, powers, g.spare), g.scaled)
    for v in range(width):
        peak, found = Vec(-INFINITY), Vec(0.0)
        for i in range(model.forward.first[v], model.forward.stop[v]):
            power = of_row(layout, model.powers + i * model.pitch, v)
            peak = larger(peak, of_state(layout, powers, held_power, i) + power)
        for i in range(model.forward.first[v], model.forward.stop[v]):
            found = found + wide_term(layout, model, before, powers, held, held_power, i, v, peak)
        found = larger(found, Vec(0.25))  # only a sum of nothing is less
        store(g.after + t * line + v * LANES, found)
        store(g.after_powers + t * line + v * LANES, peak)
        w = wide_of(found, peak)
        store(g.own + v * LANES, w.mantissa)
        store(g.exponents + v * LANES, w.power)
        is_usual &= all_lanes(w.power > -100.0) and all_lanes(w.power < 19.0)
    g.message.values, g.message.is_wide, g.is_wide[t] = g.own, not is_usual, True
    if is_usual:
        narrowed(layout, model, g.own, g.exponents, g.own)


cdef inline Vec wide_term(
    Layout layout, const Model* model, const real* line, const real* powers, Vec held,
    Vec held_power, Py_ssize_t i, Py_ssize_t v, Vec peak
) noexcept nogil:
    """What state i adds to vector v of the next message, over 4**peak."""
    cdef Py_ssize_t row = i * model.pitch
    cdef Vec power = of_state(layout, powers, held_power, i) + of_row(layout, model.powers + row, v)
    cdef Vec mantissa = of_state(layout, line, held, i) * of_row(layout, model.mantissas + row, v)
    return mantissa * four_to(power - peak)


cdef inline void forward_in(
    Layout layout, const Model* model, Group* g, const real* emissions, Py_ssize_t start,
    Py_ssize_t steps
) noexcept nogil:
    cdef Py_ssize_t t = 0
    while t < steps:
        if not g.message.is_wide:
            t = plain_steps(layout, model, g, emissions, start, t, steps)
        if t < steps:
            wide_step(layout, model, g, emissions, start, t)
            t += 1


cdef void forward_block(
    const Job* job, Group* g, Py_ssize_t start, Py_ssize_t steps
) noexcept nogil:
    cdef const real* emissions = read_block(job, g, start, steps)
    cdef Model model = job.model  # a copy, which no store can change
    memset(g.is_wide, 0, steps)
    g.ready = 0
    if model.layout == ACROSS:
        forward_in(ACROSS, &model, g, emissions, start, steps)
    elif model.layout == ALONG:
        forward_in(ALONG, &model, g, emissions, start, steps)
    else:
        forward_in(SINGLE, &model, g, emissions, start, steps)
    if g.message.values != g.own:
        copy_reals(g.message.values, g.own, line_size(&model))
        g.message.values = g.own


cdef inline void wide_step_back(
    Layout layout, const Model* model, Group* g, Py_ssize_t t, const real* later, real* states
) noexcept nogil:
    cdef Py_ssize_t v, i, width = 1 if layout == SINGLE else model.width, line = width * LANES
    cdef const real* before = g.before + t * line
    cdef const real* powers = g.before_powers + t * line
    cdef real* shares = states if layout == ACROSS else g.spare  # a vector per state
    cdef real* pair
    cdef Vec ratio, peak, share
    for i in range(model.count if layout == ACROSS else model.pitch):
        store(shares + i * LANES, Vec(0.0))
    for v in range(width):
        ratio = load(later + v * LANES) * (Vec(1.0) / load(g.after + t * line + v * LANES))
        peak = load(g.after_powers + t * line + v * LANES)
        store(g.after + t * line + v * LANES, Vec(0.0))
        for i in range(model.forward.first[v], model.forward.stop[v]):
            share = wide_term(layout, model, before, powers, load(before), load(powers), i, v, peak)
            share, pair = share * ratio, g.pairs + i * line + v * LANES
            store(pair, load(pair) + share)
            store(shares + i * LANES, load(shares + i * LANES) + share)
    if layout != ACROSS:
        for v in range(width):
            store(states + v * LANES, sum_each(<Vec*>shares + v * LANES))


cdef inline void add_products(
    Layout layout, const Model* model, Group* g, Py_ssize_t steps, Py_ssize_t i, int rows,
    Py_ssize_t v, int n
) noexcept nogil:
    """Add up before[i] * ratio[j] over the block, for some rows i and n vectors of j."""
    cdef Py_ssize_t t, line = line_size(model)
    cdef Vec[8] found
    cdef Vec x
    cdef int row, j
    cdef const real* ratios = g.after + v * LANES
    cdef real* to
    for j in range(rows * n):
        found[j] = Vec(0.0)
    for t in range(steps):
        for row in range(rows):
            x = of_state(layout, g.before + t * line, x, i + row)
            for j in range(n):
                found[row * n + j] = found[row * n + j] + x * load(ratios + t * line + j * LANES)
    for row in range(rows):
        for j in range(n):
            to = g.products + (i + row) * line + (v + j) * LANES
            store(to, load(to) + found[row * n + j])


cdef inline void add_rows(
    Layout layout, const Model* model, Group* g, Py_ssize_t steps, Py_ssize_t i, int rows
) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(0, model.width - 1, 2):
        add_products(layout, model, g, steps, i, rows, v, 2)
    if model.width % 2:
        add_products(layout, model, g, steps, i, rows, model.width - 1, 1)


cdef inline void backward_in(
    Layout layout, const Model* model, Group* g, Py_ssize_t start, Py_ssize_t steps
) noexcept nogil:
    """Put the marginals in `emissions`, given those of the next step in `states`."""
    cdef Py_ssize_t t, v, i, width = 1 if layout == SINGLE else model.width, line = width * LANES
    cdef const real* later = g.states
    cdef real* states
    cdef real* before
    cdef real* after
    cdef Vec held = load(later), x, found
    cdef Mask ends
    cdef bint any_plain = False
    for t in range(steps - 1, -1, -1):
        states, before, after = g.emissions + t * line, g.before + t * line, g.after + t * line
        if g.is_wide[t]:
            wide_step_back(layout, model, g, t, later, states)
            held = load(states)
        else:
            any_plain = True
            for v in range(width):  # the division does not wait for the step before
                x = held if layout == SINGLE else load(later + v * LANES)
                held = x * (Vec(1.0) / load(after + v * LANES))
                store(after + v * LANES, held)
            held = multiply(layout, model, &model.backward, after, held, states, NULL, False)
            for v in range(width):
                x = held if layout == SINGLE else load(states + v * LANES)
                held = x * load(before + v * LANES)
                store(states + v * LANES, held)
        if not all_lanes(g.last != <double>(start + t)):
            ends = g.last == <double>(start + t)
            if g.is_wide[t]:
                narrowed(layout, model, before, g.before_powers + t * line, g.spare)
                before = g.spare
            found = line_sum(layout, before, width)
            for v in range(width):
                held = select(ends, load(before + v * LANES) / found, load(states + v * LANES))
                store(states + v * LANES, held)
        later = states
    found = larger(line_sum(layout, later, width), Vec(0.5))  # 1 but for rounding, or else 0
    for v in range(width):
        store(g.states + v * LANES, load(later + v * LANES) / found)
    if any_plain:
        for i in range(0, model.count - 3, 4):
            add_rows(ACROSS if layout == ACROSS else ALONG, model, g, steps, i, 4)
        if model.count & 2:
            add_rows(ACROSS if layout == ACROSS else ALONG, model, g, steps, model.count & -4, 2)
        if model.count & 1:
            add_rows(ACROSS if layout == ACROSS else ALONG, model, g, steps, model.count - 1, 1)


cdef void backward_block(
    const Job* job, Group* g, Py_ssize_t start, Py_ssize_t steps, Vec weight
) noexcept nogil:
    cdef Model model = job.model
    cdef Py_ssize_t at
    if model.layout == ACROSS:
        backward_in(ACROSS, &model, g, start, steps)
    elif model.layout == ALONG:
        backward_in(ALONG, &model, g, start, steps)
    else:
        backward_in(SINGLE, &model, g, start, steps)
    if not all_lanes(weight == 1.0):
        for at from 0 <= at < steps * line_size(&model) by LANES:
            store(g.emissions + at, strong_product(load(g.emissions + at), weight))
    write_lines(job, g, g.emissions, steps, job.states, start, job.steps)


cdef void write_messages(
    const Job* job, Group* g, Py_ssize_t start, Py_ssize_t steps
) noexcept nogil:
    cdef Py_ssize_t t, at, line = line_size(&job.model)
    cdef Vec x
    for t in range(steps):
        for at from t * line <= at < (t + 1) * line by LANES:
            x = log_of(load(g.before + at))
            if g.is_wide[t]:
                x = x + load(g.before_powers + at) * LN4
            store(g.emissions + at, select(g.last < <double>(start + t), Vec(-INFINITY), x))
    write_lines(job, g, g.emissions, steps, job.states, start, job.steps)


cdef void keep_message(const Job* job, Group* g, Py_ssize_t block, bint restores) noexcept nogil:
    cdef Py_ssize_t line = line_size(&job.model)
    cdef real* kept = <real*>g.kept + block * (2 * line + LANES)
    if restores:
        copy_reals(kept, g.own, line)
        copy_reals(kept + line, g.exponents, line)
        g.message.is_wide = kept[2 * line] != 0
    else:
        copy_reals(g.own, kept, line)
        copy_reals(g.exponents, kept + line, line)
        kept[2 * line] = g.message.is_wide


cdef void sum_paths(const Job* job, Group* g) noexcept nogil:
    """Only a message per block is kept, so the backward pass repeats all blocks but the last."""
    cdef Py_ssize_t blocks = ceil_div(g.steps, job.block), block, start, steps
    cdef Py_ssize_t count = job.model.count, line = line_size(&job.model), i, v, at
    for block in range(blocks):
        start = block * job.block
        if job.result == MARGINALS and blocks > 1:
            keep_message(job, g, block, False)
        forward_block(job, g, start, min(job.block, g.steps - start))
        if job.result == MESSAGES:
            write_messages(job, g, start, min(job.block, g.steps - start))
    finish_forward(job, g)
    if job.result != MARGINALS:
        return

    cdef Vec weight = Vec(1.0), x
    if job.upstream != NULL:
        weight = load_first(job.upstream + g.first, g.members, Vec(0.0))
        weight = weight if job.model.layout == ACROSS else Vec(job.upstream[g.first])
    weight = strong_product(weight, select(g.log_z == -INFINITY, Vec(0.0), g.log_z * 0.0 + 1.0))
    memset(g.products, 0, count * line * sizeof(real))
    memset(g.pairs, 0, count * line * sizeof(real))
    memset(g.states, 0, line * sizeof(real))
    if job.following != NULL:
        read_line(job, g, job.following, count, g.states)
    for block in range(blocks - 1, -1, -1):
        start = block * job.block
        steps = min(job.block, g.steps - start)
        if block < blocks - 1:
            keep_message(job, g, block, True)
            forward_block(job, g, start, steps)
        backward_block(job, g, start, steps, weight)
    for i in range(g.members if g.steps < job.steps else 0):
        at = ((g.first + i) * job.steps + g.steps) * count
        memset(job.states + at * job.itemsize, 0, (job.steps - g.steps) * count * job.itemsize)
    for i in range(count):
        for v in range(job.model.width):
            at = i * line + v * LANES
            x = of_row(job.model.layout, job.model.forward.values + i * job.model.pitch, v)
            x = strong_product(load(g.pairs + at) + load(g.products + at) * x, weight)
            store(g.pairs + at, x)
            if job.upstream != NULL:
                store(g.totals + at, load(g.totals + at) + x)
    if job.upstream == NULL:
        for i from 0 <= i < count by job.block:
            write_lines(job, g, g.pairs + i * line, min(job.block, count - i), job.pairs, i, count)
