# Sums, maxima and products: c[i, j] = fold over k of a and b, for a tile of (i, j) in registers.
#
# If the result keeps the lanes' axis, the loops are (lanes, k, i) and j counts vectors. If that
# axis is folded, they are (lanes, j, i), k counts vectors, and the tile's lanes are folded last.

from libc.math cimport INFINITY

from xentops.kernels.blocks.steps cimport Nest
from xentops.kernels.simd.arithmetic cimport all_lanes
from xentops.kernels.simd.math cimport strong_product
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, add_where, ceil_div, larger, load, load_first, max_each, prefetch, real,
    select, store_some, sum_each,
)
from xentops.runtime.threads cimport CACHE_LINE

cdef enum:  # what is folded; the first detail
    SUM  # b
    MAXIMUM  # b
    SUM_BELOW_ONE  # b, where it is not 1
    PAIRED  # a[j] * b[j]
    SHARED  # a[i] * b[j]
    SCALAR  # a[i] * b[j], with one number of a for all lanes

cdef enum:  # the second detail
    ADDS = 1  # to what the result holds
    STRONG = 2  # a zero factor cancels infinity and NaN

cdef enum:
    TALL = 6
    SUM_RUN = 32  # terms added in a row, which bounds the rounding error
    PRODUCT_RUN = 128

# Tiles of one size, one after another.
cdef struct Patches:
    char* c  # contiguous along j
    const char* a
    const char* b
    Py_ssize_t ci, ai, aj, ak, bj, bk
    Py_ssize_t count, c_next, a_next, b_next
    Py_ssize_t terms
    Py_ssize_t last_lanes  # of the last column
    Py_ssize_t extra_lanes  # of a further term
    bint adds, strong
    const char** ahead
    Py_ssize_t pace

ctypedef Vec[4] PatchRow


cdef inline int widest_patch(int height) noexcept nogil:
    return 4 if sizeof(Vec) == 64 or height <= 2 else 2  # for 32 registers, or 16


cdef inline Vec nothing_for(int fold) noexcept nogil:
    return Vec(-INFINITY if fold == MAXIMUM else 0.0)


cdef inline Vec term_at(const char* at, int fold, Py_ssize_t lanes) noexcept nogil:
    if fold == SCALAR:
        return Vec((<const real*>at)[0])
    if lanes == LANES:
        return load(<const real*>at)
    return load_first(<const real*>at, lanes, nothing_for(fold))


cdef inline Vec joined(Vec a, Vec b, int fold) noexcept nogil:
    return select(a != a, a, larger(a, b)) if fold == MAXIMUM else a + b


cdef inline void deposit(char* c, Py_ssize_t lanes, Vec value, int fold, bint adds) noexcept nogil:
    store_some(<real*>c, lanes, joined(value, term_at(c, SUM, lanes), fold) if adds else value)


cdef inline void deposit_column(
    PatchRow* folded, int j, char* c, Py_ssize_t ci, int fold, int height, Py_ssize_t lanes,
    bint adds,
) noexcept nogil:
    cdef int i
    if adds:
        for i in range(height):
            folded[i][j] = joined(folded[i][j], term_at(c + i * ci, SUM, lanes), fold)
    for i in range(height):
        store_some(<real*>(c + i * ci), lanes, folded[i][j])


cdef void fold_strongly(
    const Patches* p, Py_ssize_t patch, int fold, int height, int width
) noexcept nogil:
    cdef const char* a = p.a + patch * p.a_next
    cdef const char* b = p.b + patch * p.b_next
    cdef char* c = p.c + patch * p.c_next
    cdef Py_ssize_t i, j, k, lanes, some
    cdef Vec folded
    for i in range(height):
        for j in range(width):
            folded, lanes = Vec(0.0), p.last_lanes if j == width - 1 else LANES
            for k in range(p.terms + (p.extra_lanes > 0)):
                some = lanes if k < p.terms else p.extra_lanes
                folded = folded + strong_product(
                    term_at(a + i * p.ai + j * p.aj + k * p.ak, fold, some),
                    term_at(b + j * p.bj + k * p.bk, SUM, some),
                )
            deposit(c + i * p.ci + j * sizeof(Vec), lanes, folded, fold, p.adds)


cdef inline void fold_term(
    PatchRow* folded, const Patches* p, const char* a, const char* b, int fold, int height,
    int width, Py_ssize_t lanes, Py_ssize_t last_lanes,
) noexcept nogil:
    cdef Py_ssize_t bj = sizeof(Vec) if fold == SCALAR else p.bj
    cdef PatchRow y
    cdef Vec x
    cdef int i, j
    for j in range(width):
        y[j] = term_at(b + j * bj, min(fold, PAIRED), last_lanes if j == width - 1 else lanes)
    for i in range(height):
        if fold > PAIRED:
            x = term_at(a + i * p.ai, fold, lanes)
        for j in range(width):
            if fold == PAIRED:
                x = term_at(a + j * p.aj, fold, last_lanes if j == width - 1 else lanes)
            if fold >= PAIRED:
                folded[i][j] = folded[i][j] + x * y[j]
            elif fold == SUM_BELOW_ONE:
                folded[i][j] = add_where(y[j] != 1.0, folded[i][j], y[j])
            else:
                folded[i][j] = joined(y[j], folded[i][j], fold)


