# The KL divergence. With a and b the two rows less their maxima, P = sum(exp(a)), Q = sum(exp(b)),
# u = b - a, and E the mean under p:
#
#     KL = log(Q / P) - E[u] = log1p(E[excess(u - E[u])]),    excess(v) = exp(v) - 1 - v >= 0
#     dKL / db = q - p = p * expm1(u - log(Q / P))            dKL / da = p * (E[u] - u)
#
# The first form cancels for rows that are alike, so a divergence below 1 is summed again in the
# second, in which no term is negative. Blocks merge in the same way, as if each were one class.

cimport numpy as cnp
from libc.math cimport INFINITY, NAN, fabs
from libc.stdint cimport uint64_t
from libc.stdlib cimport free

from xentops.kernels.rows.coefficients cimport coefficient, per_row, row_vector, set_rows
from xentops.kernels.rows.driver cimport RowKernel, run_rows
from xentops.kernels.rows.layout cimport (
    INPUT, OUT, OUTPUT, PER_ROW, X, Layout, add_buffer, bind, has,
)
from xentops.kernels.rows.logits cimport (
    INSIDE, LOGIT_COEFFICIENTS, LOGIT_SLOTS, SHIFT, Logits, begin_logits, count_inside,
    fill_outside, load_logits, measure_max,
)
from xentops.kernels.rows.map_loop cimport Formula, map_into
from xentops.kernels.rows.moves cimport load_rows, store_rows, store_tile
from xentops.kernels.rows.sources cimport (
    Inputs, Place, buffered, main_buffer, pair, read, vector_in,
)
from xentops.kernels.rows.sum_loop cimport FETCH, THREE_SUMS, Sums, sum_strips
from xentops.kernels.rows.tiles cimport Work, recomputes
from xentops.kernels.rows.tiling cimport LOST, MAX_ROWS, cut_into_tiles
from xentops.kernels.rows.totals cimport Totals, as_scalar, divided_total, record_part, shrink
from xentops.kernels.simd.arithmetic cimport magnitude
from xentops.kernels.simd.arrays cimport new_doubles, readable
from xentops.kernels.simd.exponentials cimport exp_of
from xentops.kernels.simd.logarithms cimport log1p_of, log_of
from xentops.kernels.simd.math cimport (
    LIFT, exp_from, largest, lifted_exp_parts, not_finite, rounding_error, strong_product,
    times_unless_zero, unlift, vexp,
)
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, any_lane, by_precision, larger, load, real, select, store,
)

cnp.import_array()

cdef enum:
    Q_LOGITS = LOGIT_SLOTS
    RATIOS  # a buffer for u
    WEIGHT
    UPSTREAM
    P_GRADIENT
    LOSSES
    PLAIN_LOSSES

cdef enum:
    Q_SHIFT = LOGIT_COEFFICIENTS
    SCALE
    MEAN  # E[u]
    LOG_RATIO  # log(Q / P)
    P_FACTOR
    Q_FACTOR
    FACTOR  # the upstream gradient

cdef enum:
    HEADROOM = LIFT + 24  # bits by which u is lowered, lest a sum over masked classes overflow

cdef struct Options:
    Logits p
    Logits q
    double scale  # what the loads leave out, since differences are exact only before it
    double grad_factor
    Totals totals

cdef struct Stats:
    Vec p_max
    Vec q_max
    Vec p_sum  # P, lifted
    Vec q_sum
    Vec mean
    Vec log_ratio
    Vec divergence
    Vec inside


cdef inline Vec ratio_of(Vec a, Vec b, Vec p_max, Vec q_max) noexcept nogil:
    """(b - q_max) - (a - p_max), with the rounding errors of both differences put back."""
    cdef Vec change = b - a, shift = q_max - p_max
    cdef Vec lost = rounding_error(b, -a, change) - rounding_error(q_max, -p_max, shift)
    return (change - shift) + larger(lost, Vec(-largest()))  # beside infinity, `lost` is NaN


