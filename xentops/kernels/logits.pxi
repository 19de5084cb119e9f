# What every exponential kernel shares: z = scale * x + bias, its maximum m, and the sum of
# exp(z - m).
#
# That sum is kept as `top`, the number of entries equal to m, and `below`, the rest. Its logarithm
# is then log1p(below) for a single winner, which keeps its digits however small it is.
#
# m is never below the lowest finite number, so a row of -inf needs no special case: it sums to 0.


cdef void begin_logits(
    Job* job, cnp.ndarray x, uint64_t class_axes, double scale, cnp.ndarray bias, cnp.ndarray where
) noexcept:
    begin_plan(&job.plan, x, class_axes)
    bind(&job.plan, BIAS, bias)
    bind(&job.plan, WHERE, where)
    job.scale, job.softcap, job.merge = scale, 0, merge_lifted


cdef void fill_outside(const Work* work, real* z, const real* keep, double fill) noexcept nogil:
    """Overwrite the entries where `keep`, if given, is 0."""
    cdef Py_ssize_t i, at
    for i in range(0 if keep == NULL else tile_vectors(work)):
        at = i * LANES
        store(z + at, select(load(keep + at) != 0.0, load(z + at), Vec(fill)))


# The steps from x to z. A tile that is absent is left out.
cdef struct Steps:
    Vec scale
    Source bias
    Source keep
    View flags  # `where` in place
    Source slope  # receives the soft cap's derivative
    Vec cap
    Vec per_cap


cdef inline Vec unchanged(void* _how, Vec x, Place _at) noexcept nogil:
    return x


cdef inline Vec scaled(void* how, Vec x, Place at) noexcept nogil:
    cdef Steps* steps = <Steps*>how
    return x * steps.scale if steps.bias.data == NULL else x * steps.scale + read(steps.bias, at)


cdef inline Vec masked(void* how, Vec z, Place at) noexcept nogil:
    cdef Source keep = (<Steps*>how).keep
    return z if keep.data == NULL else select(read(keep, at) != 0.0, z, Vec(-INFINITY))


cdef inline Vec scaled_and_masked(void* how, Vec x, Place at) noexcept nogil:
    return masked(how, scaled(how, x, at), at)


cdef inline Vec scaled_and_flagged(void* how, Vec x, Place at) noexcept nogil:
    cdef View flags = (<Steps*>how).flags
    cdef char* own = flags.data + at.line * flags.line_stride + at.start
    return select(nonzero_bytes(own, at.lanes), scaled(how, x, at), Vec(-INFINITY))


cdef inline Vec capped_and_masked(void* how, Vec x, Place at) noexcept nogil:
    cdef Steps* steps = <Steps*>how
    cdef Vec t = vtanh(scaled(how, x, at) * steps.per_cap)
    store(vector_in(steps.slope, at), Vec(1.0) - t * t)
    return masked(how, t * steps.cap, at)


cdef inline Vec flagged_values(View x, View flags, Py_ssize_t start, Py_ssize_t n) noexcept nogil:
    cdef Vec values = load_some(<real*>x.data + start, n)
    return select(nonzero_bytes(flags.data + start, n), values, Vec(-INFINITY))


