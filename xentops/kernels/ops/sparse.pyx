# The product of a matrix in compressed rows, or of its transpose, with a dense matrix.
#
# Every entry of the result is summed by one thread, in an order that only the data decide. The
# dense matrices go in panels of columns: a few vectors wide if their rows are contiguous, else one.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memset

from xentops.kernels.simd.dtypes cimport native_type, type_code, widen
from xentops.kernels.simd.vec cimport (
    LANES, Vec, ceil_div, keep_subnormals, load_some, prefetch_near, real, select, store,
    store_some,
)
from xentops.runtime.threads cimport divides_well, run, threads_for

cnp.import_array()

cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll" (uint64_t)

cdef enum:
    PANEL = 4  # vectors
    RUN = 64  # terms added in a row, which bounds the rounding error; one per bit of a word
    AHEAD = 24  # entries between a prefetch and its use
    BATCH = 512
    # The most frequent columns are summed apart, and added to the result after each epoch.
    # Otherwise a common word's terms would drown in their own total.
    SLOTS = 1024
    EPOCH_ROWS = 1024
    EPOCH_ENTRIES = 8192

cdef struct Dense:
    real* data
    Py_ssize_t line, step  # between rows and between columns, in values

cdef struct Product:
    const char* starts
    const char* indices
    bint wide  # both are int64, not int32
    const char* values
    int code
    Py_ssize_t value_bytes, rows, entries
    Dense b, out
    Py_ssize_t columns, panel, parts
    bint strong
    const int64_t* frequent  # the column in each slot, or -1
    Py_ssize_t slots

cdef struct Term:
    real* to
    const real* line
    real value


cdef inline Py_ssize_t index_at(const char* array, bint wide, Py_ssize_t i) noexcept nogil:
    return (<const int64_t*>array)[i] if wide else (<const int32_t*>array)[i]


cdef inline const real* values_at(
    const Product* p, Py_ssize_t first, Py_ssize_t n, real* buffer
) noexcept nogil:
    if p.code == native_type():
        return <const real*>p.values + first
    widen(p.values + first * p.value_bytes, p.code, p.value_bytes, buffer, n)
    return buffer


# Below, `vectors` is a constant: those of the panel, or 0 for a single column.

cdef inline Vec fetch(const real* line, int j, int vectors, Py_ssize_t width) noexcept nogil:
    if vectors == 0:
        return Vec(line[0])
    return load_some(line + j * LANES, LANES if j < vectors - 1 else width - j * LANES)


cdef inline void add_to(real* line, int j, int vectors, Py_ssize_t width, Vec x) noexcept nogil:
    cdef real[LANES] lanes
    x = x + fetch(line, j, vectors, width)
    if vectors == 0:
        store(lanes, x)
        line[0] = lanes[0]
    else:
        store_some(line + j * LANES, LANES if j < vectors - 1 else width - j * LANES, x)


cdef inline void prefetch_line(const real* line, int vectors, Py_ssize_t width) noexcept nogil:
    prefetch_near(line)
    if vectors:
        prefetch_near(line + width - 1)


cdef inline Vec product_of(real value, Vec x, bint strong) noexcept nogil:
    if strong:
        return select((x != 0.0) & (Vec(value) != 0.0), x * Vec(value), Vec(0.0))
    return x * Vec(value)


cdef inline void gather_panel(
    Product p, Py_ssize_t first_row, Py_ssize_t last_row, int vectors, Py_ssize_t width
) noexcept nogil:
    cdef real[RUN] buffer
    cdef Vec[PANEL] sums
    cdef const real* values
    cdef const real* line
    cdef Py_ssize_t row, i, n, end, later, at = index_at(p.starts, p.wide, first_row)
    cdef int j
    for row in range(first_row, last_row):
        end = index_at(p.starts, p.wide, row + 1)
        while at < end:
            n = min(end - at, <Py_ssize_t>RUN)
            values = values_at(&p, at, n, buffer)
            for j in range(max(vectors, 1)):
                sums[j] = Vec(0.0)
            for i in range(n):
                later = index_at(p.indices, p.wide, min(at + i + AHEAD, p.entries - 1))
                prefetch_line(p.b.data + later * p.b.line, vectors, width)
                line = p.b.data + index_at(p.indices, p.wide, at + i) * p.b.line
                for j in range(max(vectors, 1)):
                    sums[j] = sums[j] + product_of(
                        values[i], fetch(line, j, vectors, width), p.strong
                    )
            for j in range(max(vectors, 1)):
                add_to(p.out.data + row * p.out.line, j, vectors, width, sums[j])
            at += n


