# The searches of ranking.pxd. A cut is found by bisection, with a vector pass for each step.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

from xentops.kernels.rows.whole_rows cimport BLOCK, Block, Row, block_of, row_in_memory
from xentops.kernels.simd.lanes cimport lane_bits, lowest_bit, over_lanes
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, add_where, ceil_div, larger, load, real, select, store,
)

cdef enum:
    WORD = 64  # entries whose comparisons are walked together
    EVEN_STEPS = 10  # after these, every other step halves the number of floats in the range

# Two lots of a row's entries: those above a value, and the rest.
cdef struct Split:
    Py_ssize_t above
    real least_above
    real largest_below
    bint has_nan

cdef struct Tally:
    Vec above
    Vec negated_least
    Vec largest


cdef inline void tally(Tally* sums, Vec z, Vec value, bint survey) noexcept nogil:
    cdef Mask above = z > value
    cdef Vec nothing = Vec(-INFINITY)
    sums.above = add_where(above, sums.above, Vec(1.0))
    sums.negated_least = larger(select(above, -z, nothing), sums.negated_least)
    sums.largest = larger(z if survey else select(above, nothing, z), sums.largest)
    if survey:
        sums.above = select(z == z, sums.above, z)


cdef inline Split split_at(const Row* row, real value, bint survey) noexcept nogil:
    """A `survey` looks for NaN, and takes `largest_below` from all entries."""
    cdef Tally even = Tally(Vec(0.0), Vec(-INFINITY), Vec(-INFINITY)), odd = even
    cdef Split split = Split(0, 0, 0, False)
    cdef Py_ssize_t b, i, vectors
    cdef Block block
    cdef real above
    for b in range(ceil_div(row.whole.n, BLOCK)):
        block = block_of(row, b * BLOCK)
        vectors, even.above, odd.above = ceil_div(block.n, LANES), Vec(0.0), Vec(0.0)
        for i in range(vectors // 2):
            tally(&even, load(block.z + 2 * i * LANES), Vec(value), survey)
            tally(&odd, load(block.z + (2 * i + 1) * LANES), Vec(value), survey)
        if vectors % 2:
            tally(&even, load(block.z + (vectors - 1) * LANES), Vec(value), survey)
        above = over_lanes(even.above + odd.above, False)
        if above != above:
            return Split(0, 0, 0, True)
        split.above += <Py_ssize_t>above
    split.least_above = -over_lanes(larger(even.negated_least, odd.negated_least), True)
    split.largest_below = over_lanes(larger(even.largest, odd.largest), True)
    return split


cdef Py_ssize_t end_of_ties(const Row* row, real value, Py_ssize_t wanted) noexcept nogil:
    """Return the index after that many entries equal to the value."""
    cdef Py_ssize_t b, i
    cdef Block block
    cdef unsigned bits
    for b in range(ceil_div(row.whole.n, BLOCK)):
        block = block_of(row, b * BLOCK)
        for i in range(ceil_div(block.n, LANES)):
            bits = lane_bits(load(block.z + i * LANES) == Vec(value))
            while bits:
                wanted -= 1
                if wanted == 0:
                    return block.first + i * LANES + lowest_bit(bits) + 1
                bits &= bits - 1
    return row.whole.n


cdef bint find_cut(const Row* row, Py_ssize_t k, Py_ssize_t most, Cut* cut) noexcept nogil:
    cdef Split split = split_at(row, -INFINITY, True)
    cdef real middle, low = -INFINITY, high = split.largest_below  # entries, around number k
    cdef Py_ssize_t above = 0, step = 0  # above `high`
    cdef int64_t a, b
    if split.has_nan or high == INFINITY:
        return False
    split.largest_below = low
    while not k <= split.above <= most:
        if split.above < k:
            high, above = split.largest_below, split.above
        else:
            low = split.least_above
        if not low < high:
            cut[0] = cut_at(high, end_of_ties(row, high, k - above))
            return True
        middle, step = low / 2 + high / 2, step + 1
        if not low <= middle < high or (step > EVEN_STEPS and step % 2):
            a, b = ordinal(low), ordinal(high)
            middle = from_ordinal((a >> 1) + (b >> 1) + (a & b & 1))
        split = split_at(row, middle, False)
        if step > 160:  # only if another thread is changing the input
            return False
    cut[0] = cut_at(split.least_above, row.whole.n)
    return True


cdef inline uint64_t not_below(const real* z, Py_ssize_t vectors, real value) noexcept nogil:
    cdef uint64_t bits = 0
    cdef Py_ssize_t i
    for i in range(vectors):
        bits |= <uint64_t>lane_bits(~(load(z + i * LANES) < Vec(value))) << i * LANES
    return bits


cdef bint append(
    Leaders* leaders, Block block, const Py_ssize_t* indices, Cut cut, Py_ssize_t room
) noexcept nogil:
    """Add the entries ahead of a cut, which counts from the block's start. If there are too many
    or one is NaN, add none. The block may be the leaders' own memory, with their `indices`."""
    cdef Py_ssize_t at, first = 0, n = leaders.n
    cdef uint64_t bits
    cdef real z, least
    while first < block.n:
        least = cut.value if first < cut.end else cut.next
        if block.n - first >= WORD:
            bits = not_below(block.z + first, WORD // LANES, least)
        else:
            bits = not_below(block.z + first, ceil_div(block.n - first, LANES), least)
        while bits:
            at, bits = first + lowest_bit(bits), bits & bits - 1
            z = block.z[at]
            if at >= cut.end and z == cut.value:
                continue
            if n == room or z != z:
                return False
            leaders.z[n] = z
            leaders.indices[n] = block.first + at if indices == NULL else indices[at]
            n += 1
        first += WORD
    leaders.n = n
    return True


cdef bint thin_out(Leaders* leaders, Py_ssize_t k, Py_ssize_t most, Cut* cut) noexcept nogil:
    cdef Row row = row_in_memory(leaders.z, leaders.n, 0)
    store(leaders.z + leaders.n, Vec(-INFINITY))
    if leaders.n <= most:
        return True
    if not find_cut(&row, k, most, cut):
        return False
    leaders.n = 0
    append(leaders, row.whole, leaders.indices, cut[0], most)
    store(leaders.z + leaders.n, Vec(-INFINITY))
    return True


cdef bint collect_exactly(const Row* row, Py_ssize_t k, Leaders* leaders) noexcept nogil:
    """Take more passes, but no spare memory."""
    cdef Py_ssize_t b
    cdef Cut cut
    if not find_cut(row, k, k, &cut):
        return False
    for b in range(ceil_div(row.whole.n, BLOCK)):
        append(leaders, block_of(row, b * BLOCK), NULL, cut, k)
        cut.end -= BLOCK
    return leaders.n == k


cdef bint find_leaders(
    const Row* row, Py_ssize_t k, Py_ssize_t most, void* memory, Leaders* leaders
) noexcept nogil:
    """One pass, which takes only what beats the k best so far."""
    cdef Py_ssize_t b, loose = with_slack(k), room = leaders_room(k, row.whole.n) - LANES
    cdef Cut cut = cut_at(-INFINITY, 0)
    cdef bint has_cut = False
    cdef Block block
    cdef Row part
    leaders.z, leaders.n = <real*>memory, 0
    leaders.indices = <Py_ssize_t*>(leaders.z + room + LANES)
    if k >= BLOCK:
        return collect_exactly(row, k, leaders)
    for b in range(ceil_div(row.whole.n, BLOCK)):
        block = block_of(row, b * BLOCK)
        cut.end = 0 if has_cut else block.n
        if (block.n > loose and not has_cut) or not append(leaders, block, NULL, cut, room):
            part, has_cut = row_in_memory(block.z, block.n, 0), True
            if block.n <= loose or not find_cut(&part, k, loose, &cut):
                return False
            append(leaders, block, NULL, cut, room)
        if leaders.n > 2 * loose:
            has_cut = True
            if not thin_out(leaders, k, loose, &cut):
                return False
    return thin_out(leaders, k, most, &cut) and leaders.n >= k


cdef Vec sort_across(
    const real* z, Py_ssize_t pitch, Py_ssize_t n, Py_ssize_t k, Vec* values, Vec* indices
) noexcept nogil:
    """Insert each class, from the last place forwards."""
    cdef Vec own, number, value, index, previous, nans = Vec(0.0)
    cdef Py_ssize_t i, place
    cdef Mask beats
    for i in range(n):
        own, number = load(z + i * pitch), Vec(<real>i)
        nans = select(own == own, nans, own)
        value, index = own, number  # what a place gets unless the one before it moves back
        if i >= k:
            value = larger(own, values[k - 1])
            index = select(own > values[k - 1], number, indices[k - 1])
        for place in range(min(i, k - 1), 0, -1):
            previous = values[place - 1]
            beats = own > previous
            values[place] = select(beats, previous, value)
            indices[place] = select(beats, indices[place - 1], index)
            value, index = larger(own, previous), select(beats, number, indices[place - 1])
        values[0], indices[0] = value, index
    return nans
