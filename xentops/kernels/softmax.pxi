# softmax, log_softmax and logsumexp, with m the row's maximum and S its sum of exp(z - m):
#
#     softmax = exp(z - m) / S      log_softmax = (z - m) - log S      logsumexp = m + log S


cdef inline void write_probabilities(
    Work* work, Formula formula, Source values, double absent
) noexcept nogil:
    # In a regular row, absent entries come out right by themselves.
    cdef bint mend = work.irregular and has(work.plan, WHERE)
    if not map_tile(work, formula, only(values), not mend):
        fill_outside(work, work.buffers[<int>X], read_tile(work, WHERE) if mend else NULL, absent)
        store_tile(work)


cdef void measure_softmax(Job* job, Work* work, Stats* stats) noexcept nogil:
    cdef Py_ssize_t g
    measure_max(job, work, NULL, stats)
    exponentiate(work)
    for g in range(work.row_vectors):
        stats[g].top = sum_of(Vec(0.0))
        stats[g].below = row_sum(work, work.second, g)


cdef void finish_softmax(Job* _job, Work* work, Stats* stats, bint _report) noexcept nogil:
    cdef Py_ssize_t g
    cdef Vec factor
    work.irregular = False
    for g in range(work.row_vectors):
        factor = Vec(1.0) / total(stats[g].below)
        work.irregular |= any_lane(not_finite(factor))
        set_rows(work, A, g, factor)
        set_rows(work, SHIFT, g, stats[g].max)