cdef inline Product panel_at(const Product* whole, Py_ssize_t panel) noexcept nogil:
    cdef Product p = whole[0]
    p.b.data += panel * p.panel * p.b.step
    p.out.data += panel * p.panel * p.out.step
    p.columns = min(p.panel, p.columns - panel * p.panel)
    return p


cdef Py_ssize_t row_after(const Product* p, Py_ssize_t work) noexcept nogil:
    """Return the first row with this many rows and entries before it."""
    cdef Py_ssize_t middle, low = 0, high = p.rows
    while low < high:
        middle = (low + high) // 2
        if middle + index_at(p.starts, p.wide, middle) - index_at(p.starts, p.wide, 0) < work:
            low = middle + 1
        else:
            high = middle
    return low


cdef void gather(void* job, Py_ssize_t start, Py_ssize_t stop, char* _scratch) noexcept nogil:
    cdef const Product* whole = <Product*>job
    cdef Py_ssize_t panel, first = row_after(whole, start), last = row_after(whole, stop)
    cdef Product p
    keep_subnormals()
    for panel in range(ceil_div(whole.columns, whole.panel)):
        p = panel_at(whole, panel)
        if p.columns == 1:
            gather_panel(p, first, last, 0, 1)
        elif p.columns <= LANES:
            gather_panel(p, first, last, 1, p.columns)
        elif p.columns <= 2 * LANES:
            gather_panel(p, first, last, 2, p.columns)
        elif p.columns <= 3 * LANES:
            gather_panel(p, first, last, 3, p.columns)
        else:
            gather_panel(p, first, last, 4, p.columns)


