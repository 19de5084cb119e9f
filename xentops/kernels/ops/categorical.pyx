# Draw one class per row. Three ideas keep every probability right, however small.
#
# In a block, class i weighs w = UNITS * exp(z - max). Its floor(w) tickets lie side by side with
# the others', and their sums are exact. After them, each class has one spare ticket, which wins
# with the chance w - floor(w); if it loses, the draw starts again.
#
# The blocks of a long row race: that with the largest mass over an exponential variate wins.
#
# For top_p, unless a row is short enough to sort, a class that was drawn stands if the mass ahead
# of it is less than top_p. If not, the next draw is among those ahead of it. That takes at most
# 1 + log(1 / top_p) draws on average.
#
# Philox's counter is the row's position in C order, and a serial number added to half of the key.

cimport numpy as cnp
from libc.math cimport INFINITY, M_LN2, exp, log, log1p
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from xentops.kernels.rows.driver cimport RowKernel, run_rows
from xentops.kernels.rows.layout cimport PER_ROW, X, Layout, Operand, bind
from xentops.kernels.rows.logits cimport LOGIT_SLOTS, Logits, begin_logits, load_logits
from xentops.kernels.rows.prefetch cimport aim_streams, fetch_for
from xentops.kernels.rows.ranking cimport (
    MOST_SORTED, Cut, Leaders, cut_at, find_cut, find_leaders, is_ahead, leaders_bytes, sort_across,
    sorts_across,
)
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.rows.whole_rows cimport (
    BLOCK, Block, Row, block_of, cut_whole_rows, result_of, row_in_memory, row_of,
)
from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.lanes cimport first_lane, over_lanes
from xentops.kernels.simd.math cimport LIFT, exp_from, integer_unit, lifted_exp_parts, unlift
from xentops.kernels.simd.philox cimport philox
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of, total
from xentops.kernels.simd.vec cimport (
    LANES, WORDS, Mask, Vec, Words, add_bits, add_where, by_precision, ceil_div, integer_below,
    lane_int, larger, load, real, same_words, select, store, subtract_bits, whole_vectors,
)

cnp.import_array()

cdef enum:
    CHOICES = LOGIT_SLOTS
    POSITION  # no array, but strides that lead to a row's position in the draw

cdef enum:
    UNIT_BITS = 18
    UNITS = 1 << UNIT_BITS
    RUN = 64  # classes, whose tickets float32 can count
    RUNS = BLOCK >> 6
    PLAIN_TERMS = 16  # are added before they enter a compensated sum
    MOST_ACROSS = 256  # classes
    MOST_GATHERED = 1024  # for a larger top_k, the whole row is read through a cut
    NOTHING = -1  # to draw

cdef struct Options:
    Logits logits
    uint64_t[2] key
    Py_ssize_t top_k  # 0 for all
    double odds  # of the mass ahead of a class to the rest, from which top_p drops it
    bint failed

# The random words of one row, for one purpose.
cdef struct Bits:
    const uint64_t* key
    uint64_t position
    uint64_t serial
    uint64_t second  # the other half of the last counter's bits

# Some blocks of a row. Their masses are lifted, and relative to `max`.
cdef struct Race:
    double max
    double ahead  # of the cut; these classes take part
    double behind
    Py_ssize_t winner  # a block's first class
    double winner_max
    double winner_lead  # its score, less its maximum
    double[2] padding  # to whole vectors


cdef inline Bits bits_for(const Options* options, uint64_t position, uint64_t use) noexcept nogil:
    return Bits(&options.key[0], position, use << 16, 0)