cdef bint mask_and_transpose(Job* job, Work* work) noexcept nogil:
    """Load short rows that lie end to end, with -inf outside `where`, which saves transposing that
    too. False if the layout differs, or if a later step would change -inf."""
    cdef View x = view_of(work, X), flags = view_of(work, WHERE)
    cdef Py_ssize_t i, classes = work.tile.classes, size = classes * work.tile.rows
    cdef real* stage = work.buffers[<int>STAGE]
    if work.tile.along or classes < 2 or has(work.plan, BIAS) or not 0 < <real>job.scale < INFINITY:
        return False
    if not (is_packed(x.code, x.line_stride) and in_reals(x.lane_stride) == classes):
        return False
    if flags.line_stride != 1 or flags.lane_stride != classes:
        return False
    for i in range(size // LANES):
        store(stage + i * LANES, flagged_values(x, flags, i * LANES, LANES))
    i = size - size % LANES
    store(stage + i, flagged_values(x, flags, i, size - i))
    x.data = <char*>stage
    return move_across_lines(work, x, work.buffers[<int>X], True)


cdef void load_logits(Job* job, Work* work, const real* keep) noexcept nogil:
    """Put z in X's buffer, with -inf for absent entries, and its strips' maxima in work.first.
    `keep`, if given, takes the place of `where`. A soft cap leaves its derivative in SLOPE."""
    cdef bint flagged = has(&job.plan, WHERE) and keep == NULL and job.softcap == 0
    cdef bint applied = flagged and mask_and_transpose(job, work)
    cdef Source x = main_buffer(work) if applied else lines_of(work, X)
    cdef Steps steps
    work.loaded[<int>X].source = NULL
    steps.scale, steps.bias = Vec(job.scale), lines_of(work, BIAS)
    steps.flags = view_of(work, WHERE)
    if flagged and steps.flags.lane_stride == 1:
        max_strips(work, scaled_and_flagged, &steps, x)
        return
    steps.keep = buffered(work, read_tile(work, WHERE) if keep == NULL and not applied else keep)
    if job.softcap != 0:
        steps.slope = buffered(work, work.buffers[<int>SLOPE])
        steps.cap, steps.per_cap = Vec(job.softcap), Vec(1 / job.softcap)
        max_strips(work, capped_and_masked, &steps, x)
    elif steps.keep.data != NULL:
        max_strips(work, scaled_and_masked, &steps, x)
    elif job.scale != 1 or steps.bias.data != NULL:
        max_strips(work, scaled, &steps, x)
    else:
        max_strips(work, unchanged, NULL, x)


cdef void measure_max(Job* job, Work* work, const real* keep, Stats* stats) noexcept nogil:
    """Load the tile of z, and find its rows' maxima."""
    cdef Py_ssize_t g
    load_logits(job, work, keep)
    for g in range(work.row_vectors):
        stats[g].max = per_row(work, work.first, g, True)
        set_rows(work, SHIFT, g, stats[g].max)
        if work.retained != NULL:
            store(block_maxima(work) + g * LANES, stats[g].max)


cdef inline Vec exp_term(Inputs tiles, Place at, Vec shift, Pair* sums) noexcept nogil:
    cdef Exp parts = lifted_exp_parts(read(tiles.z, at) - shift)
    cdef Vec e = (parts.slope * parts.r + 1.0) * parts.power
    sums.second = sums.second + e
    return e


cdef void exponentiate(Work* work) noexcept nogil:
    """Replace z by the lifted exp(z - m); its whole sum goes to work.second."""
    sum_strips(work, exp_term, only(main_buffer(work)), KEEP | FETCH)


cdef inline Vec lower_exp_term(Inputs tiles, Place at, Vec shift, Pair* sums) noexcept nogil:
    """Count the entries below the maximum, and sum their exponentials."""
    cdef Vec z = read(tiles.z, at)
    cdef Exp e = lifted_exp_parts(z - shift)
    cdef Vec fraction = e.slope * e.r + 1.0
    cdef Mask lower = z != shift  # not z - shift, which is NaN for a winner of +inf
    sums.first = add_where(lower, sums.first, Vec(1.0))
    sums.second = add_product_where(lower, sums.second, fraction, e.power)
    return fraction * e.power


cdef void measure_exp_sums(Work* work, Stats* stats, bint keep) noexcept nogil:
    """Find `top` and `below`; with `keep`, also replace z by the lifted exp(z - m)."""
    cdef Vec entries = Vec(<double>(work.tile.pitch if work.tile.along else work.tile.lines))
    cdef Py_ssize_t g
    if keep:
        sum_strips(work, lower_exp_term, only(main_buffer(work)), KEEP | FETCH)
    else:
        sum_strips(work, lower_exp_term, only(main_buffer(work)), FETCH)
    for g in range(work.row_vectors):
        stats[g].top = sum_of(entries - per_row(work, work.first, g, False))
        stats[g].below = row_sum(work, work.second, g)


cdef inline Vec rescaled(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return read(tiles.z, at) * row.rescale


cdef bint recall_exponentials(Job* job, Work* work) noexcept nogil:
    """See that X's buffer holds the lifted exp(z - m); True if it is yet to be `rescaled`."""
    cdef Py_ssize_t g
    cdef Vec drop
    if job.plan.classes.count == 1:
        return False
    if recomputes(work):
        load_logits(job, work, NULL)
        exponentiate(work)
        return False
    for g in range(work.row_vectors):
        drop = drop_to(load(block_maxima(work) + g * LANES), row_vector(work, SHIFT, g))
        set_rows(work, RESCALE, g, vexp(drop, 0))
    return True


cdef Source recall_logits(Job* job, Work* work) noexcept nogil:
    """Return the tile of z, for writing."""
    cdef bint changed = has(work.plan, BIAS) or has(work.plan, WHERE)
    if recomputes(work):
        if job.scale == 1 and job.softcap == 0 and not changed:
            return lines_of(work, X)
        load_logits(job, work, NULL)
    return main_buffer(work)


cdef inline Vec drop_to(Vec old_max, Vec new_max) noexcept nogil:
    """old_max - new_max, which is 0 if both are +inf."""
    return select(old_max == new_max, Vec(0.0), old_max - new_max)


cdef inline Vec demoted(Stats* stats, Vec drop, int lift) noexcept nogil:
    """All of a part's entries as seen from a larger maximum."""
    return (total(stats.top) + total(stats.below) * unlift(lift)) * vexp(drop, lift)


cdef inline void merge_exp_sums(Stats* stats, Stats* later, int lift) noexcept nogil:
    cdef Vec zero = Vec(0.0), new_max = larger(stats.max, later.max)
    cdef Vec drop = drop_to(stats.max, new_max), whole, change
    cdef Mask beaten = drop < 0.0, far = drop < -0.5
    if any_lane(beaten):
        # A rising row rescales the sum once per block. Adding sum * expm1(drop) costs an error in
        # proportion to the rise, where multiplying by exp(drop) would cost a rounding each time.
        whole = demoted(stats, drop, lift)
        accumulate(&stats.below, select(beaten, total(stats.top) * (1 / unlift(lift)), zero))
        change = select(beaten, total(stats.below) * vexpm1(drop), zero)
        accumulate(&stats.below, change)
        stats.below.value = select(far, whole, stats.below.value)
        stats.below.error = select(far, zero, stats.below.error)
        stats.top.value = select(beaten, zero, stats.top.value)
        stats.top.error = select(beaten, zero, stats.top.error)
    drop = drop_to(later.max, new_max)
    beaten = drop < 0.0
    accumulate(&stats.top, select(beaten, zero, total(later.top)))
    accumulate(&stats.below, select(beaten, demoted(later, drop, lift), total(later.below)))
    stats.max = new_max


cdef void merge_lifted(Job* _job, Stats* stats, Stats* later) noexcept nogil:
    merge_exp_sums(stats, later, LIFT)


cdef inline Vec nan_if_infinite(Vec x) noexcept nogil:
    """0 for a finite maximum. Probabilities are undefined beside +inf."""
    return x - x
