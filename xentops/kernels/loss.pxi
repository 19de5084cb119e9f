# Cross-entropy and its gradient.
#
# Let t be the targets times the class weights, U their sum, m the row's maximum, e = exp(z - m)
# and S = sum(e) = 1 + rest. Then
#
#     loss = sum(t * (m - z)) + U * log1p(rest)                 no term is negative
#     dloss / dz = U * e / S - t = ((U * e - t) - t * rest) / S
#
# The second form is exact where it matters: a confident, correct winner gets -t * rest / S.
# The targets are (1 - s) times the labels plus s / n on each of the n classes inside `where`; each
# part has its own sums. A z-loss k * lse**2 adds 2 * k * lse to the gradient's U.

cdef struct LossJob:
    Job job
    double smoothing
    double z_loss
    bint ignoring
    int64_t ignore_index
    bint class_weighted  # without, CLASS_WEIGHT may be bound to a constant 1
    double weight_scale  # a power of two that brings the weights into the range of `real`
    double grad_factor
    double* totals  # per group

cdef real ONE = 1


cdef inline int64_t label_of(const char* labels, Py_ssize_t stride, Py_ssize_t row) noexcept nogil:
    return (<const int64_t*>(labels + row * stride))[0]


cdef void multiply_tile(const Work* work, real* to, const real* a, const real* b) noexcept nogil:
    """to = a * b, and 0 where b is."""
    cdef Py_ssize_t i
    for i in range(work.tile.lines * work.tile.pitch // LANES):
        store(to + i * LANES, times_unless_zero(load(b + i * LANES), load(a + i * LANES)))


cdef const real* dense_targets(LossJob* loss, Work* work) noexcept nogil:
    """The dense labels times the class weights; NULL for index labels."""
    if not (loss.class_weighted and has(work.plan, PARTNER)):
        return read_tile(work, PARTNER)
    cdef real* labels = load_tile(work, PARTNER, 0.0)
    multiply_tile(work, labels, labels, read_tile(work, CLASS_WEIGHT))
    return labels


cdef const real* smoothing_targets(LossJob* loss, Work* work) noexcept nogil:
    """The class weights inside `where`; NULL without smoothing."""
    if loss.smoothing == 0:
        return NULL
    cdef const real* weights = read_tile(work, CLASS_WEIGHT)
    if not has(work.plan, WHERE):
        return weights
    multiply_tile(work, work.buffers[<int>SMOOTHING], weights, read_tile(work, WHERE))
    return work.buffers[<int>SMOOTHING]


cdef inline void target_term(Inputs tiles, Py_ssize_t at, Vec shift, Pair* sums) noexcept nogil:
    cdef Vec t = load(tiles.u + at)
    sums.first = sums.first + t
    sums.second = add_where(t != 0.0, sums.second, t * (shift - load(tiles.z + at)))


cdef void measure_targets(
    Work* work, real* z, const real* t, Stats* stats, bint smoothing
) noexcept nogil:
    cdef Targets* targets
    cdef Py_ssize_t g
    sum_strips(work, target_term, inputs(z, t, NULL), False)
    for g in range(work.row_vectors):
        targets = &stats[g].smoothing if smoothing else &stats[g].labels
        targets.mass, targets.gap = row_sum(work, work.first, g), row_sum(work, work.second, g)


cdef void measure_picks(Work* work, const real* z, Stats* stats) noexcept nogil:
    """Read z at each row's label; -inf if that lies in another block."""
    cdef Tile tile = work.tile
    cdef const char* labels = work.pointers[<int>LABEL]
    cdef Py_ssize_t row, stride = work.plan.operands[<int>LABEL].row_stride
    cdef uint64_t c, first_class = work.first_class
    cdef real* picked = coefficient(work, A)
    set_rows(work, A, work.row_vectors - 1, Vec(0.0))
    for row in range(tile.rows):
        c = <uint64_t>label_of(labels, stride, row) - first_class
        picked[row] = z[position_in(&tile, row, c)] if c < <uint64_t>tile.classes else -INFINITY
    for row in range(work.row_vectors):
        stats[row].picked = load(picked + row * LANES)


cdef void measure_inside(LossJob* loss, Work* work, Stats* stats) noexcept nogil:
    """Count the classes inside `where`. Without smoothing, all that matters is whether any is."""
    cdef bint count = loss.smoothing != 0
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        count |= any_lane(stats[g].max == -largest())
        stats[g].inside = sum_of(Vec(1.0))
    if count:
        sum_values(work, read_tile(work, WHERE), False)
        for g in range(work.row_vectors):
            stats[g].inside = row_sum(work, work.second, g)


cdef enum:
    ARGMAX_UNIT = 4096
    NO_CLASS = 1 << 22  # beyond any position in a tile


cdef void measure_argmax(Work* work, const real* z, Stats* stats) noexcept nogil:
    """Find the first NaN or else the first maximum, as the largest of keys that fall with position."""
    cdef Tile tile = work.tile
    cdef Py_ssize_t strip, i
    cdef Vec shift, key, best, value
    for strip in range(tile.strips):
        shift = coefficient_at(work, SHIFT, tile.along, strip if tile.along else strip * LANES)
        key = -lane_numbers() if tile.along else Vec(0.0)
        best = Vec(-NO_CLASS)
        for i in range(tile.vectors):
            value = load(z + strip * tile.strip_step + i * tile.step)
            best = select(value == shift, larger(key, best), best)
            best = select(value != value, larger(key + <double>NO_CLASS, best), best)
            key = key - <double>(<int>LANES if tile.along else 1)
        work.first[strip] = best
    for i in range(work.row_vectors):
        best = per_row(work, work.first, i, True)
        best = select(best > 0.0, Vec(NO_CLASS) - best, -best)
        best = select(best == <double>NO_CLASS, Vec(0.0), best)  # a row of -inf
        stats[i].argmax_high = Vec(<double>(work.first_class // ARGMAX_UNIT))
        stats[i].argmax_low = best + <double>(work.first_class % ARGMAX_UNIT)


cdef void measure_loss(Job* job, Work* work, Stats* stats) noexcept nogil:
    cdef LossJob* loss = <LossJob*>job
    cdef real* z = load_logits(job, work)
    measure_max(work, z, stats)
    if has(&job.plan, LABEL):
        measure_picks(work, z, stats)
    else:
        measure_targets(work, z, dense_targets(loss, work), stats, False)
    if loss.smoothing != 0:
        measure_targets(work, z, smoothing_targets(loss, work), stats, True)
    if has(&job.plan, WHERE):
        measure_inside(loss, work, stats)
    if has(&job.plan, ARGMAX):
        measure_argmax(work, z, stats)
    measure_exp_sums(work, z, stats, work.writing and has(&job.plan, OUT))


cdef inline void merge_targets(
    Targets* targets, Targets* later, Vec drop, Vec later_drop
) noexcept nogil:
    accumulate(&targets.gap, times_unless_zero(total(targets.mass), -drop))
    accumulate(&targets.gap, times_unless_zero(total(later.mass), -later_drop) + total(later.gap))
    accumulate(&targets.mass, total(later.mass))


cdef void merge_loss(Job* job, Stats* stats, Stats* later) noexcept nogil:
    cdef Vec new_max = larger(stats.max, later.max)
    cdef Vec drop = drop_to(stats.max, new_max), later_drop = drop_to(later.max, new_max)
    cdef Mask wins
    if has(&job.plan, LABEL):
        stats.picked = larger(stats.picked, later.picked)
    else:
        merge_targets(&stats.labels, &later.labels, drop, later_drop)
    if (<LossJob*>job).smoothing != 0:
        merge_targets(&stats.smoothing, &later.smoothing, drop, later_drop)
    if has(&job.plan, WHERE):
        accumulate(&stats.inside, total(later.inside))
    if has(&job.plan, ARGMAX):
        # `below` is NaN exactly if the part holds one.
        wins = (drop < 0.0) | (later.below.value != later.below.value)
        wins = wins & (stats.below.value == stats.below.value)
        stats.argmax_high = select(wins, later.argmax_high, stats.argmax_high)
        stats.argmax_low = select(wins, later.argmax_low, stats.argmax_low)
    merge_exp_sums(stats, later, LIFT)


cdef void load_row_factors(const Work* work, Slot slot, double factor, real* to) noexcept nogil:
    """A float64 operand per row, or ones, times a factor; zeros in the padding."""
    cdef const double* source = <const double*>work.group_pointers[<int>slot]
    cdef Py_ssize_t row, step
    if source == NULL:
        for row in range(work.row_vectors):
            store(to + row * LANES, Vec(factor))
    else:
        step = work.plan.operands[<int>slot].row_stride // 8
        for row in range(work.tile.rows):
            to[row] = <real>(source[row * step] * factor)
    to += (work.row_vectors - 1) * LANES
    store(to, select(first_lanes(work.tile.rows - (work.row_vectors - 1) * LANES), load(to), Vec(0.0)))


cdef void load_label_weights(LossJob* loss, const Work* work, real* kept, real* mass) noexcept nogil:
    """Zero `kept` in ignored rows, and give each other row its label's class weight."""
    cdef const Operand* weights = &work.plan.operands[<int>CLASS_WEIGHT]
    cdef const char* labels = work.group_pointers[<int>LABEL]
    cdef Py_ssize_t row, stride = work.plan.operands[<int>LABEL].row_stride
    cdef int64_t label, ignore_index = loss.ignore_index
    cdef bint ignoring = loss.ignoring
    for row in range(work.row_vectors):
        store(kept + row * LANES, Vec(1.0))
        store(mass + row * LANES, Vec(1.0))
    for row in range(work.tile.rows if ignoring else 0):
        kept[row] = label_of(labels, stride, row) != ignore_index
    for row in range(work.tile.rows if loss.class_weighted else 0):
        label = label_of(labels, stride, row)
        if <uint64_t>label < <uint64_t>work.plan.classes.length:
            mass[row] = read_one(weights.data + label * weights.class_stride, weights.code)


cdef void store_argmax(const Work* work, Stats* stats) noexcept nogil:
    cdef Py_ssize_t row, stride = work.plan.operands[<int>ARGMAX].row_stride
    for row in range(work.tile.rows):
        (<int64_t*>(work.group_pointers[<int>ARGMAX] + row * stride))[0] = (
            <int64_t>(<real*>&stats[row // LANES].argmax_high)[row % LANES] * ARGMAX_UNIT
            + <int64_t>(<real*>&stats[row // LANES].argmax_low)[row % LANES]
        )


cdef double sum_lanes(Sum lanes) noexcept nogil:
    cdef real values[LANES]
    cdef double wide[LANES]
    cdef int i
    store(values, total(lanes))
    for i in range(LANES):
        wide[i] = values[i]
    return pairwise_sum(wide, LANES)


cdef void finish_loss(Job* job, Work* work, Stats* stats, bint report) noexcept nogil:
    """Coefficients: A = U, B = rest, C = the row's factor / S, D = s / n, and E = the index label's
    share of U, or 1 - s for dense labels."""
    cdef LossJob* loss = <LossJob*>job
    cdef bint indexed = has(&job.plan, LABEL), gradient = has(&job.plan, OUT)
    cdef bint masked = has(&job.plan, WHERE), irregular = False
    cdef double smoothing = loss.smoothing, z_loss = loss.z_loss
    # Until a vector of rows is done, its coefficients' places hold its inputs.
    cdef real* weights = coefficient(work, A)
    cdef real* kept = coefficient(work, B)
    cdef real* upstream = coefficient(work, C)
    cdef real* label_mass = coefficient(work, E)
    cdef real weighted_losses[MAX_ROWS]
    cdef real plain_losses[MAX_ROWS]
    cdef Vec zero = Vec(0.0), inside = Vec(<double>job.plan.classes.length), share = zero
    cdef Vec top, below, log_s, mass, gap, own_mass, value, weight, lse, factor
    cdef Sum group_total = sum_of(zero)
    cdef Py_ssize_t g
    cdef Stats* row

    load_row_factors(work, WEIGHT, loss.weight_scale, weights)
    if indexed:
        load_label_weights(loss, work, kept, label_mass)
    if gradient:
        load_row_factors(work, UPSTREAM, loss.grad_factor, upstream)
    for g in range(work.row_vectors):
        row = stats + g
        top, below = total(row.top), total(row.below) * unlift(LIFT)
        if masked:
            inside = total(row.inside)
        # With nothing inside, every log-probability is -inf rather than NaN.
        log_s = select(inside == 0.0, zero, log_of_sum(top, below) + nan_if_infinite(row.max))
        if indexed:
            mass = load(label_mass + g * LANES)
            gap = times_unless_zero(mass, row.max - row.picked)
        else:
            mass, gap = total(row.labels.mass), total(row.labels.gap)
        own_mass, weight = mass, load(weights + g * LANES)
        if smoothing != 0:
            share = select(inside == 0.0, zero, Vec(smoothing) / inside)
            gap = times_unless_zero(Vec(1 - smoothing), gap) + share * total(row.smoothing.gap)
            mass = own_mass * (1 - smoothing) + share * total(row.smoothing.mass)
        value = gap + mass * log_s
        if z_loss != 0:
            lse = row.max + log_s
            value = value + lse * lse * z_loss
            mass = mass + lse * (2 * z_loss)
        if loss.class_weighted:
            # Class weights can make a row weightless too, and then its NaN does not count.
            weight = select((own_mass == 0.0) & (value != value), zero, weight)
        if indexed:
            value = times_unless_zero(load(kept + g * LANES), value)
            weight = times_unless_zero(load(kept + g * LANES), weight)
        store(plain_losses + g * LANES, value)
        store(weighted_losses + g * LANES, times_unless_zero(weight, value))
        accumulate(&group_total, times_unless_zero(weight, value))

        if gradient:
            own_mass = own_mass * (1 - smoothing)
            # A z-loss can cancel U exactly, and the label's share of it must still exist.
            mass = select(mass == 0.0, own_mass * 1e-18, mass)
            factor = times_unless_zero(weight, load(upstream + g * LANES))
            irregular |= any_lane(not_finite(gap + log_s + mass) | (inside == 0.0))
            set_rows(work, A, g, mass)
            set_rows(work, B, g, (top - 1.0) + below)
            set_rows(work, C, g, times_unless_zero(factor, Vec(1.0) / (top + below + log_s * 0.0)))
            set_rows(work, D, g, share)
            if not indexed:
                set_rows(work, E, g, Vec(1 - smoothing))
            elif smoothing != 0 or z_loss != 0:
                set_rows(work, E, g, times_unless_zero(own_mass, Vec(1.0) / mass))
            else:
                set_rows(work, E, g, Vec(1.0))
            set_rows(work, SHIFT, g, row.max)
    work.irregular = irregular
    if report:
        loss.totals[work.group] = sum_lanes(group_total)
        store_rows(work, RESULT, weighted_losses)
        store_rows(work, SECOND_RESULT, plain_losses)
        if has(&job.plan, ARGMAX):
            store_argmax(work, stats)


cdef void subtract_index_labels(Work* work, real* e) noexcept nogil:
    """Change e at each label so that U * e / S, as for any other class, is the gradient there."""
    cdef Tile tile = work.tile
    cdef const char* labels = work.pointers[<int>LABEL]
    cdef Py_ssize_t row, at, stride = work.plan.operands[<int>LABEL].row_stride
    cdef uint64_t c, first_class = work.first_class
    cdef real share
    for row in range(tile.rows):
        c = <uint64_t>label_of(labels, stride, row) - first_class
        if c < <uint64_t>tile.classes:
            at = position_in(&tile, row, c)
            share = coefficient(work, E)[row] * <real>(1 / unlift(LIFT))
            e[at] = (e[at] - share) - share * coefficient(work, B)[row]


cdef inline Vec index_gradient(Inputs tiles, Py_ssize_t at, RowValues* row) noexcept nogil:
    return (load(tiles.z + at) * unlift(LIFT)) * (row.a * row.c)


cdef inline Vec dense_gradient(Inputs tiles, Py_ssize_t at, RowValues* row) noexcept nogil:
    """tiles.u holds the labels' targets and tiles.v the smoothing's; either may be absent."""
    cdef Vec t = Vec(0.0)
    if tiles.u != NULL:
        t = load(tiles.u + at) * row.e
    if tiles.v != NULL:
        t = t + load(tiles.v + at) * row.d
    return ((load(tiles.z + at) * unlift(LIFT) * row.a - t) - t * row.b) * row.c


cdef inline Vec zero_weightless(Inputs tiles, Py_ssize_t at, RowValues* row) noexcept nogil:
    return select(row.c == 0.0, Vec(0.0), load(tiles.z + at))


cdef void write_loss(Job* job, Work* work, bint resident) noexcept nogil:
    cdef LossJob* loss = <LossJob*>job
    cdef Inputs tiles = inputs(work.buffers[<int>X], NULL, smoothing_targets(loss, work))
    cdef bint final = not work.irregular and job.softcap == 0
    if not resident:
        exponentiate(work, load_logits(job, work))
    if has(&job.plan, LABEL):
        subtract_index_labels(work, tiles.z)
    else:
        tiles.u = work.buffers[<int>PARTNER]
        if not resident:
            dense_targets(loss, work)
    if tiles.u == NULL and tiles.v == NULL:
        final = map_tile(work, index_gradient, tiles, final)
    else:
        final = map_tile(work, dense_gradient, tiles, final)
    if final:
        return
    if job.softcap != 0:
        multiply_tile(work, tiles.z, tiles.z, work.buffers[<int>SLOPE])
    if work.irregular:
        map_tile(work, zero_weightless, tiles, False)
    if work.irregular or job.softcap != 0:
        fill_outside(work, tiles.z, read_tile(work, WHERE), 0.0)
    store_tile(work, tiles.z)


def cross_entropy(
    cnp.ndarray logits, cnp.ndarray labels, cnp.ndarray weights, cnp.ndarray class_weight,
    cnp.ndarray bias, cnp.ndarray where, cnp.ndarray upstream, tuple options, int axis, bint dense,
    double divisor, double grad_factor, cnp.ndarray grad, cnp.ndarray losses,
    cnp.ndarray plain_losses, cnp.ndarray argmax,
):
    """Return the sum of the weighted losses over `divisor`, and fill the arrays that are given.

    `options` is (scale, smoothing, softcap or 0, z_loss, ignore_index). Index labels are int64 and
    have been checked, weights and upstream are float64, and class_weight broadcasts to the logits.
    `grad` is the gradient for z times `grad_factor`. `losses` needs a divisor of 1.
    """
    cdef LossJob loss
    cdef Job* job = &loss.job
    cdef double scale, softcap
    cdef int exponent = 0
    logits, labels, weights = readable(logits), readable(labels), readable(weights)
    class_weight, bias, where = readable(class_weight), readable(bias), readable(where)
    upstream = readable(upstream)
    scale, loss.smoothing, softcap, loss.z_loss, ignore_index = options
    loss.ignoring = ignore_index is not None
    loss.ignore_index = ignore_index if loss.ignoring else 0
    loss.class_weighted = class_weight is not None
    if weights is not None and isfinite(divisor) and not 1e-9 < fabs(divisor) < 1e12:
        frexp(divisor, &exponent)
    loss.weight_scale = ldexp(1.0, -max(exponent, -1000))
    divisor *= loss.weight_scale
    loss.grad_factor = grad_factor / divisor if divisor != 0 else 0

    begin_logits(job, logits, <uint64_t>1 << axis, scale, bias, where)
    bind(&job.plan, PARTNER if dense else LABEL, labels)
    bind(&job.plan, CLASS_WEIGHT, class_weight)
    if class_weight is None and loss.smoothing != 0:
        bind_constant(&job.plan, CLASS_WEIGHT, &ONE, native_type())
    bind(&job.plan, WEIGHT, weights)
    bind(&job.plan, UPSTREAM, upstream)
    bind(&job.plan, OUT, grad)
    bind(&job.plan, RESULT, losses)
    bind(&job.plan, SECOND_RESULT, plain_losses)
    bind(&job.plan, ARGMAX, argmax)
    finish_plan(&job.plan)
    job.softcap = softcap
    job.measure, job.merge, job.finish, job.write = measure_loss, merge_loss, finish_loss, write_loss
    loss.totals = new_doubles(job.plan.rows.count)
    try:
        run_job(job)
        return pairwise_sum(loss.totals, job.plan.rows.count) / divisor if divisor != 0 else 0.0
    finally:
        free(loss.totals)
