# Dropout, its gradient and Bernoulli draws.
#
# The entry at C-order position 32 * b + 16 * h + 2 * i + w takes word 2 * h + w of Philox's counter
# 8 * b + i, so a draw depends on neither threads, vector width nor memory order.

cimport numpy as cnp
from libc.math cimport ceil
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t, uint8_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from xentops.kernels.boxes.boxes cimport (
    Box, Boxes, Four, Runs, Strided, address, box_number, box_origin, count_boxes, dense_pitches,
    each_run, is_dense_from, is_native_from, read_box, runs_of, volume, write_box,
)
from xentops.kernels.simd.arrays cimport allocate_like, readable
from xentops.kernels.simd.dtypes cimport native_type, type_code
from xentops.kernels.simd.philox cimport DRAW_VECTORS, philox
from xentops.kernels.simd.vec cimport (
    LANES, WORDS, Mask, Vec, Words, keep_subnormals, load, nonzero_bytes, real, same_words, select,
    store, store_words, whole_vectors, words_from,
)
from xentops.runtime.threads cimport run

cnp.import_array()

cdef cnp.dtype NATIVE = cnp.PyArray_DescrFromType(native_type())

cdef enum:
    DRAW_BLOCK = 32
    SAMPLE_TILE = 1024
    SAMPLE_RUN = 256  # along the draw, where a tile also spans the axis that is packed in memory
    SAMPLE_SPAN = 32
    SAMPLE_DIMS = 68

cdef enum:
    SAMPLE_INPUT  # x, dy or the probabilities
    SAMPLE_RESULT
    SAMPLE_MASK
    SAMPLE_POSITION  # no array, but strides that lead to an entry's position in the draw
    SAMPLE_SLOTS

cdef struct SampleAxis:
    Py_ssize_t size
    Py_ssize_t[4] strides  # by slot

cdef struct SampleJob:
    bint draws  # or reads the mask
    uint64_t[2] key
    double p
    bint[4] present  # by slot
    Strided[4] views  # by slot: the axes that tiles span
    Boxes tiles
    int n_outer
    SampleAxis[SAMPLE_DIMS] outer  # the others


