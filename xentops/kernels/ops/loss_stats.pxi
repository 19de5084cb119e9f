# What cross-entropy and its gradient need to know of a row.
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

cdef enum:
    DENSE_LABELS = LOGIT_SLOTS
    CLASS_WEIGHT
    SMOOTHING_TARGETS  # a buffer
    INDEX_LABELS
    WEIGHT
    UPSTREAM
    LOSSES
    PLAIN_LOSSES
    ARGMAX

cdef enum:
    UNIT = LOGIT_COEFFICIENTS  # scales the sums of targets
    MASS  # U
    REST
    FACTOR  # the row's weight and upstream gradient, over S
    CLASS_SHARE  # s / n
    LABEL_SHARE  # 1 - s, for dense labels
    LABEL_EXP  # replaces an index label's e, so that U * e / S is the gradient there too

# Target weights t against logits z with maximum m.
cdef struct Targets:
    Sum mass  # of t
    Sum gap  # of t * (m - z)

cdef struct Stats:
    ExpSums exps
    Vec label_logit  # z at the index label
    Targets labels
    Targets smoothing
    Sum inside  # entries that `where` keeps
    Vec argmax_high  # in two parts, since float32 counts only to 2**24
    Vec argmax_low

# Values per row of a thread's group. The odd length spreads them over the cache's sets.
cdef struct Scratch:
    int32_t label_positions[MAX_ROWS + 16]
    real label_logits[MAX_ROWS + 16]
    real weights[MAX_ROWS + 16]
    real kept[MAX_ROWS + 16]
    real label_mass[MAX_ROWS + 16]
    real upstream[MAX_ROWS + 16]

cdef struct Options:
    Logits logits
    double smoothing
    double unit  # scales the smoothing's sums: a power of two below s / n, so they stay finite
    double z_loss
    bint ignoring
    int64_t ignore_index
    double weight_scale  # a power of two that brings the weights into the range of `real`
    double grad_factor
    double* totals  # per group
    double* shrunk_totals  # the same times SHRINK, for a mean whose sum overflows


cdef inline Scratch* scratch_of(Work* work) noexcept nogil:
    return <Scratch*>work.own


cdef inline int64_t label_of(const char* labels, Py_ssize_t stride, Py_ssize_t row) noexcept nogil:
    return (<const int64_t*>(labels + row * stride))[0]


cdef void multiply_tile(const Work* work, real* to, const real* a, const real* b) noexcept nogil:
    """to = a * b, and 0 where b is."""
    cdef Py_ssize_t i
    for i in range(tile_vectors(work)):
        store(to + i * LANES, times_unless_zero(load(b + i * LANES), load(a + i * LANES)))


cdef Source dense_targets(Work* work) noexcept nogil:
    """The dense labels times the class weights; absent for index labels."""
    if not (has(work.layout, CLASS_WEIGHT) and has(work.layout, DENSE_LABELS)):
        return source_of(work, DENSE_LABELS)
    cdef real* labels = load_tile(work, DENSE_LABELS, 0.0)
    multiply_tile(work, labels, labels, read_tile(work, CLASS_WEIGHT))
    return buffered(work, labels)


cdef Source smoothing_targets(Options* loss, Work* work) noexcept nogil:
    """The class weights inside `where`; absent if they are all 1, or without smoothing."""
    if loss.smoothing == 0:
        return buffered(work, NULL)
    if not (has(work.layout, WHERE) and has(work.layout, CLASS_WEIGHT)):
        return source_of(work, WHERE if has(work.layout, WHERE) else CLASS_WEIGHT)
    cdef real* inside = work.buffers[SMOOTHING_TARGETS]
    multiply_tile(work, inside, read_tile(work, CLASS_WEIGHT), read_tile(work, WHERE))
    return buffered(work, inside)


