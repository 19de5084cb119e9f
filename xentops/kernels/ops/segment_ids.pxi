# Read ids of any integer dtype, and number or order those that are not sorted.

cdef struct Ids:
    const char* data
    Py_ssize_t stride
    int size  # in bytes, and negative if signed
    const int64_t* order  # in which to read them, or NULL

cdef struct Survey:
    int64_t low
    int64_t high
    bint is_sorted

cdef struct Surveying:
    Ids ids
    Py_ssize_t count
    Survey parts[MOST_PARTS]


cdef inline Ids ids_in(cnp.ndarray array) noexcept:
    cdef int size = cnp.PyArray_ITEMSIZE(array)
    return Ids(array.data, array.strides[0], -size if cnp.PyArray_ISSIGNED(array) else size, NULL)


cdef inline int64_t id_at(Ids ids, Py_ssize_t i) noexcept nogil:
    """A uint64 may wrap, which keeps distinct ids distinct."""
    cdef const char* at = ids.data + ids.stride * (ids.order[i] if ids.order else i)
    if ids.size == 8 or ids.size == -8:
        return (<const int64_t*>at)[0]
    if ids.size == 4 or ids.size == -4:
        return (<const int32_t*>at)[0] if ids.size < 0 else <int64_t>(<const uint32_t*>at)[0]
    if ids.size == 2 or ids.size == -2:
        return (<const int16_t*>at)[0] if ids.size < 0 else <int64_t>(<const uint16_t*>at)[0]
    return (<const int8_t*>at)[0] if ids.size < 0 else <int64_t>(<const uint8_t*>at)[0]


cdef const int64_t* read_ids(
    Ids ids, Py_ssize_t start, Py_ssize_t n, int64_t* buffer
) noexcept nogil:
    """Return n ids, in place if they can be."""
    cdef Py_ssize_t i
    if ids.order == NULL and ids.stride == 8 and ids.size == -8:
        return <const int64_t*>ids.data + start
    if ids.order == NULL and ids.stride == 4 and ids.size == -4:
        for i in range(n):
            buffer[i] = (<const int32_t*>ids.data)[start + i]
    else:
        for i in range(n):
            buffer[i] = id_at(ids, start + i)
    return buffer


cdef Py_ssize_t group_end(Ids ids, Py_ssize_t inside, Py_ssize_t stop) noexcept nogil:
    """Return where the sorted ids first differ from the one at `inside`, or else `stop`."""
    cdef int64_t own = id_at(ids, inside)
    cdef Py_ssize_t step = 1
    while inside + step < stop and id_at(ids, inside + step) == own:
        inside, step = inside + step, 2 * step
    while step > 1:
        step //= 2
        if inside + step < stop and id_at(ids, inside + step) == own:
            inside += step
    return inside + 1


cdef void survey_parts(void* data, Py_ssize_t first, Py_ssize_t last, char* scratch) noexcept nogil:
    """All the parts of a share get the survey of that whole share."""
    cdef Surveying* job = <Surveying*>data
    cdef Py_ssize_t i, n, start = max(job.count * first // MOST_PARTS - 1, 0)
    cdef Py_ssize_t stop = job.count * last // MOST_PARTS
    cdef int64_t low = id_at(job.ids, start), high = low, falls = 0
    cdef const int64_t* ids
    while start < stop - 1:
        n = min(stop - start, <Py_ssize_t>TILE)
        ids = read_ids(job.ids, start, n, <int64_t*>scratch)
        for i in range(1, 0 if falls else n):
            falls |= -<int64_t>(ids[i] < ids[i - 1])
        for i in range(n if falls else 0):
            low, high = min(low, ids[i]), max(high, ids[i])
        high, start = max(high, ids[n - 1]), start + n - 1
    for i in range(first, last):
        job.parts[i] = Survey(low, high, not falls)


cdef Survey survey_of(cnp.ndarray ids) except *:
    cdef Surveying job
    cdef Survey found = Survey(0, -1, True)
    cdef int i
    job.ids, job.count = ids_in(ids), ids.shape[0]
    if job.count:
        run(survey_parts, &job, MOST_PARTS, 2 * job.count, TILE * sizeof(int64_t))
        found = job.parts[0]
        for i in range(1, MOST_PARTS):
            found.low = min(found.low, job.parts[i].low)
            found.high = max(found.high, job.parts[i].high)
            found.is_sorted &= job.parts[i].is_sorted
    return found


def id_range(cnp.ndarray ids):
    """Return the least and the largest of a vector of ids as int64, or 0 and -1 for none."""
    cdef Survey found = survey_of(readable(ids))
    return found.low, found.high


cdef inline int64_t* entry_for(int64_t* table, int bits, int64_t key) noexcept nogil:
    """Find a key's pair in a hash table of (key, number + 1), or the empty one for it."""
    cdef uint64_t at = <uint64_t>key * 0x9e3779b97f4a7c15ULL
    at = (at ^ at >> 32) * 0x9e3779b97f4a7c15ULL >> (64 - bits)
    while table[2 * at] != key and table[2 * at + 1]:
        at = (at + 1) & ((1ULL << bits) - 1)
    return table + 2 * at


cdef cnp.ndarray numbered(cnp.ndarray sparse, Survey* survey):
    """Return ids that count from 0 in order of appearance, and update their survey."""
    cdef Ids ids = ids_in(sparse)
    cdef Py_ssize_t i = 0, j, n = sparse.shape[0], count = 0
    cdef cnp.ndarray numbers = numpy.empty(n, numpy.int64), old, table = numpy.empty(0, numpy.int64)
    cdef int64_t* entry
    cdef int64_t key, previous = 0, falls = 0
    cdef int bits = 8
    while i < n:
        bits += 2 if bits < 18 else 1
        old, table = table, numpy.zeros(2LL << bits, numpy.int64)
        with nogil:
            for j in range(old.shape[0] // 2):
                entry = <int64_t*>old.data + 2 * j
                if entry[1]:
                    memcpy(entry_for(<int64_t*>table.data, bits, entry[0]), entry, 16)
            # A small table stays sparse, since a collision costs more than its cache lines do.
            while i < n and count < 1LL << (bits - (3 if bits < 18 else 1)):
                key = id_at(ids, i)
                entry = entry_for(<int64_t*>table.data, bits, key)
                if not entry[1]:
                    count += 1
                    entry[0], entry[1] = key, count
                (<int64_t*>numbers.data)[i] = entry[1] - 1
                falls, previous, i = falls | (entry[1] < previous), entry[1], i + 1
    survey[0] = Survey(0, count - 1, not falls)
    return numbers


cdef cnp.ndarray counting_order(cnp.ndarray dense, Survey survey):
    """Return the stable order of ids that span few values."""
    cdef Ids ids = ids_in(dense)
    cdef Py_ssize_t i, n = dense.shape[0], span = survey.high - survey.low + 1
    cdef cnp.ndarray order = numpy.empty(n, numpy.int64)
    cdef cnp.ndarray counts = numpy.zeros(span + 1, numpy.int64)
    cdef int64_t* places = <int64_t*>counts.data
    cdef int64_t* place
    with nogil:
        for i in range(n):
            places[id_at(ids, i) - survey.low + 1] += 1
        for i in range(span):
            places[i + 1] += places[i]
        for i in range(n):
            place = places + (id_at(ids, i) - survey.low)
            (<int64_t*>order.data)[place[0]] = i
            place[0] += 1
    return order
