# The best path: a forward pass of maxima that notes its choices, and a walk back along them.

cdef void shift_scores(
    const Model* model, Group* g, const real* step, bint is_first
) noexcept nogil:
    """Add the emissions to the message, with the maxima of the former and of the sum taken out."""
    cdef Py_ssize_t at, line = line_size(model)
    cdef Vec top = Vec(-INFINITY)
    add_shift(&g.shifted, shift_emissions(model.layout, model, g, step, is_first, g.before))
    for at from 0 <= at < line by LANES:
        store(g.before + at, load(g.before + at) + load(g.own + at))
        top = larger(top, load(g.before + at))
    top = over_states(model.layout, top, True)
    add_shift(&g.shifted, top)
    for at from 0 <= at < line by LANES:
        store(g.before + at, lesser(load(g.before + at) - top, Vec(0.0)))


cdef inline void best_in(
    Layout layout, const Model* model, Group* g, const real* emissions, Py_ssize_t start,
    Py_ssize_t steps, Py_ssize_t* ends_in
) noexcept nogil:
    cdef Py_ssize_t t, v, width = 1 if layout == SINGLE else model.width, line = width * LANES
    cdef Py_ssize_t pitch = line if layout == ACROSS else model.count
    cdef real* before = g.before
    cdef real* message = g.own
    cdef Vec held = load(message), x, top
    cdef const real* step
    cdef bint is_first, is_low
    cdef double limit = 256  # beyond which scores are shifted, to keep their differences
    for t in range(steps):
        step, is_first, top = emissions + t * pitch, start + t == 0, Vec(-INFINITY)
        for v in range(width):
            x = held if layout == SINGLE else load(message + v * LANES)
            held = x + emission(layout, model, g, step, is_first, v)
            store(before + v * LANES, held)
            top = larger(lesser(held, Vec(INFINITY)), top)
        is_low = not all_lanes(top > -limit) if layout == ACROSS else all_lanes(top < -limit)
        if is_low or not all_lanes(top < limit):
            shift_scores(model, g, step, is_first)
            held = load(before)
        if not all_lanes(g.last != <double>(start + t)):
            choose_ends(model, g, start + t, ends_in)
        held = multiply(
            layout, model, &model.forward, before, held, message, g.after + t * pitch, True
        )


cdef void choose_ends(
    const Model* model, Group* g, Py_ssize_t t, Py_ssize_t* ends_in
) noexcept nogil:
    cdef Py_ssize_t lane, i, step = LANES if model.layout == ACROSS else 1
    cdef real[16] best
    for lane in range(g.members):
        best[lane] = -INFINITY
        for i in range(model.count if g.lengths[lane] == t + 1 else 0):
            if g.before[i * step + lane] > best[lane]:
                best[lane], ends_in[lane] = g.before[i * step + lane], i
    cdef Vec found = load(best) if model.layout == ACROSS else Vec(best[0])
    g.log_z = select(g.last == <double>t, taken_out(g) + found, g.log_z)


cdef inline void walk_back(
    const uint16_t* choices, Py_ssize_t pitch, int members, Py_ssize_t state, int64_t* path,
    Py_ssize_t steps
) noexcept nogil:
    cdef Py_ssize_t t
    for t in range(steps - 1, -1, -1):
        state = (choices + t * pitch)[state * members]
        path[t] = state


cdef void best_paths(const Job* job, Group* g) noexcept nogil:
    cdef Model model = job.model
    cdef Py_ssize_t pitch = model.count * job.members, block, start, steps, lane, t, at, state
    cdef Py_ssize_t[16] ends_in
    cdef real[16] scores
    cdef uint16_t* choices = <uint16_t*>g.kept
    cdef const real* emissions
    cdef const lane_int* chosen = <lane_int*>g.after
    cdef int64_t* path
    for block in range(ceil_div(g.steps, job.block)):
        start = block * job.block
        steps = min(job.block, g.steps - start)
        emissions = read_block(job, g, start, steps)
        if model.layout == ACROSS:
            best_in(ACROSS, &model, g, emissions, start, steps, ends_in)
        elif model.layout == ALONG:
            best_in(ALONG, &model, g, emissions, start, steps, ends_in)
        else:
            best_in(SINGLE, &model, g, emissions, start, steps, ends_in)
        for at in range(steps * pitch):
            choices[start * pitch + at] = <uint16_t>chosen[at]
    finish_forward(job, g)
    store(scores, g.log_z)
    for lane in range(g.members):
        path, steps = <int64_t*>job.states + (g.first + lane) * job.steps, g.lengths[lane]
        if not scores[lane] > -INFINITY:
            steps = 0
        elif steps > job.steps:
            state = -1 if job.following == NULL else <Py_ssize_t>job.following[g.first + lane]
            steps = job.steps if state >= 0 else 0
        elif steps:
            state = path[steps - 1] = ends_in[lane]
        for t in range(steps, job.steps):
            path[t] = -1
        if model.layout == ACROSS:
            walk_back(choices + lane, pitch, LANES, state, path, min(steps, g.lengths[lane] - 1))
        else:
            walk_back(choices, pitch, 1, state, path, min(steps, g.lengths[lane] - 1))