cdef inline Vec target_term(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil:
    cdef Vec t = read(tiles.u, at)
    sums.first = sums.first + t
    cdef Vec gap = row[SHIFT] * row[UNIT] - read(tiles.z, at) * row[UNIT]
    sums.second = add_product_where(t != 0.0, sums.second, t, gap)
    return t


cdef inline Vec gap_term(Inputs tiles, Place at, const Vec* row, Sums* sums) noexcept nogil:
    sums.second = sums.second + (row[SHIFT] - read_or(tiles.z, at, row[SHIFT])) * row[UNIT]
    return sums.second


cdef void measure_targets(
    Work* work, Source t, double unit, Stats* stats, bint smoothing
) noexcept nogil:
    """Sum the targets times `unit`. Absent targets are all 1."""
    cdef Targets* targets
    cdef Inputs tiles = pair(main_buffer(work), t)
    cdef Vec classes = Vec(<double>work.tile.classes)
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        set_rows(work, UNIT, g, Vec(unit))
    if t.data == NULL:
        sum_strips(work, gap_term, tiles, UNPADDED)
    else:
        sum_strips(work, target_term, tiles, UNPADDED)
    for g in range(work.row_vectors):
        targets = &stats[g].smoothing if smoothing else &stats[g].labels
        targets.mass = sum_of(
            (classes if t.data == NULL else per_row(work, work.first, g, False)) * unit
        )
        targets.gap = row_sum(work, work.second, g)


cdef inline void position_labels(Work* work, Py_ssize_t stride) noexcept nogil:
    cdef Tile tile = work.tile
    cdef const char* labels = work.pointers[INDEX_LABELS]
    cdef int32_t row, rows = tile.rows, spare = work.layout.tile_size
    cdef int32_t row_step = tile.pitch if tile.along else 1
    cdef int32_t class_step = 1 if tile.along else tile.pitch
    cdef uint64_t c, first_class = work.first_class
    cdef int32_t* positions = scratch_of(work).label_positions
    cdef uint32_t at
    for row in range(rows):
        c = <uint64_t>label_of(labels, stride, row) - first_class
        at = <uint32_t>c * class_step + row * row_step
        positions[row] = <int32_t>at if c < <uint64_t>tile.classes else spare


cdef void locate_labels(Work* work) noexcept nogil:
    """Find each row's label in the tile. One in another block gets the spare place after it."""
    cdef Py_ssize_t stride = work.layout.operands[INDEX_LABELS].row_stride
    if stride == sizeof(int64_t):  # a loop of its own, which the compiler vectorises
        position_labels(work, sizeof(int64_t))
    else:
        position_labels(work, stride)


cdef void measure_label_logits(Work* work, real* z, Stats* stats) noexcept nogil:
    """Read z at each row's label; -inf if that lies in another block."""
    cdef Py_ssize_t row, rows = work.tile.rows
    cdef Scratch* own = scratch_of(work)
    locate_labels(work)
    z[work.layout.tile_size] = -INFINITY
    store(own.label_logits + (work.row_vectors - 1) * LANES, Vec(0.0))
    for row in range(rows):
        own.label_logits[row] = z[own.label_positions[row]]
    for row in range(work.row_vectors):
        stats[row].label_logit = load(own.label_logits + row * LANES)


cdef enum:
    ARGMAX_UNIT = 4096
    NO_CLASS = 1 << 22  # beyond any position in a tile


cdef void measure_argmax(Work* work, Stats* stats) noexcept nogil:
    """The first NaN, or else the first maximum, has the largest of keys that fall in order."""
    cdef Tile tile = work.tile
    cdef Py_ssize_t strip, i
    cdef Vec shift, key, best, value
    for strip in range(tile.strips):
        shift = coefficient_at(work, SHIFT, tile.along, strip if tile.along else strip * LANES)
        key = -lane_numbers() if tile.along else Vec(0.0)
        best = Vec(-NO_CLASS)
        for i in range(tile.vectors):
            value = read(main_buffer(work), place(tile.along, strip, i, False, 0))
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


cdef void measure_loss(Work* work, void* data) noexcept nogil:
    cdef Stats* stats = <Stats*>data
    cdef Options* loss = <Options*>work.options
    cdef real* z = work.buffers[X]
    cdef Py_ssize_t g
    measure_max(work, &loss.logits, NULL)
    if has(work.layout, INDEX_LABELS):
        measure_label_logits(work, z, stats)
    else:
        measure_targets(work, dense_targets(work), 1, stats, False)
    if loss.smoothing != 0:
        measure_targets(work, smoothing_targets(loss, work), loss.unit, stats, True)
    if has(work.layout, WHERE):
        count_inside(work, loss.smoothing != 0)
        for g in range(work.row_vectors):
            stats[g].inside = sum_of(row_vector(work, INSIDE, g))
    if has(work.layout, ARGMAX):
        measure_argmax(work, stats)
    sum_exponentials(work, has(work.layout, OUT) and not recomputes(work))
    for g in range(work.row_vectors):
        stats[g].exps = exp_sums_of(work, g)


cdef inline void merge_targets(
    Targets* targets, Targets* later, Vec drop, Vec later_drop
) noexcept nogil:
    accumulate(&targets.gap, times_unless_zero(total(targets.mass), -drop))
    accumulate(&targets.gap, times_unless_zero(total(later.mass), -later_drop) + total(later.gap))
    accumulate(&targets.mass, total(later.mass))


cdef void merge_loss(Work* work, void* data, void* later_data) noexcept nogil:
    cdef Stats* stats = <Stats*>data
    cdef Stats* later = <Stats*>later_data
    cdef Vec new_max = larger(stats.exps.max, later.exps.max)
    cdef Vec drop = drop_to(stats.exps.max, new_max), later_drop = drop_to(later.exps.max, new_max)
    cdef Mask wins
    if has(work.layout, INDEX_LABELS):
        stats.label_logit = larger(stats.label_logit, later.label_logit)
    else:
        merge_targets(&stats.labels, &later.labels, drop, later_drop)
    if (<Options*>work.options).smoothing != 0:
        merge_targets(&stats.smoothing, &later.smoothing, drop, later_drop)
    if has(work.layout, WHERE):
        accumulate(&stats.inside, total(later.inside))
    if has(work.layout, ARGMAX):
        # A part of -inf has the lowest number for its maximum, but no entry that equals it.
        wins = (drop < 0.0) | ((stats.exps.top.value == 0.0) & (later.exps.top.value > 0.0))
        # `below` is NaN exactly if the part holds one.
        wins = wins | (later.exps.below.value != later.exps.below.value)
        wins = wins & (stats.exps.below.value == stats.exps.below.value)
        stats.argmax_high = select(wins, later.argmax_high, stats.argmax_high)
        stats.argmax_low = select(wins, later.argmax_low, stats.argmax_low)
    merge_exp_sums(&stats.exps, &later.exps, LIFT)
