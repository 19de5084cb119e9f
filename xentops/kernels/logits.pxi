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
    cdef Py_ssize_t i
    if keep != NULL:
        for i in range(work.tile.lines * work.tile.pitch // LANES):
            store(z + i * LANES, select(load(keep + i * LANES) != 0.0, load(z + i * LANES), Vec(fill)))


cdef real* load_logits(Job* job, Work* work) noexcept nogil:
    """The tile of z, with -inf for absent entries. A soft cap leaves its derivative in SLOPE."""
    # Across rows, the padding is rows of its own, which should be unremarkable ones.
    cdef double padding = -INFINITY if work.tile.along else 0.0
    cdef real* z = load_tile(work, X, padding)
    cdef const real* bias = read_tile(work, BIAS)
    cdef const real* keep = read_tile(work, WHERE)
    cdef real* slope = work.buffers[<int>SLOPE]
    cdef double softcap = job.softcap
    cdef Vec value, scale = Vec(job.scale), cap = Vec(softcap), per_cap
    cdef Py_ssize_t i
    if job.scale == 1 and bias == NULL and keep == NULL and softcap == 0:
        return z
    per_cap = Vec(1 / softcap if softcap != 0 else 0.0)
    for i in range(work.tile.lines * work.tile.pitch // LANES):
        value = load(z + i * LANES) * scale
        if bias != NULL:
            value = value + load(bias + i * LANES)
        if softcap != 0:
            value = vtanh(value * per_cap)
            store(slope + i * LANES, Vec(1.0) - value * value)
            value = value * cap
        if keep != NULL:
            value = select(load(keep + i * LANES) != 0.0, value, Vec(-INFINITY))
        store(z + i * LANES, value)
    pad_lines(&work.tile, z, padding)
    return z


cdef void measure_max(Work* work, const real* z, Stats* stats) noexcept nogil:
    cdef Py_ssize_t g
    max_strips(work, z)
    for g in range(work.row_vectors):
        stats[g].max = per_row(work, work.first, g, True)
        set_rows(work, SHIFT, g, stats[g].max)


cdef void collect_exp_sums(Work* work, Stats* stats) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        stats[g].top = row_sum(work, work.first, g)
        stats[g].below = row_sum(work, work.second, g)


cdef inline void keep_exp_term(Inputs tiles, Py_ssize_t at, Vec shift, Pair* sums) noexcept nogil:
    cdef Vec e = vexp(load(tiles.z + at) - shift, LIFT)
    store(tiles.z + at, e)
    sums.second = sums.second + e


cdef void exponentiate(Work* work, real* z) noexcept nogil:
    """Replace z by the lifted exp(z - m); its whole sum goes to work.second."""
    sum_strips(work, keep_exp_term, inputs(z, NULL, NULL), True)


cdef inline Vec add_split_exp(Vec z, Vec shift, Pair* sums) noexcept nogil:
    cdef Vec e = vexp(z - shift, LIFT)
    cdef Mask lower = z != shift  # not z - shift, which is NaN for a winner of +inf
    sums.first = add_where(~lower, sums.first, Vec(1.0))
    sums.second = add_where(lower, sums.second, e)
    return e


cdef inline void split_exp_term(Inputs tiles, Py_ssize_t at, Vec shift, Pair* sums) noexcept nogil:
    add_split_exp(load(tiles.z + at), shift, sums)


cdef inline void keep_split_exp_term(
    Inputs tiles, Py_ssize_t at, Vec shift, Pair* sums
) noexcept nogil:
    store(tiles.z + at, add_split_exp(load(tiles.z + at), shift, sums))


cdef void measure_exp_sums(Work* work, real* z, Stats* stats, bint keep) noexcept nogil:
    """Find `top` and `below`; with `keep`, also replace z by the lifted exp(z - m)."""
    if keep:
        sum_strips(work, keep_split_exp_term, inputs(z, NULL, NULL), True)
    else:
        sum_strips(work, split_exp_term, inputs(z, NULL, NULL), True)
    collect_exp_sums(work, stats)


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