cdef uint64_t next_word(Bits* bits) noexcept nogil:
    cdef Words[1] low, high
    cdef uint64_t word
    low[0], high[0] = same_words(bits.position), same_words(bits.key[1] + bits.serial // 2)
    bits.serial += 1
    if bits.serial % 2 == 0:
        return bits.second
    philox(bits.key[0], low, high, 1)
    memcpy(&word, low, 8)
    memcpy(&bits.second, high, 8)
    return word


cdef double log_uniform(Bits* bits) noexcept nogil:
    """The log of a uniform number that takes as many words as it needs, so it has no least."""
    cdef uint64_t word = next_word(bits)
    cdef double shift = 0
    while word == 0:
        word, shift = next_word(bits), shift - 64 * M_LN2
    cdef double more = 0 if word >> 53 else next_word(bits) * unlift(64)
    return log((word + more) * unlift(64)) + shift


cdef inline int32_t ticket_of(uint64_t word, uint32_t tickets) noexcept nogil:
    """floor(word * tickets / 2**64)"""
    return ((word >> 32) * tickets + (<uint64_t><uint32_t>word * tickets >> 32)) >> 32


cdef inline Vec weight_of(Vec z, Vec max) noexcept nogil:
    return exp_from(lifted_exp_parts(z - max))


cdef inline Vec tickets_of(Vec weight) noexcept nogil:
    """Round down, or from a whole number perhaps by 1."""
    cdef Vec lowered = weight * (UNITS * unlift(LIFT)) - 0.5
    return (lowered + 1.5 * integer_unit()) - 1.5 * integer_unit()


cdef bint spare_ticket_wins(Block block, Py_ssize_t i, Cut cut, Bits* bits) noexcept nogil:
    cdef Vec z = Vec(block.z[i]), weight = weight_of(z, Vec(block.max))
    cdef double tickets = first_lane(tickets_of(weight))
    cdef double log_chance = <double>block.z[i] - block.max + UNIT_BITS * M_LN2
    if block.z[i] < (cut.value if block.first + i < cut.end else cut.next):
        return False
    if tickets > 0:
        log_chance = log(first_lane(weight) * (UNITS * unlift(LIFT)) - tickets)
    return log_uniform(bits) < log_chance


cdef Py_ssize_t draw_in_block(Work* work, Block block, Cut cut, Bits* bits) noexcept nogil:
    """Return an index into the block, of a class ahead of the cut."""
    cdef real[BLOCK] tickets
    cdef int32_t[RUNS] in_run
    cdef Py_ssize_t run, i, end
    cdef int32_t ticket, whole = 0
    cdef bint is_cut = cut.value > -INFINITY
    cdef uint64_t word = next_word(bits)
    cdef Vec z, own, sums
    cdef real count
    for run in range(ceil_div(block.n, RUN)):
        sums, i, end = Vec(0.0), run * RUN, min((run + 1) * RUN, block.n)
        fetch_for(work, RUN // LANES)
        while i < end:
            z = load(block.z + i)
            own = tickets_of(weight_of(z, Vec(block.max)))
            if is_cut:
                own = select(is_ahead(z, block.first + i, cut), own, Vec(0.0))
            store(tickets + i, own)
            sums, i = sums + own, i + LANES
        count = over_lanes(sums, False)
        if count != count:
            return NOTHING
        in_run[run] = <int32_t>count
        whole += in_run[run]
    if whole == 0:
        return NOTHING
    while True:
        ticket = ticket_of(word, whole + block.n)
        if ticket < whole:
            break
        if spare_ticket_wins(block, ticket - whole, cut, bits):
            return ticket - whole
        word = next_word(bits)
    run = 0
    while ticket >= in_run[run]:
        ticket, run = ticket - in_run[run], run + 1
    i = run * RUN
    while ticket >= <int32_t>tickets[i]:
        ticket, i = ticket - <int32_t>tickets[i], i + 1
    return i


cdef inline Race weigh(Work* work, Block block, Cut cut, Cut limit, bint is_cut) noexcept nogil:
    """Sum the masses ahead of the cut, and from there to the limit."""
    cdef Sum ahead = sum_of(Vec(0.0)), behind = ahead
    cdef Vec z, weight, some_ahead, some_behind
    cdef Py_ssize_t end, i = 0
    cdef Mask leads
    cdef Race race
    while i < block.n:
        some_ahead = some_behind = Vec(0.0)
        end = min(i + PLAIN_TERMS * LANES, block.n)
        if not is_cut:
            fetch_for(work, PLAIN_TERMS)
        while i < end:
            z = load(block.z + i)
            weight = weight_of(z, Vec(block.max))
            if is_cut:
                leads = is_ahead(z, block.first + i, cut)
                some_ahead = add_where(leads, some_ahead, weight)
                if limit.value > -INFINITY:
                    leads = leads | ~is_ahead(z, block.first + i, limit)
                some_behind = add_where(~leads, some_behind, weight)
            else:
                some_ahead = some_ahead + weight
            i += LANES
        accumulate(&ahead, some_ahead)
        accumulate(&behind, some_behind)
    race.max, race.winner, race.winner_max = block.max, block.first, block.max
    race.ahead, race.behind = over_lanes(total(ahead), False), over_lanes(total(behind), False)
    return race


cdef Race enter_race(
    Work* work, const Row* row, Py_ssize_t first, Cut cut, Cut limit, uint64_t position,
    Py_ssize_t attempt,
) noexcept nogil:
    cdef Block block = block_of(row, first)
    cdef Race race
    if cut.value > -INFINITY:
        race = weigh(work, block, cut, limit, True)
    else:
        aim_streams(work, True)
        race = weigh(work, block, cut, limit, False)
        work.n_streams = 0
    cdef uint64_t use = 1 + attempt * ceil_div(row.whole.n, BLOCK) + first // BLOCK
    cdef Bits bits = bits_for(<Options*>work.options, position, use)
    cdef double log_time
    race.winner_lead = 0
    if row.whole.n > BLOCK and race.ahead > 0:
        log_time = log_uniform(&bits)
        if log_time > -40:  # below, -log(1 - u) is u
            log_time = log(-log1p(-exp(log_time)))
        race.winner_lead = log(race.ahead) - log_time
    return race


cdef void merge(Work* _work, void* data, void* later_data) noexcept nogil:
    cdef Race* race = <Race*>data
    cdef Race* later = <Race*>later_data
    cdef double rise = later.winner_max - race.winner_max, top = max(race.max, later.max)
    if later.ahead > 0 and (race.ahead == 0 or rise > race.winner_lead - later.winner_lead):
        race.winner, race.winner_max = later.winner, later.winner_max
        race.winner_lead = later.winner_lead
    cdef double own = exp(race.max - top), other = exp(later.max - top)
    race.ahead = race.ahead * own + later.ahead * other
    race.behind = race.behind * own + later.behind * other
    race.max = top


cdef Race run_race(
    Work* work, const Row* row, Cut cut, Cut limit, uint64_t position, Py_ssize_t attempt
) noexcept nogil:
    cdef Race later, race = enter_race(work, row, 0, cut, limit, position, attempt)
    cdef Py_ssize_t b
    for b in range(1, ceil_div(row.whole.n, BLOCK)):
        later = enter_race(work, row, b * BLOCK, cut, limit, position, attempt)
        merge(work, &race, &later)
    return race


cdef Py_ssize_t draw_in_row(
    Work* work, const Row* row, Cut limit, uint64_t position, const Race* measured
) noexcept nogil:
    """Draw among the classes ahead of the limit. A long row's first race may have been run."""
    cdef const Options* options = <Options*>work.options
    cdef Bits bits = bits_for(options, position, 0)
    cdef Py_ssize_t i, attempt = 0
    cdef Cut cut = limit
    cdef Block block
    cdef Race race
    race.winner, race.ahead = 0, 1
    if row.whole.n > BLOCK:
        race = run_race(work, row, cut, limit, position, 0) if measured == NULL else measured[0]
    while race.ahead > 0:
        block = block_of(row, race.winner)
        i = draw_in_block(work, block, cut, &bits)
        if i == NOTHING:
            break
        if options.odds == INFINITY:
            return block.first + i
        cut, attempt = cut_at(block.z[i], block.first + i), attempt + 1
        race = run_race(work, row, cut, limit, position, attempt)
        if race.ahead < options.odds * race.behind:
            return cut.end
    return NOTHING


cdef inline bint gathers(Py_ssize_t top_k, Py_ssize_t classes) noexcept nogil:
    return 0 < top_k <= min(<Py_ssize_t>MOST_GATHERED, classes // 16)


cdef Py_ssize_t draw_along(Work* work, Py_ssize_t r, const Race* measured) noexcept nogil:
    cdef const Options* options = <Options*>work.options
    cdef uint64_t position = <size_t>result_of(work, POSITION, r)
    cdef real top = over_lanes(work.first[r], True) if work.layout.classes.count == 1 else 0
    cdef Row row = row_of(work, &options.logits, r, top)
    cdef Py_ssize_t i, k = options.top_k
    cdef Cut limit = cut_at(-INFINITY, 0)
    cdef Leaders leaders
    cdef Vec tops = Vec(-INFINITY)
    if k == 0:
        return draw_in_row(work, &row, limit, position, measured)
    fetch_for(work, work.tile.vectors if work.n_streams else 0)
    if not gathers(k, row.whole.n):
        if not find_cut(&row, k, k, &limit):
            return NOTHING
        return draw_in_row(work, &row, limit, position, NULL)
    if not find_leaders(&row, k, k, work.own, &leaders):
        return NOTHING
    for i in range(ceil_div(k, LANES)):
        tops = larger(load(leaders.z + i * LANES), tops)
    row = row_in_memory(leaders.z, k, over_lanes(tops, True))
    i = draw_in_row(work, &row, limit, position, NULL)
    return NOTHING if i == NOTHING else leaders.indices[i]


cdef inline void store_choice(Work* work, Py_ssize_t r, Py_ssize_t choice) noexcept nogil:
    (<int64_t*>result_of(work, CHOICES, r))[0] = choice
    if choice == NOTHING:
        (<Options*>work.options).failed = True


cdef void keep_top_p(Vec* z, Py_ssize_t n, double odds) noexcept nogil:
    """Put -inf in the places that top_p drops, in a vector of sorted rows."""
    cdef Vec[MOST_SORTED] weights, rest
    cdef Vec mass = Vec(0.0)
    cdef Py_ssize_t i
    for i in range(n - 1, -1, -1):
        weights[i] = weight_of(z[i], z[0])
        rest[i] = mass = mass + weights[i]
    mass = weights[0]
    for i in range(1, n):
        z[i] = select(mass < rest[i] * odds, z[i], Vec(-INFINITY))
        mass = mass + weights[i]


cdef Py_ssize_t draw_lane(
    Work* work, const real* z, Py_ssize_t pitch, Py_ssize_t n, real max, uint64_t position
) noexcept nogil:
    """Repeat one row's draw along vectors, where a spare ticket can be handled."""
    cdef real[MOST_ACROSS] row
    cdef Py_ssize_t i
    cdef Bits bits = bits_for(<Options*>work.options, position, 0)
    for i in range(whole_vectors(n)):
        row[i] = z[i * pitch] if i < n else -INFINITY
    return draw_in_block(work, Block(&row[0], 0, n, max), cut_at(-INFINITY, 0), &bits)


cdef void draw_across(Work* work, Py_ssize_t g) noexcept nogil:
    """Draw for a vector of short rows. With top_k or top_p, their leaders are sorted first."""
    cdef const Options* options = <Options*>work.options
    cdef const real* z = work.buffers[X] + g * LANES
    cdef Py_ssize_t i, choice, n = work.tile.classes, pitch = work.tile.pitch
    cdef bint sorts = options.top_k or options.odds < INFINITY
    cdef Vec[MOST_SORTED] values, indices
    cdef Vec[MOST_ACROSS] sums
    cdef uint64_t[LANES] positions, words
    cdef lane_int[LANES] numbers
    cdef Words[2] low, high
    cdef Vec own, rough = Vec(0.0), whole = rough, later = rough, unit = Vec(integer_unit())
    for i in range(LANES):
        positions[i] = <size_t>result_of(work, POSITION, g * LANES + i)
    memcpy(low, positions, sizeof(positions))
    high[0] = high[1] = same_words(options.key[1])
    philox(options.key[0], low, high, LANES // WORDS)
    memcpy(words, low, sizeof(words))
    fetch_for(work, n)
    if sorts:
        rough = sort_across(z, pitch, n, options.top_k or n, values, indices)
        z, pitch, n = <real*>values, LANES, options.top_k or n
        if options.odds < INFINITY:
            keep_top_p(values, n, options.odds)
    for i in range(n):  # the exact sums are integers; the rough one shows NaN
        own = tickets_of(weight_of(load(z + i * pitch), work.first[g]))
        rough = rough + own
        sums[i] = whole = add_bits(whole, subtract_bits(own + unit, unit))
    store(<real*>numbers, whole)
    for i in range(LANES):
        numbers[i] = ticket_of(words[i], <uint32_t>numbers[i] + n)
    own = load(<real*>numbers)
    for i in range(n):
        later = add_where(integer_below(own, sums[i]), later, Vec(1.0))
    own = select(rough > 0.0, Vec(<double>n) - later, Vec(<double>NOTHING))
    for i in range(min(work.tile.rows - g * LANES, <Py_ssize_t>LANES)):
        choice = <Py_ssize_t>(<real*>&own)[i]
        if choice == n:
            choice = draw_lane(work, z + i, pitch, n, (<real*>(work.first + g))[i], positions[i])
        if sorts and choice != NOTHING:
            choice = <Py_ssize_t>(<real*>(indices + choice))[i]
        store_choice(work, g * LANES + i, choice)


cdef void measure(Work* work, void* race) noexcept nogil:
    """Only long rows that keep all their classes leave their first pass to the driver."""
    cdef const Options* options = <Options*>work.options
    cdef Cut everything = cut_at(-INFINITY, 0)
    cdef Row row = row_of(work, &options.logits, 0, 0)
    cdef uint64_t position = <size_t>result_of(work, POSITION, 0)
    if work.layout.classes.count > 1 and options.top_k == 0:
        (<Race*>race)[0] = enter_race(
            work, &row, work.first_class, everything, everything, position, 0
        )


cdef void merge_nothing(Work* _work, void* _race, void* _later) noexcept nogil:
    pass


cdef void finish(Work* work, void* race, bint report) noexcept nogil:
    cdef Py_ssize_t i
    work.n_streams = 0
    if work.layout.classes.count == 1:
        load_logits(work, &(<Options*>work.options).logits, NULL)
        aim_streams(work, True)
    if not work.layout.along:
        for i in range(work.row_vectors):
            draw_across(work, i)
    elif report:
        for i in range(work.tile.rows):
            store_choice(work, i, draw_along(work, i, <Race*>race))


cdef double odds_for(double top_p) noexcept:
    """A mass that misses top_p only by rounding counts as reaching it."""
    cdef double p = max(top_p, 1e-30) * (1 - unlift(52))
    return INFINITY if top_p == 1 else p / (1 - p) * (1 - by_precision(unlift(19), unlift(48)))


def categorical(
    cnp.ndarray logits, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray key, cnp.ndarray out,
    int axis, double scale, Py_ssize_t top_k, double top_p, tuple place,
):
    """Fill the C-ordered int64 `out` by the 16 bytes of `key`, and tell whether all rows had
    something to draw; the others get -1. A top_k of 0 and a top_p of 1 keep all classes.

    For a part of a larger draw, `place` holds its first position and then its strides.
    """
    cdef Layout layout
    cdef Options options
    cdef Operand* position = &layout.operands[<int>POSITION]
    cdef Py_ssize_t dim, n = logits.shape[axis]
    if cnp.PyArray_SIZE(logits) == 0:
        return True
    logits, bias, where, key = readable(logits), readable(bias), readable(where), readable(key)
    options.logits = begin_logits(&layout, logits, <uint64_t>1 << axis, bias, where, scale, 0)
    options.top_k, options.odds, options.failed = top_k * (top_k < n), odds_for(top_p), False
    memcpy(options.key, key.data, sizeof(options.key))
    bind(&layout, CHOICES, out, PER_ROW)
    bind(&layout, POSITION, out, PER_ROW)
    position.data = <char*><size_t>(0 if place is None else place[0])
    for dim in range(logits.ndim):
        position.strides[dim] //= <Py_ssize_t>sizeof(int64_t)
        if place is not None and dim != axis:
            position.strides[dim] = place[dim + (dim < axis)]
    # Sorting changes which class a ticket draws, so that choice is the same on every CPU.
    cdef bint across = n <= min(<int>MOST_ACROSS, 16 * LANES)
    if options.top_k or top_p < 1:
        across = sorts_across(options.top_k or n, n, 12)
    cut_whole_rows(&layout, not across, not options.top_k)
    cdef RowKernel kernel = RowKernel(sizeof(Race), measure, merge, finish, NULL, 0)
    if options.top_k:
        kernel.merge = merge_nothing
        kernel.own_bytes = leaders_bytes(top_k, n) if gathers(top_k, n) else 0
    run_rows(&layout, kernel, &options)
    return not options.failed