cdef inline void add_some_terms(
    const Term* terms, Py_ssize_t n, bint strong, int vectors, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t i
    cdef Term term
    cdef int j
    for i in range(min(n, <Py_ssize_t>AHEAD)):
        prefetch_line(terms[i].to, vectors, width)
    for i in range(n):
        prefetch_line(terms[min(i + AHEAD, n - 1)].to, vectors, width)
        term = terms[i]
        for j in range(max(vectors, 1)):
            add_to(
                term.to, j, vectors, width,
                product_of(term.value, fetch(term.line, j, vectors, width), strong),
            )


cdef void add_terms(const Product* p, const Term* terms, Py_ssize_t n) noexcept nogil:
    if p.columns == 1:
        add_some_terms(terms, n, p.strong, 0, 1)
    elif p.columns <= LANES:
        add_some_terms(terms, n, p.strong, 1, p.columns)
    elif p.columns <= 2 * LANES:
        add_some_terms(terms, n, p.strong, 2, p.columns)
    elif p.columns <= 3 * LANES:
        add_some_terms(terms, n, p.strong, 3, p.columns)
    else:
        add_some_terms(terms, n, p.strong, 4, p.columns)


cdef inline Py_ssize_t owner(Py_ssize_t column, Py_ssize_t parts) noexcept nogil:
    """Deal out the columns evenly, whichever are frequent, in groups that fill cache lines."""
    cdef uint32_t mixed = <uint32_t>(column >> 5) * <uint32_t>2654435769U
    return (mixed >> 16) * <uint32_t>parts >> 16


cdef inline uint64_t owned_entries(
    const Product* p, Py_ssize_t first, Py_ssize_t n, Py_ssize_t part
) noexcept nogil:
    cdef uint64_t bits = 0
    cdef Py_ssize_t i
    if p.parts == 1:
        return ~bits >> (RUN - n)
    for i in range(n):
        bits |= <uint64_t>(owner(index_at(p.indices, p.wide, first + i), p.parts) == part) << i
    return bits


cdef void scatter_panel(Product p, Py_ssize_t part, real* apart) noexcept nogil:
    """Read all entries, and add those in the columns that this part owns."""
    cdef real[RUN] buffer
    cdef Term[BATCH + RUN] terms
    cdef const real* values
    cdef const real* line
    cdef size_t own, mask
    cdef uint64_t owned
    cdef Py_ssize_t row, i, n, end, column, slot, count = 0, epoch_row = 0
    cdef Py_ssize_t at = index_at(p.starts, p.wide, 0), epoch_at = at
    cdef Py_ssize_t pitch = 1 if p.columns == 1 else ceil_div(p.columns, LANES) * LANES
    memset(apart, 0, p.slots * pitch * sizeof(real))
    for row in range(p.rows):
        end, line = index_at(p.starts, p.wide, row + 1), p.b.data + row * p.b.line
        while at < end:
            n = min(end - at, <Py_ssize_t>RUN)
            values = values_at(&p, at, n, buffer)
            owned = owned_entries(&p, at, n, part)
            while owned:  # without other branches, which could not be predicted
                i, owned = lowest_bit(owned), owned & (owned - 1)
                column = index_at(p.indices, p.wide, at + i)
                slot = column & (p.slots - 1)
                own = <size_t>(p.out.data + column * p.out.line)
                mask = -<size_t>(p.frequent[slot] == column)
                terms[count].to = <real*>(own ^ ((own ^ <size_t>(apart + slot * pitch)) & mask))
                terms[count].line, terms[count].value = line, values[i]
                count += 1
            at += n
            if count >= BATCH:
                add_terms(&p, terms, count)
                count = 0
        if row == p.rows - 1 or (row - epoch_row >= EPOCH_ROWS and at - epoch_at >= EPOCH_ENTRIES):
            for slot in range(p.slots):
                column = p.frequent[slot]
                terms[count] = Term(p.out.data + column * p.out.line, apart + slot * pitch, 1)
                count += (column >= 0) & (owner(column, p.parts) == part)
                if count >= BATCH or slot == p.slots - 1:
                    add_terms(&p, terms, count)
                    count = 0
            memset(apart, 0, p.slots * pitch * sizeof(real))
            epoch_row, epoch_at = row, at


cdef void scatter(void* job, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef const Product* whole = <Product*>job
    cdef Py_ssize_t item, panels = ceil_div(whole.columns, whole.panel)
    keep_subnormals()
    for item in range(start, stop):
        scatter_panel(panel_at(whole, item % panels), item // panels, <real*>scratch)


cdef void elect_frequent(const Product* p, int64_t* frequent) noexcept nogil:
    """Give each slot to the column that has the majority there, in a sample of the entries."""
    cdef int[SLOTS] votes
    cdef Py_ssize_t i, column, slot, first = index_at(p.starts, p.wide, 0), n = p.entries - first
    for slot in range(p.slots):
        frequent[slot], votes[slot] = -1, 0
    for i in range(min(n // 16, 8 * SLOTS) if p.slots > 1 else 0):
        column = index_at(p.indices, p.wide, first + i * 2654435761LL % n)
        slot = column & (p.slots - 1)
        frequent[slot] = frequent[slot] if votes[slot] else column
        votes[slot] += 1 if frequent[slot] == column else -1


cdef void clear(void* data, Py_ssize_t start, Py_ssize_t stop, char* _scratch) noexcept nogil:
    memset(<real*>data + start, 0, (stop - start) * sizeof(real))


cdef Dense dense(cnp.ndarray matrix) noexcept:
    cdef Py_ssize_t size = sizeof(real)
    return Dense(<real*>matrix.data, matrix.strides[0] // size, matrix.strides[1] // size)


def sparse_product(
    cnp.ndarray starts, cnp.ndarray indices, cnp.ndarray values, bint transposed, cnp.ndarray b,
    cnp.ndarray out, bint adds, bint strong,
):
    """Put or add the product with `b` into `out`, which is contiguous in either order.

    The three arrays are contiguous and checked. If `strong`, a zero cancels infinity and NaN.
    """
    cdef Product p
    cdef int64_t[SLOTS] frequent
    p.starts, p.indices, p.wide = starts.data, indices.data, cnp.PyArray_ITEMSIZE(indices) == 8
    p.values, p.code, p.value_bytes = values.data, type_code(values), cnp.PyArray_ITEMSIZE(values)
    p.rows = starts.shape[0] - 1
    p.entries = index_at(p.starts, p.wide, p.rows)
    p.b, p.out, p.columns, p.strong = dense(b), dense(out), b.shape[1], strong
    p.panel = PANEL * LANES if p.b.step == p.out.step == 1 else 1
    cdef Py_ssize_t items = p.rows + p.entries - index_at(p.starts, p.wide, 0)
    cdef Py_ssize_t panels = ceil_div(p.columns, p.panel), work = items * (8 * panels + p.columns)
    if not adds:
        run(clear, out.data, cnp.PyArray_SIZE(out), cnp.PyArray_SIZE(out), 0)
    if not transposed:
        run(gather, &p, items, work, 0)
        return
    p.frequent = frequent
    p.slots = SLOTS if p.rows > EPOCH_ROWS and items > EPOCH_ENTRIES else 1
    elect_frequent(&p, frequent)
    p.parts = threads_for(work)
    if divides_well(panels, <int>p.parts):
        p.parts = 1
    run(scatter, &p, panels * p.parts, work, p.slots * PANEL * sizeof(Vec))
