# What every exponential kernel shares: the sum of exp(z - m), with m the row's maximum.
#
# That sum is kept as `top`, the number of entries equal to m, and `below`, the rest. Its logarithm
# is then log1p(below) for a single winner, which keeps its digits however small it is.
#
# m is never below the lowest finite number, so a row of -inf needs no special case: it sums to 0.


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


cdef void begin_logits(
    Job* job, cnp.ndarray x, uint64_t class_axes, double scale, cnp.ndarray bias, cnp.ndarray where
) noexcept:
    begin_plan(&job.plan, x, class_axes)
    bind(&job.plan, BIAS, bias)
    bind(&job.plan, WHERE, where)
    job.scale, job.softcap, job.merge = scale, 0, merge_lifted