cdef inline bint holds_nan(PatchRow* folded, int height, int width) noexcept nogil:
    cdef Mask clean = folded[0][0] == folded[0][0]
    cdef Vec column
    cdef int i, j
    for j in range(width):
        column = folded[0][j]
        for i in range(1, height):
            column = column + folded[i][j]
        clean = clean & (column == column)
    return not all_lanes(clean)


cdef inline void fold_patches(const Patches* p, int fold, int height, int width) noexcept nogil:
    """All arguments but the first are constants, so that a tile stays in registers."""
    cdef PatchRow[TALL] folded
    cdef const char* a
    cdef const char* b
    cdef char* c
    cdef Py_ssize_t patch, _k, ci = p.ci, last_lanes = LANES if fold == SHARED else p.last_lanes
    cdef bint adds = p.adds
    cdef const char* ahead = p.ahead[0]
    cdef int i, j
    for patch in range(p.count):
        a, b, c = p.a + patch * p.a_next, p.b + patch * p.b_next, p.c + patch * p.c_next
        for i in range(height):
            for j in range(width):
                folded[i][j] = nothing_for(fold)
        for _k in range(p.terms):
            fold_term(folded, p, a, b, fold, height, width, LANES, last_lanes)
            a, b = a + p.ak, b + p.bk
            if fold > PAIRED:
                prefetch(ahead)
                if height <= 3:
                    prefetch(ahead + CACHE_LINE)
                ahead += p.pace
        if fold != SCALAR and p.extra_lanes:
            fold_term(folded, p, a, b, fold, height, width, p.extra_lanes, p.extra_lanes)
        if fold >= PAIRED and p.strong and holds_nan(folded, height, width):
            fold_strongly(p, patch, fold, height, width)
            continue
        # Written out, since GCC keeps the tile in memory unless it unrolls every loop over it.
        if width > 1:
            deposit_column(folded, 0, c, ci, fold, height, LANES, adds)
        if width > 2:
            deposit_column(folded, 1, c + sizeof(Vec), ci, fold, height, LANES, adds)
        if width > 3:
            deposit_column(folded, 2, c + 2 * sizeof(Vec), ci, fold, height, LANES, adds)
        c += (width - 1) * sizeof(Vec)
        if last_lanes == LANES:
            deposit_column(folded, width - 1, c, ci, fold, height, LANES, adds)
        else:
            deposit_column(folded, width - 1, c, ci, fold, height, last_lanes, adds)
    p.ahead[0] = ahead


cdef inline void fold_width(const Patches* p, int fold, int height, int width) noexcept nogil:
    if width == 4 and widest_patch(height) == 4:
        fold_patches(p, fold, height, 4)
    elif width == 3 and widest_patch(height) == 4 and fold == SCALAR:
        fold_patches(p, fold, height, 3)
    elif width == 2:
        fold_patches(p, fold, height, 2)
    else:
        fold_patches(p, fold, height, 1)


cdef inline void fold_height(const Patches* p, int fold, int height, int width) noexcept nogil:
    if height == 6:
        fold_width(p, fold, 6, width)
    elif height == 5:
        fold_width(p, fold, 5, width)
    elif height == 4:
        fold_width(p, fold, 4, width)
    elif height == 3:
        fold_width(p, fold, 3, width)
    elif height == 2:
        fold_width(p, fold, 2, width)
    else:
        fold_width(p, fold, 1, width)


cdef void fold_any(const Patches* p, int fold, int height, int width) noexcept nogil:
    if fold == SCALAR:
        fold_height(p, SCALAR, height, width)
    elif fold == SHARED:
        fold_height(p, SHARED, height, width)
    elif fold == PAIRED:
        fold_width(p, PAIRED, 1, width)
    elif fold == SUM:
        fold_width(p, SUM, 1, width)
    elif fold == MAXIMUM:
        fold_width(p, MAXIMUM, 1, width)
    else:
        fold_width(p, SUM_BELOW_ONE, 1, width)


cdef inline int patch_height(const Nest* nest) noexcept nogil:
    """Rows share a tile if they share b. Equal heights leave no short tile at the end."""
    if nest.detail[0] <= PAIRED or nest.loop[2].stride[2]:
        return 1
    return <int>(nest.size[2] if nest.size[2] <= TALL else
                 ceil_div(nest.size[2], ceil_div(nest.size[2], TALL)))


cdef inline int patch_width(int fold, int height, Py_ssize_t left) noexcept nogil:
    cdef int width = <int>min(left, widest_patch(height))
    if fold == SCALAR:
        return 3 if left == 5 and width == 4 else width  # a lone column is slow
    return 2 if width == 3 else width