cdef inline Vec share_of_mean(Vec e, Vec u) noexcept nogil:
    """A class that q rules out counts even if its probability under p underflows."""
    return select(u == -INFINITY, u, times_unless_zero(e, u * unlift(HEADROOM)))


cdef inline Vec small_excess(Vec v) noexcept nogil:
    """exp(v) - 1 - v for |v| <= 1, from the even and the odd terms of its series."""
    cdef Vec square = v * v, even, odd = Vec(0.0)
    cdef double term = by_precision(1 / 3628800.0, 1 / 6402373705728000.0)  # 1 / 10! and 1 / 18!
    cdef int half
    even = Vec(term)
    for half in range(<int>by_precision(5, 9), 1, -1):
        term *= 2 * half
        odd = odd * square + term if half < <int>by_precision(5, 9) else Vec(term)
        term *= 2 * half - 1
        even = even * square + term
    return (odd * v + even) * square


cdef inline Vec excess(Vec e, Vec e_times_exp, Vec v) noexcept nogil:
    """e * excess(v), given e * exp(v)."""
    return select(magnitude(v) < 1.0, e * small_excess(v), (e_times_exp - e) - e * v)


cdef inline Vec beside(Vec e, Vec u) noexcept nogil:
    """Where p is 0, any u will do that is finite and far from every mean."""
    return select(e != 0.0, u, Vec(1e4))