cdef inline void philox_vectors(const uint64_t* key, uint64_t first, uint32_t* to) noexcept nogil:
    """Draw for DRAW_VECTORS vectors of counters."""
    cdef Words[DRAW_VECTORS] low, high
    cdef int v, at
    for v in range(DRAW_VECTORS):
        low[v], high[v] = words_from(first + v * WORDS), same_words(key[1])
    philox(key[0], low, high, DRAW_VECTORS)
    for v in range(DRAW_VECTORS):
        at = v * WORDS // 8 * DRAW_BLOCK + v * WORDS % 8 * 2
        store_words(to + at, low[v])
        store_words(to + at + DRAW_BLOCK // 2, high[v])


cdef const uint32_t* draw_words(
    const uint64_t* key, uint64_t position, Py_ssize_t n, uint32_t* buffer
) noexcept nogil:
    """Return the words of n entries from `position`; whole blocks around them are written."""
    cdef Py_ssize_t at = 0, skipped = position % DRAW_BLOCK
    while at < skipped + n:
        philox_vectors(key, (position - skipped + at) // 4, buffer + at)
        at += 4 * DRAW_VECTORS * WORDS
    return buffer + skipped


cdef inline void mark_words(
    const uint32_t* words, double p, bint flipped, uint8_t* mask, Py_ssize_t n
) noexcept nogil:
    """Mark the words w with w + 1/2 < p * 2**32, or the others."""
    cdef uint64_t count = <int64_t>ceil(p * 4294967296.0 - 0.5)
    cdef uint32_t below = count
    cdef uint8_t flip = flipped ^ (count >> 32)
    cdef Py_ssize_t i
    for i in range(n):
        mask[i] = <uint8_t>(words[i] < below) ^ flip


cdef inline void mark_words_each(
    const uint32_t* words, const real* p, uint8_t* mask, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        mask[i] = <int32_t>(words[i] ^ 0x80000000U) + 2147483648.5 < p[i] * 4294967296.0


cdef void draw_mask(
    const SampleJob* job, const Runs* runs, const real* chances, uint8_t* mask, uint32_t* buffer
) noexcept nogil:
    cdef Py_ssize_t i, j, k, at, n = runs.size[3] if runs.strides[3] == 1 else 1
    cdef const uint32_t* words
    cdef size_t position
    for i in range(runs.size[0]):
        for j in range(runs.size[1]):
            for k in range(runs.size[2]):
                position = <size_t>address(runs.data, runs.strides, i, j, k)
                for at in range(runs.size[3] // n):  # one pass, but for a column of a larger draw
                    words = draw_words(job.key, position + at * runs.strides[3], n, buffer)
                    if chances == NULL:
                        mark_words(words, job.p, job.present[SAMPLE_RESULT], mask, n)
                    else:
                        mark_words_each(words, chances, mask, n)
                        chances += n
                    mask += n


cdef inline void keep_marked(
    const real* x, const uint8_t* mask, real divisor, real* to, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t at = 0
    cdef Mask kept
    while n - at >= LANES:
        kept = nonzero_bytes(<const char*>mask + at, LANES)
        store(to + at, select(kept, load(x + at) / Vec(divisor), Vec(0.0)))
        at += LANES
    for at in range(at, n):
        to[at] = x[at] / divisor if mask[at] else 0


cdef inline void read_bytes(
    char* data, int _code, Py_ssize_t stride, void* values, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        (<char*>values)[i] = data[i * stride]


cdef inline void write_bytes(
    char* data, int _code, Py_ssize_t stride, void* values, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        data[i * stride] = (<char*>values)[i]


cdef void sample_tile(
    const SampleJob* job, const Strided* views, const Box* box, char* scratch
) noexcept nogil:
    cdef Py_ssize_t n = volume(box.size)
    cdef real* staged = <real*>scratch
    cdef real* values = NULL
    cdef real* result = staged
    cdef uint8_t* mask = <uint8_t*>(staged + whole_vectors(n))
    cdef uint32_t* words = <uint32_t*>(mask + ((n + 63) & -64))
    cdef bint mask_in_place = not job.present[SAMPLE_MASK]
    cdef Four pitches
    cdef Runs runs
    dense_pitches(box.size, pitches)
    if job.present[SAMPLE_INPUT]:
        values = <real*>box_origin(&views[SAMPLE_INPUT], box)
        if not is_native_from(&views[SAMPLE_INPUT], box, 0):
            values = staged
            read_box(&views[SAMPLE_INPUT], box, staged, pitches)
    if job.present[SAMPLE_MASK] and is_dense_from(&views[SAMPLE_MASK], box, 0, 1):
        mask, mask_in_place = <uint8_t*>box_origin(&views[SAMPLE_MASK], box), True

    if job.draws:
        runs = runs_of(&views[SAMPLE_POSITION], box, pitches)
        draw_mask(job, &runs, <real*>NULL if job.present[SAMPLE_RESULT] else values, mask, words)
    if not mask_in_place:
        runs = runs_of(&views[SAMPLE_MASK], box, pitches)
        if job.draws:
            each_run(&runs, write_bytes, mask, 1)
        else:
            each_run(&runs, read_bytes, mask, 1)

    if job.present[SAMPLE_RESULT]:
        if is_native_from(&views[SAMPLE_RESULT], box, 0):
            result = <real*>box_origin(&views[SAMPLE_RESULT], box)
        if job.p < 1:
            keep_marked(values, mask, 1 - job.p, result, n)
        else:
            memset(result, 0, n * sizeof(real))
        if result == staged:
            write_box(&views[SAMPLE_RESULT], box, staged, pitches)


cdef void sample_tiles(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef SampleJob* job = <SampleJob*>data
    cdef Py_ssize_t item, rest, per_view = count_boxes(&job.tiles)
    cdef Strided[4] views
    cdef Box box
    cdef int dim, slot
    keep_subnormals()
    for item in range(start, stop):
        if item == start or item % per_view == 0:
            memcpy(views, job.views, sizeof(views))
            rest = item // per_view
            for dim in range(job.n_outer - 1, -1, -1):
                for slot in range(SAMPLE_SLOTS):
                    views[slot].data += rest % job.outer[dim].size * job.outer[dim].strides[slot]
                rest //= job.outer[dim].size
        box = box_number(&job.tiles, item % per_view)
        sample_tile(job, views, &box, scratch)


cdef int collect_sample_axes(
    SampleJob* job, cnp.ndarray model, tuple arrays, tuple place
) except -1:
    """List the axes in `outer`, joined where they can be, after four of size 1; count them."""
    cdef SampleAxis* axes = job.outer
    cdef SampleAxis axis
    cdef cnp.ndarray array
    cdef Py_ssize_t position = cnp.PyArray_SIZE(model)
    cdef int dim, slot, own, at, n = 4, kept = 4
    memset(axes, 0, 4 * sizeof(SampleAxis))
    for dim in range(4):
        axes[dim].size = 1
    for dim in range(model.ndim):
        memset(&axis, 0, sizeof(axis))
        axis.size = model.shape[dim]
        position //= axis.size
        axis.strides[SAMPLE_POSITION] = position * job.draws if place is None else place[dim + 1]
        for slot in range(SAMPLE_POSITION):
            array = <cnp.ndarray>arrays[slot]
            own = -1 if array is None else dim - model.ndim + array.ndim
            if own >= 0 and array.shape[own] > 1:
                axis.strides[slot] = array.strides[own]
        if axis.size > 1:
            at = n
            while not job.draws and at > 4 and (  # with no draw to follow, follow the memory
                llabs(axes[at - 1].strides[SAMPLE_RESULT]) < llabs(axis.strides[SAMPLE_RESULT])
            ):
                axes[at] = axes[at - 1]
                at -= 1
            axes[at] = axis
            n += 1
    for dim in range(4, n):
        axis = axes[dim]
        for slot in range(SAMPLE_SLOTS):
            if kept == 4 or axes[kept - 1].strides[slot] != axis.size * axis.strides[slot]:
                break
        else:
            kept -= 1
            axis.size *= axes[kept].size
        axes[kept] = axis
        kept += 1
    return kept


cdef void choose_sample_tiles(SampleJob* job, int n_axes) noexcept:
    """Let tiles span the last three axes and the input's packed one, or else the fourth last."""
    cdef SampleAxis* axes = job.outer
    cdef int dim, slot, packed = n_axes - 1
    cdef Py_ssize_t stride, room = SAMPLE_TILE
    for dim in range(4, n_axes - 1):
        stride = llabs(axes[dim].strides[SAMPLE_INPUT])
        if 0 < stride < llabs(axes[packed].strides[SAMPLE_INPUT]):
            packed = dim
    cdef int[4] spanned = [min(packed, n_axes - 4), n_axes - 3, n_axes - 2, n_axes - 1]
    if packed < n_axes - 1:
        room = SAMPLE_RUN * SAMPLE_SPAN // min(axes[packed].size, <Py_ssize_t>SAMPLE_SPAN)
    for dim in range(3, -1, -1):
        if spanned[dim] == packed and dim < 3:
            room *= min(axes[packed].size, <Py_ssize_t>SAMPLE_SPAN)
        job.tiles.shape[dim] = axes[spanned[dim]].size
        job.tiles.step[dim] = min(room, job.tiles.shape[dim])
        room //= job.tiles.step[dim]
        for slot in range(SAMPLE_SLOTS):
            job.views[slot].strides[dim] = axes[spanned[dim]].strides[slot]
    axes[spanned[0]].size = 1
    job.n_outer = n_axes - 3


cdef int run_sampling(
    cnp.ndarray source, cnp.ndarray result, cnp.ndarray mask, cnp.ndarray key, double p,
    tuple place,
) except -1:
    """For a part of a larger draw, `place` holds its first position and then its strides."""
    cdef SampleJob job
    cdef cnp.ndarray array, model = mask if result is None else result
    cdef Py_ssize_t size = cnp.PyArray_SIZE(model)
    cdef tuple arrays = (source, result, mask)
    cdef int slot, dim
    if size == 0:
        return 0
    job.draws, job.p = key is not None, p
    job.views[SAMPLE_POSITION].data = <char*><size_t>(0 if place is None else place[0])
    if job.draws:
        memcpy(job.key, key.data, sizeof(job.key))
    for slot in range(SAMPLE_POSITION):
        array = <cnp.ndarray>arrays[slot]
        job.present[slot], job.views[slot].data = array is not None, <char*>NULL
        if array is not None:
            job.views[slot].data, job.views[slot].code = array.data, type_code(array)
    choose_sample_tiles(&job, collect_sample_axes(&job, model, arrays, place))
    cdef Py_ssize_t items = count_boxes(&job.tiles)
    for dim in range(job.n_outer):
        items *= job.outer[dim].size
    return run(
        sample_tiles, &job, items, size * sizeof(real),
        (volume(job.tiles.step) + 4 * DRAW_VECTORS * WORDS + 128) * (sizeof(real) + 5),
    )


def dropout(
    cnp.ndarray x, cnp.ndarray key, cnp.ndarray mask, cnp.ndarray out, cnp.dtype dtype, double p,
    tuple place,
):
    """Drop entries by the 16 bytes of `key`, noting the kept in `mask`; or else by `mask`."""
    if out is None:
        out = allocate_like(x, dtype)
    run_sampling(readable(x), out, mask, readable(key), p, place)
    return out


def bernoulli(cnp.ndarray chances, double p, cnp.ndarray key, cnp.ndarray out, tuple place):
    """Fill `out` with draws of the chance p, or of the `chances` that broadcast to it."""
    run_sampling(readable(chances), None, out, readable(key), p, place)


def are_plain_chances(cnp.ndarray p):
    """Tell whether `p` holds `real` values in one run of memory, and all are in [0, 1]."""
    cdef const real* values = <real*>p.data
    cdef Py_ssize_t i
    cdef int inside = 1
    if not (cnp.PyArray_ISONESEGMENT(p) and cnp.PyArray_ISALIGNED(p) and p.descr is NATIVE):
        return False
    for i in range(cnp.PyArray_SIZE(p)):
        inside &= (values[i] >= 0) & (values[i] <= 1)
    return inside != 0