cdef void fold_keeping_lanes(const Nest* nest) noexcept nogil:
    cdef int width, fold = <int>nest.detail[0], height = patch_height(nest)
    cdef Py_ssize_t run = PRODUCT_RUN if height > 1 else SUM_RUN
    cdef Py_ssize_t k, j = 0, n = nest.size[0], terms = nest.size[1]
    cdef Py_ssize_t whole = nest.size[2] // height, left = nest.size[2] % height
    cdef Patches p
    p.ahead, p.pace = nest.ahead, nest.pace
    p.ci, p.ai = nest.loop[2].stride[0], nest.loop[2].stride[1]
    p.ak, p.bk = nest.loop[1].stride[1], nest.loop[1].stride[2]
    p.aj, p.bj = nest.loop[0].stride[1] * LANES, sizeof(Vec)
    p.c_next, p.a_next, p.b_next = height * p.ci, height * p.ai, nest.loop[2].stride[2]
    p.extra_lanes, p.strong = 0, nest.detail[1] & STRONG
    while j < n:
        width = patch_width(fold, height, ceil_div(n - j, LANES))
        p.last_lanes = min(n - j - (width - 1) * LANES, <Py_ssize_t>LANES)
        k = 0
        while k < terms:
            p.terms, p.adds = min(terms - k, run), k > 0 or nest.detail[1] & ADDS
            p.c, p.count = nest.at[0] + j * sizeof(real), whole
            p.a = nest.at[1] + j * nest.loop[0].stride[1] + k * p.ak
            p.b = nest.at[2] + j * sizeof(real) + k * p.bk
            fold_any(&p, fold, height, width)
            if left:
                p.c, p.a, p.count = p.c + whole * p.c_next, p.a + whole * p.a_next, 1
                fold_any(&p, fold, <int>left, width)
            k += run
        j += width * LANES


cdef inline Vec fold_each(Vec* vectors, Py_ssize_t count, int fold) noexcept nogil:
    """Fold the lanes of each vector into one lane of the result."""
    cdef Vec[LANES] values, unordered
    cdef int lane
    for lane in range(LANES):
        values[lane] = vectors[lane if lane < count else 0]
    if fold != MAXIMUM:
        return sum_each(values)
    for lane in range(LANES):
        unordered[lane] = select(values[lane] != values[lane], values[lane], Vec(0.0))
    return max_each(values) - sum_each(unordered)  # which carries any NaN


cdef void fold_over_lanes(const Nest* nest) noexcept nogil:
    cdef int width, tall, fold = <int>nest.detail[0], height = patch_height(nest)
    cdef Py_ssize_t run = PRODUCT_RUN if height > 1 else SUM_RUN
    cdef Py_ssize_t i, j, k, columns, row, first = 0, vectors = nest.size[0] // LANES
    cdef const char* a
    cdef const char* b
    cdef Vec[TALL][LANES] tile
    cdef Patches p
    p.ahead, p.pace = nest.ahead, nest.pace
    p.ci, p.ai = LANES * sizeof(Vec), nest.loop[2].stride[1]
    p.aj, p.bj = nest.loop[1].stride[1], nest.loop[1].stride[2]
    p.ak = p.bk = sizeof(Vec)
    p.last_lanes, p.strong = LANES, nest.detail[1] & STRONG
    while first < nest.size[1]:
        columns = min(nest.size[1] - first, <Py_ssize_t>LANES)
        i = 0
        while i < nest.size[2]:
            tall = <int>min(nest.size[2] - i, height)
            a = nest.at[1] + i * p.ai + first * p.aj
            b = nest.at[2] + i * nest.loop[2].stride[2] + first * p.bj
            k = 0
            while k == 0 or k < vectors:
                p.terms, p.adds, j = min(vectors - k, run), k > 0, 0
                p.extra_lanes = nest.size[0] % LANES if k + run >= vectors else 0
                while j < columns:
                    width = patch_width(SHARED, height, columns - j)
                    p.count = (columns - j) >> (width >> 1)
                    p.c, p.c_next = <char*>&tile[0][j], width * sizeof(Vec)
                    p.a, p.a_next = a + j * p.aj + k * p.ak, width * p.aj
                    p.b, p.b_next = b + j * p.bj + k * p.bk, width * p.bj
                    fold_any(&p, fold, tall, width)
                    j += p.count * width
                k += run
            for row in range(tall):
                deposit(
                    nest.at[0] + (i + row) * nest.loop[2].stride[0] + first * sizeof(real),
                    columns, fold_each(tile[row], columns, fold), fold, nest.detail[1] & ADDS,
                )
            i += height
        first += LANES


def block_folds():
    """As `block_maps`, by the name of the fold and whether it folds the lanes."""
    return {
        (name, over): (<size_t>fold_over_lanes if over else <size_t>fold_keeping_lanes, 3, which)
        for which, name in enumerate(["sum", "max", "sum_below_one", "paired", "shared", "scalar"])
        for over in (False, True)
    }