cdef inline Vec exp_term(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil:
    """Replace both logits by their exponentials, and keep u beside them."""
    cdef Vec a = read(tiles.z, at), b = read(tiles.u, at)
    cdef Vec u = ratio_of(a, b, row[SHIFT], row[Q_SHIFT]) * row[SCALE]
    cdef Vec e = exp_from(lifted_exp_parts((a - row[SHIFT]) * row[SCALE]))
    cdef Vec f = exp_from(lifted_exp_parts((b - row[Q_SHIFT]) * row[SCALE]))
    store(vector_in(tiles.z, at), e)
    store(vector_in(tiles.u, at), f)
    store(vector_in(tiles.v, at), beside(e, u))
    sums.first, sums.second = sums.first + e, sums.second + f
    sums.third = sums.third + share_of_mean(e, u)
    return e


cdef inline Vec excess_term(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil:
    cdef Vec v = read(tiles.v, at) - row[MEAN]
    sums.second = sums.second + excess(read(tiles.z, at), read(tiles.u, at) * row[Q_FACTOR], v)
    return v


cdef inline Inputs all_tiles(Work* work) noexcept nogil:
    cdef Inputs tiles = pair(main_buffer(work), buffered(work, work.buffers[<int>Q_LOGITS]))
    tiles.v = buffered(work, work.buffers[<int>RATIOS])
    return tiles


cdef void exponentiate_both(Work* work) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        set_rows(work, SCALE, g, Vec((<Options*>work.options).scale))
    sum_strips(work, exp_term, all_tiles(work), THREE_SUMS | FETCH)


cdef inline Mask estimate(Stats* row, Vec shares) noexcept nogil:
    """Use the first form, and tell where the second is better."""
    row.mean = strong_product(shares, Vec(1 / unlift(HEADROOM)) / row.p_sum)
    row.log_ratio = log_of(row.q_sum / row.p_sum)
    row.divergence = select(row.mean == -INFINITY, Vec(INFINITY), row.log_ratio - row.mean)
    return row.divergence < 1.0


cdef inline void refine(Stats* row, Vec excesses) noexcept nogil:
    cdef Mask alike = row.divergence < 1.0
    cdef Vec mean_excess = select(alike, excesses / row.p_sum, Vec(0.0))
    row.divergence = select(alike, log1p_of(mean_excess), row.divergence)
    row.log_ratio = select(alike, row.mean + row.divergence, row.log_ratio)


cdef void measure(Work* work, void* data) noexcept nogil:
    cdef Stats* stats = <Stats*>data
    cdef Options* options = <Options*>work.options
    cdef Py_ssize_t g
    cdef bint alike = False
    load_logits(work, &options.q, NULL)
    for g in range(work.row_vectors):
        set_rows(work, Q_SHIFT, g, per_row(work, work.first, g, True))
    measure_max(work, &options.p, NULL)
    count_inside(work, False)
    exponentiate_both(work)
    for g in range(work.row_vectors):
        stats[g].p_max, stats[g].q_max = row_vector(work, SHIFT, g), row_vector(work, Q_SHIFT, g)
        stats[g].p_sum = per_row(work, work.first, g, False)
        stats[g].q_sum = per_row(work, work.second, g, False)
        stats[g].inside = row_vector(work, INSIDE, g)
        alike |= any_lane(estimate(stats + g, per_row(work, work.third, g, False)))
    if not alike:
        return
    for g in range(work.row_vectors):
        set_rows(work, MEAN, g, stats[g].mean)
        set_rows(work, Q_FACTOR, g, exp_of(-stats[g].mean))
    sum_strips(work, excess_term, all_tiles(work), 0)
    for g in range(work.row_vectors):
        refine(stats + g, per_row(work, work.second, g, False))


cdef void raise_maxima(Stats* part, Vec p_max, Vec q_max, double scale) noexcept nogil:
    cdef Vec offset = ratio_of(part.p_max, part.q_max, p_max, q_max) * scale
    offset = select(part.p_sum != 0.0, offset, Vec(0.0))
    part.mean = select(part.mean == -INFINITY, part.mean, part.mean + offset)
    part.p_sum = part.p_sum * unlift(LIFT) * vexp((part.p_max - p_max) * scale, LIFT)
    part.q_sum = part.q_sum * unlift(LIFT) * vexp((part.q_max - q_max) * scale, LIFT)
    part.log_ratio = beside(part.p_sum, part.log_ratio + offset)


cdef Vec excess_of(const Stats* part, Vec mean) noexcept nogil:
    cdef Vec own = times_unless_zero(part.p_sum, part.divergence)
    return own + excess(part.p_sum, part.q_sum * exp_of(-mean), part.log_ratio - mean)


cdef void merge(Work* work, void* data, void* later_data) noexcept nogil:
    cdef Stats* both = <Stats*>data
    cdef Stats one = both[0], other = (<Stats*>later_data)[0]
    both.p_max, both.q_max = larger(one.p_max, other.p_max), larger(one.q_max, other.q_max)
    raise_maxima(&one, both.p_max, both.q_max, (<Options*>work.options).scale)
    raise_maxima(&other, both.p_max, both.q_max, (<Options*>work.options).scale)
    both.p_sum, both.q_sum = one.p_sum + other.p_sum, one.q_sum + other.q_sum
    both.inside = one.inside + other.inside
    estimate(both, share_of_mean(one.p_sum, one.mean) + share_of_mean(other.p_sum, other.mean))
    refine(both, excess_of(&one, both.mean) + excess_of(&other, both.mean))


cdef void finish(Work* work, void* data, bint report) noexcept nogil:
    cdef Options* options = <Options*>work.options
    cdef real weights[MAX_ROWS]
    cdef real plain[MAX_ROWS]
    cdef Sum whole = sum_of(Vec(0.0))
    cdef Vec zero = Vec(0.0), shrunk = zero, value, weight, factor, spoiled
    cdef Py_ssize_t g
    cdef Stats* row
    load_rows(work, WEIGHT, 1, weights)
    load_rows(work, UPSTREAM, options.grad_factor, coefficient(work, FACTOR))
    work.irregular = False
    for g in range(work.row_vectors):
        row, weight = <Stats*>data + g, load(weights + g * LANES)
        spoiled = select(row.p_sum == 0.0, Vec(NAN), (row.p_sum + row.q_sum) * 0.0)
        value = select(row.inside == 0.0, zero, row.divergence + spoiled)
        store(plain + g * LANES, value)
        store(weights + g * LANES, times_unless_zero(weight, value))
        accumulate(&whole, times_unless_zero(weight, value))
        shrunk = shrunk + times_unless_zero(weight, value * shrink())
        if work.layout.n_outputs:
            factor = times_unless_zero(weight, row_vector(work, FACTOR, g))
            work.irregular |= any_lane(not_finite(row.divergence + spoiled + factor))
            set_rows(work, FACTOR, g, factor)
            set_rows(work, P_FACTOR, g, Vec(1.0) / row.p_sum + spoiled)
            set_rows(work, Q_FACTOR, g, Vec(1.0) / row.q_sum)
            set_rows(work, MEAN, g, row.mean)
            set_rows(work, LOG_RATIO, g, row.log_ratio)
            set_rows(work, SHIFT, g, row.p_max)
            set_rows(work, Q_SHIFT, g, row.q_max)
    if report:
        record_part(&options.totals, work.group, whole, shrunk)
        store_rows(work, LOSSES, weights)
        store_rows(work, PLAIN_LOSSES, plain)


cdef inline Vec q_gradient(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    cdef Vec p = read(tiles.z, at) * row[P_FACTOR], q = read(tiles.u, at) * row[Q_FACTOR]
    cdef Vec w = read(tiles.v, at) - row[LOG_RATIO]
    cdef Vec change = select(magnitude(w) < 1.0, p * (w + small_excess(w)), q - p)
    return times_unless_zero(row[FACTOR], change)


cdef inline Vec p_gradient(Inputs tiles, Place at, const Vec* row) noexcept nogil:
    cdef Vec p = read(tiles.z, at) * row[P_FACTOR]
    return times_unless_zero(row[FACTOR], times_unless_zero(p, row[MEAN] - read(tiles.v, at)))


cdef inline void write_gradient(Work* work, Formula formula, int buffer, int output) noexcept nogil:
    if map_into(work, formula, all_tiles(work), buffer, output, not work.irregular, False):
        return
    if work.irregular:
        fill_outside(work, work.buffers[buffer], 0.0)
    store_tile(work, buffer, output)


cdef void write(Work* work) noexcept nogil:
    if recomputes(work):
        load_logits(work, &(<Options*>work.options).q, NULL)
        load_logits(work, &(<Options*>work.options).p, NULL)
        exponentiate_both(work)
    if has(work.layout, OUT):
        write_gradient(work, q_gradient, Q_LOGITS, OUT)
    if has(work.layout, P_GRADIENT):
        write_gradient(work, p_gradient, X, P_GRADIENT)


def kl_divergence(
    tuple inputs, tuple outputs, int axis, double scale, double divisor, double grad_factor
):
    """Return the sum of the weighted divergences over `divisor`.

    `inputs` is (p_logits, q_logits, weights, where, upstream), with float64 per row. `outputs` is
    (gradient for q, gradient for p, losses, losses before their weights); any may be None. The
    gradients are times `grad_factor`.
    """
    cdef Layout layout
    cdef Options options
    cdef cnp.ndarray p, q, weights, where, upstream
    p, q, weights, where, upstream = [readable(x) for x in inputs]
    options.scale = fabs(scale) if 1e-20 < fabs(scale) < 1e20 else 1
    options.grad_factor = grad_factor * scale / divisor if divisor != 0 else 0
    options.p = begin_logits(&layout, p, <uint64_t>1 << axis, None, where, scale / options.scale, 0)
    options.q = Logits(Q_LOGITS, options.p.scale, 0)
    bind(&layout, Q_LOGITS, q, INPUT)
    bind(&layout, WEIGHT, weights, PER_ROW)
    bind(&layout, UPSTREAM, upstream, PER_ROW)
    bind(&layout, OUT, outputs[0], OUTPUT)
    bind(&layout, P_GRADIENT, outputs[1], OUTPUT)
    bind(&layout, LOSSES, outputs[2], PER_ROW)
    bind(&layout, PLAIN_LOSSES, outputs[3], PER_ROW)
    add_buffer(&layout, RATIOS)
    cut_into_tiles(&layout, LOST)
    options.totals = Totals(new_doubles(2 * layout.rows.count), layout.rows.count)
    try:
        run_rows(&layout, RowKernel(sizeof(Stats), measure, merge, finish, write, 0), &options)
        return as_scalar(divided_total(&options.totals, divisor))
    finally:
        free(options.totals.parts)
