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


# The steps from x to z. A tile that is NULL is left out.
cdef struct Steps:
    Vec scale
    const real* bias
    const real* keep
    real* slope  # receives the soft cap's derivative
    Vec cap
    Vec per_cap


cdef inline Vec unchanged(void* _how, Vec x, Py_ssize_t _at) noexcept nogil:
    return x


cdef inline Vec scaled(void* how, Vec x, Py_ssize_t at) noexcept nogil:
    cdef Steps* steps = <Steps*>how
    return x * steps.scale if steps.bias == NULL else x * steps.scale + load(steps.bias + at)


cdef inline Vec masked(void* how, Vec z, Py_ssize_t at) noexcept nogil:
    cdef const real* keep = (<Steps*>how).keep
    return z if keep == NULL else select(load(keep + at) != 0.0, z, Vec(-INFINITY))


cdef inline Vec scaled_and_masked(void* how, Vec x, Py_ssize_t at) noexcept nogil:
    return masked(how, scaled(how, x, at), at)


cdef inline Vec capped_and_masked(void* how, Vec x, Py_ssize_t at) noexcept nogil:
    cdef Steps* steps = <Steps*>how
    cdef Vec t = vtanh(scaled(how, x, at) * steps.per_cap)
    store(steps.slope + at, Vec(1.0) - t * t)
    return masked(how, t * steps.cap, at)


cdef real* load_logits(Job* job, Work* work, const real* keep) noexcept nogil:
    """The tile of z, with -inf where `keep`, if given, is 0; its strips' maxima go to work.first.
    A soft cap leaves its derivative in SLOPE."""
    # Across rows, the padding is rows of its own, which should be unremarkable ones.
    cdef double padding = -INFINITY if work.tile.along else 0.0
    cdef View view = view_of(work, X)
    cdef const real* x = <const real*>view.data
    cdef Py_ssize_t step = in_reals(view.line_stride)
    cdef Steps steps
    if not (work.tile.along and is_packed(view.code, view.lane_stride)):
        x, step = load_tile(work, X, padding), work.tile.strip_step
    steps.scale, steps.bias, steps.keep = Vec(job.scale), read_tile(work, BIAS), keep
    if job.softcap != 0:
        steps.slope = work.buffers[<int>SLOPE]
        steps.cap, steps.per_cap = Vec(job.softcap), Vec(1 / job.softcap)
        max_strips(work, capped_and_masked, &steps, x, step, padding)
    elif keep != NULL:
        max_strips(work, scaled_and_masked, &steps, x, step, padding)
    elif job.scale != 1 or steps.bias != NULL:
        max_strips(work, scaled, &steps, x, step, padding)
    else:
        max_strips(work, unchanged, NULL, x, step, padding)
    return work.buffers[<int>X]


cdef real* measure_max(Job* job, Work* work, const real* keep, Stats* stats) noexcept nogil:
    """Load the tile of z, and find its rows' maxima."""
    cdef real* z = load_logits(job, work, keep)
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        stats[g].max = per_row(work, work.first, g, True)
        set_rows(work, SHIFT, g, stats[g].max)
        if work.retained != NULL:
            store(block_maxima(work) + g * LANES, stats[g].max)
    return z


cdef inline Vec exp_term(Inputs tiles, Py_ssize_t at, Vec shift, Pair* sums) noexcept nogil:
    cdef Vec e = vexp(load(tiles.z + at) - shift, LIFT)
    sums.second = sums.second + e
    return e


cdef void exponentiate(Work* work, real* z) noexcept nogil:
    """Replace z by the lifted exp(z - m); its whole sum goes to work.second."""
    sum_strips(work, exp_term, inputs(z, NULL, NULL), True, True)


cdef inline Vec lower_exp_term(Inputs tiles, Py_ssize_t at, Vec shift, Pair* sums) noexcept nogil:
    """Count the entries below the maximum, and sum their exponentials."""
    cdef Vec z = load(tiles.z + at)
    cdef Exp e = exp_parts(z - shift, LIFT)
    cdef Vec fraction = e.slope * e.r + 1.0
    cdef Mask lower = z != shift  # not z - shift, which is NaN for a winner of +inf
    sums.first = add_where(lower, sums.first, Vec(1.0))
    sums.second = add_product_where(lower, sums.second, fraction, e.power)
    return fraction * e.power


cdef void measure_exp_sums(Work* work, real* z, Stats* stats, bint keep) noexcept nogil:
    """Find `top` and `below`; with `keep`, also replace z by the lifted exp(z - m)."""
    cdef Vec entries = Vec(<double>(work.tile.pitch if work.tile.along else work.tile.lines))
    cdef Py_ssize_t g
    if keep:
        sum_strips(work, lower_exp_term, inputs(z, NULL, NULL), True, True)
    else:
        sum_strips(work, lower_exp_term, inputs(z, NULL, NULL), False, True)
    for g in range(work.row_vectors):
        stats[g].top = sum_of(entries - per_row(work, work.first, g, False))
        stats[g].below = row_sum(work, work.second, g)


cdef inline Vec rescaled(Inputs tiles, Py_ssize_t at, RowValues* row) noexcept nogil:
    return load(tiles.z + at) * row.rescale


cdef real* exponentials(Job* job, Work* work) noexcept nogil:
    """The tile of the lifted exp(z - m), for writing."""
    cdef real* e = work.buffers[<int>X]
    cdef Py_ssize_t g
    cdef Vec drop
    if job.plan.classes.count == 1:
        return e
    if recomputes(work):
        exponentiate(work, load_logits(job, work, read_tile(work, WHERE)))
        return e
    for g in range(work.row_vectors):
        drop = drop_to(load(block_maxima(work) + g * LANES), row_vector(work, SHIFT, g))
        set_rows(work, RESCALE, g, vexp(drop, 0))
    map_tile(work, rescaled, inputs(e, NULL, NULL), False)
    return e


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