cdef inline Vec softmax_formula(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return read(tiles.z, at) * row.a


cdef inline Vec rescaled_softmax_formula(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return rescaled(tiles, at, row) * row.a


cdef void write_softmax(Job* job, Work* work) noexcept nogil:
    if recall_exponentials(job, work):
        write_probabilities(work, rescaled_softmax_formula, main_buffer(work), 0.0)
    else:
        write_probabilities(work, softmax_formula, main_buffer(work), 0.0)


cdef void measure_log_sum(Job* job, Work* work, Stats* stats) noexcept nogil:
    measure_max(job, work, NULL, stats)
    measure_exp_sums(work, stats, False)


cdef inline Vec log_sum(Stats* stats) noexcept nogil:
    return log_of_sum(total(stats.top), total(stats.below) * unlift(LIFT))


cdef void finish_log_softmax(Job* _job, Work* work, Stats* stats, bint _report) noexcept nogil:
    cdef Py_ssize_t g
    cdef Vec offset
    work.irregular = False
    for g in range(work.row_vectors):
        offset = log_sum(stats + g) + nan_if_infinite(stats[g].max)
        work.irregular |= any_lane(not_finite(offset))
        set_rows(work, A, g, offset)
        set_rows(work, SHIFT, g, stats[g].max)


cdef inline Vec log_softmax_formula(Inputs tiles, Place at, RowValues* row) noexcept nogil:
    return (read(tiles.z, at) - row.shift) - row.a


cdef void write_log_softmax(Job* job, Work* work) noexcept nogil:
    write_probabilities(work, log_softmax_formula, recall_logits(job, work), -INFINITY)


def softmax(
    cnp.ndarray x, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray out, cnp.dtype dtype,
    uint64_t class_axes, double scale, bint log, double softcap=0,
):
    """Return the softmax of x, or its logarithm, in `out` or a new array."""
    cdef Job job
    if out is None:
        out = new_like(x, dtype)
    x, bias, where = readable(x), readable(bias), readable(where)
    begin_logits(&job, x, class_axes, scale, bias, where)
    bind(&job.plan, OUT, out)
    finish_plan(&job.plan, RETAINABLE)
    job.softcap = softcap
    job.measure = measure_log_sum if log else measure_softmax
    job.finish = finish_log_softmax if log else finish_softmax
    job.write = write_log_softmax if log else write_softmax
    run_job(&job)
    return out


cdef inline Vec weighted_exp_term(Inputs tiles, Place at, Vec shift, Pair* sums) noexcept nogil:
    # Not lifted, since the weights may use up the exponent's range.
    cdef Vec z = read(tiles.z, at), b = read(tiles.u, at)
    sums.first = add_where(z == shift, sums.first, b)
    sums.second = add_where(z != shift, sums.second, b * vexp(z - shift, 0))
    return z


cdef inline Vec magnitude(void* _how, Vec x, Place _at) noexcept nogil:
    return absolute(x)


cdef void measure_weighted_sum(Job* job, Work* work, Stats* stats) noexcept nogil:
    cdef const real* b = read_tile(work, PARTNER)
    cdef Py_ssize_t g
    if has(&job.plan, WHERE):
        fill_outside(work, load_tile(work, PARTNER, 0.0), read_tile(work, WHERE), 0.0)
    max_strips(work, magnitude, NULL, buffered(work, b))
    for g in range(work.row_vectors):
        stats[g].picked = per_row(work, work.first, g, True)
    measure_max(job, work, b, stats)
    sum_strips(work, weighted_exp_term, pair(main_buffer(work), buffered(work, b)), FETCH)
    for g in range(work.row_vectors):
        stats[g].top = row_sum(work, work.first, g)
        stats[g].below = row_sum(work, work.second, g)


cdef void merge_weighted_sum(Job* _job, Stats* stats, Stats* later) noexcept nogil:
    stats.picked = larger(stats.picked, later.picked)
    merge_exp_sums(stats, later, 0)


cdef enum:
    # In place of a sign: the weights cancelled or overflowed, so the row's result is not reliable.
    DOUBTFUL = 2

cdef struct WeightedJob:
    Job job
    bint doubtful


cdef inline Mask is_doubtful(Stats* stats, Vec size) noexcept nogil:
    """Tell whether the sum may have overflowed, or is so small that underflowed terms count."""
    cdef Vec heaviest = stats.picked
    cdef Mask small = size < larger(heaviest, Vec(1.0)) * by_precision(1e-24, 1e-280)
    return (small & (stats.max > -largest())) | (heaviest > by_precision(1e26, 1e296))


cdef void finish_logsumexp(Job* job, Work* work, Stats* stats, bint report) noexcept nogil:
    cdef bint weighted = has(&job.plan, PARTNER), signed = has(&job.plan, SECOND_RESULT)
    cdef Vec top, below, whole, sign
    cdef Mask doubtful
    cdef Py_ssize_t g
    for g in range(work.row_vectors if report else 0):
        top = total(stats[g].top)
        below = total(stats[g].below) * (1.0 if weighted else unlift(LIFT))
        if signed:
            whole = top + below
            sign = select(whole < 0.0, Vec(-1.0), select(whole > 0.0, Vec(1.0), whole))
            top, below = top * sign, below * sign
            if weighted:
                doubtful = is_doubtful(stats + g, absolute(whole))
                if any_lane(doubtful):
                    sign = select(doubtful, Vec(DOUBTFUL), sign)
                    (<WeightedJob*>job).doubtful = True
            set_rows(work, B, g, sign)
        set_rows(work, A, g, stats[g].max + log_of_sum(top, below))
    if report:
        store_rows(work, RESULT, coefficient(work, A))
        store_rows(work, SECOND_RESULT, coefficient(work, B))


def logsumexp(
    cnp.ndarray x, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray b, cnp.ndarray out,
    cnp.ndarray sign, uint64_t class_axes, double scale,
):
    """Write the logarithm of |sum(b * exp(z))| to `out`, and tell whether any row is doubtful.

    With b, `sign` is required.
    """
    cdef WeightedJob weighted
    cdef Job* job = &weighted.job
    weighted.doubtful = False
    x, bias, where, b = readable(x), readable(bias), readable(where), readable(b)
    begin_logits(job, x, class_axes, scale, bias, where)
    bind(&job.plan, PARTNER, b)
    bind(&job.plan, RESULT, out)
    bind(&job.plan, SECOND_RESULT, sign)
    finish_plan(&job.plan, LOST)
    job.measure, job.finish = measure_log_sum, finish_logsumexp
    if b is not None:
        job.measure, job.merge = measure_weighted_sum, merge_weighted_sum
    run_job(job)
    return weighted.doubtful
