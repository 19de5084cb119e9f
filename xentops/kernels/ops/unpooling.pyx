# The gradient of max pooling: zero a tile of the result, then add each dy at its index.
#
# A large plane is cut into bands of rows if threads must share it or it needs a buffer. A first
# pass then notes the range of each row of indices, so that a band reads only the rows that reach
# it. Each pixel adds in the same order either way.

import numpy

cimport numpy as cnp
from libc.stdint cimport int16_t, int32_t, int64_t, int8_t, uint16_t, uint32_t, uint64_t, uint8_t
from libc.string cimport memset

from xentops.kernels.boxes.boxes cimport (
    Box, Boxes, Four, Runs, Strided, address, box_number, box_origin, count_boxes, dense_pitches,
    is_native_from, runs_of, volume, write_box,
)
from xentops.kernels.boxes.planes cimport (
    MAX_INNER_PLANES, Batches, Planes, arrange_planes, batch_number, batches_of,
)
from xentops.kernels.simd.arrays cimport new_in_order_of, readable
from xentops.kernels.simd.dtypes cimport native_type, read_one
from xentops.kernels.simd.vec cimport even_step, in_reals, keep_subnormals, prefetch, real
from xentops.runtime.threads cimport divides_well, run, threads_for

cnp.import_array()

cdef enum:
    UNPOOL_TILE_BYTES = 16384
    UNPOOL_BAND_BYTES = 262144
    INDICES_PER_LINE = 8
    INDICES_AHEAD = 256

cdef struct IndexRange:
    int64_t low
    int64_t high

cdef struct UnpoolJob:
    Batches dy
    Batches indices
    Batches result
    Boxes tiles  # of the result
    Py_ssize_t rows  # of dy
    Py_ssize_t columns
    IndexRange* ranges  # per batch, plane and row, over all inner planes; NULL without bands
    bint out_of_range


cdef inline int64_t index_at(const char* data, int code) noexcept nogil:
    if code == cnp.NPY_INT:
        return (<const int32_t*>data)[0]
    if code == cnp.NPY_UINT:
        return (<const uint32_t*>data)[0]
    if code == cnp.NPY_SHORT:
        return (<const int16_t*>data)[0]
    if code == cnp.NPY_USHORT:
        return (<const uint16_t*>data)[0]
    if code == cnp.NPY_BYTE:
        return (<const int8_t*>data)[0]
    if code == cnp.NPY_UBYTE:
        return (<const uint8_t*>data)[0]
    return (<const int64_t*>data)[0]


cdef inline void extend_range(
    IndexRange* found, const char* data, int code, Py_ssize_t stride, Py_ssize_t n
) noexcept nogil:
    cdef int64_t index, low = found.low, high = found.high
    cdef Py_ssize_t at
    for at in range(n):
        index = index_at(data + at * stride, code)
        low, high = min(low, index), max(high, index)
    found.low, found.high = low, high


cdef void find_index_ranges(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* _scratch
) noexcept nogil:
    cdef UnpoolJob* job = <UnpoolJob*>data
    cdef Py_ssize_t item, plane, i, pixels = job.tiles.shape[1] * job.tiles.shape[2]
    cdef Strided view
    cdef Runs runs
    cdef Box row
    cdef Four pitches
    cdef IndexRange* found
    cdef char* run_data
    row.size = [1, 1, job.columns, job.tiles.shape[3]]
    dense_pitches(row.size, pitches)
    for item in range(start, stop):
        plane, found = item // job.rows, job.ranges + item
        view = batch_number(&job.indices, plane // job.tiles.shape[0])
        row.start = [plane % job.tiles.shape[0], item % job.rows, 0, 0]
        runs = runs_of(&view, &row, pitches)
        found.low, found.high = pixels, -1
        for i in range(runs.size[2]):
            run_data = runs.data + i * runs.strides[2]
            if view.code == cnp.NPY_INT64 and runs.strides[3] == 8:
                extend_range(found, run_data, cnp.NPY_INT64, 8, runs.size[3])
            else:
                extend_range(found, run_data, view.code, runs.strides[3], runs.size[3])
        if found.low < 0 or found.high >= pixels:
            job.out_of_range = True


# A run of dy and its indices, for a tile that holds the `pixels` from `first`.
cdef struct Scatter:
    const char* dy
    const char* indices
    Py_ssize_t dy_stride
    Py_ssize_t index_stride
    Py_ssize_t n
    int64_t first
    uint64_t pixels


cdef inline bint scatter_run(
    Scatter part, int dy_code, int index_code, real* to, Py_ssize_t pitch, Py_ssize_t next_plane
) noexcept nogil:
    """Add to pixels `pitch` apart, and return whether an index missed the tile."""
    cdef bint missed = False
    cdef uint64_t pixel
    cdef Py_ssize_t at
    for at in range(part.n):
        pixel = <uint64_t>index_at(part.indices + at * part.index_stride, index_code) - part.first
        if pixel < part.pixels:
            to[pixel * pitch + at * next_plane] += read_one(part.dy + at * part.dy_stride, dy_code)
        else:
            missed = True
    return missed


cdef inline bint scatter_packed(
    Scatter part, real* to, Py_ssize_t pitch, Py_ssize_t next_plane
) noexcept nogil:
    """As `scatter_run`, for packed `real` and int64, a cache line of indices at a time."""
    cdef Py_ssize_t left = part.n
    cdef bint missed = False
    part.dy_stride, part.index_stride, part.n = sizeof(real), sizeof(int64_t), INDICES_PER_LINE
    while left >= part.n:
        prefetch(part.dy + INDICES_AHEAD * part.dy_stride)
        prefetch(part.indices + INDICES_AHEAD * part.index_stride)
        missed |= scatter_run(part, native_type(), cnp.NPY_INT64, to, pitch, next_plane)
        part.dy += part.n * part.dy_stride
        part.indices += part.n * part.index_stride
        to += part.n * next_plane
        left -= part.n
    part.n = left
    return missed | scatter_run(part, native_type(), cnp.NPY_INT64, to, pitch, next_plane)


cdef bint scatter_tile(
    const UnpoolJob* job, const Box* box, const Strided* dy, const Strided* indices,
    const IndexRange* ranges, real* tile,
) noexcept nogil:
    """Add dy, whose view starts at the tile's first plane. Each plane takes it in reading order."""
    cdef Four size = [box.size[0], job.rows, job.columns, box.size[3]]
    cdef Four next_plane = [box.size[1] * box.size[2] * box.size[3], 0, 0, 1]
    cdef Py_ssize_t plane, row, column, inner = box.size[3]
    cdef bint missed = False, usual = dy.code == native_type() and indices.code == cnp.NPY_INT64
    cdef Scatter part
    cdef real* to
    if ranges == NULL and dy.strides[1] == size[2] * dy.strides[2] and (
        indices.strides[1] == size[2] * indices.strides[2]
    ):
        size[1], size[2] = 1, size[1] * size[2]
    cdef int along = 3 if inner > 1 else 0 if size[2] < min(size[0], 8) else 2
    part.dy_stride, part.index_stride = dy.strides[along], indices.strides[along]
    cdef bint side_by_side = part.dy_stride == sizeof(real) and part.index_stride == sizeof(int64_t)
    part.first, part.pixels = box.start[1] * box.size[2], box.size[1] * box.size[2]
    part.n, size[along] = size[along], 1
    for plane in range(size[0]):
        to = tile + plane * next_plane[0]
        for row in range(size[1]):
            if ranges != NULL and (
                ranges[row].high < part.first
                or ranges[row].low >= part.first + <int64_t>part.pixels
            ):
                continue
            for column in range(size[2]):
                part.dy = address(dy.data, dy.strides, plane, row, column)
                part.indices = address(indices.data, indices.strides, plane, row, column)
                if not usual:
                    missed |= scatter_run(part, dy.code, indices.code, to, inner, next_plane[along])
                elif side_by_side and along == 2:
                    missed |= scatter_packed(part, to, 1, 0)
                elif side_by_side and along == 3:
                    missed |= scatter_packed(part, to, inner, 1)
                else:
                    missed |= scatter_run(
                        part, native_type(), cnp.NPY_INT64, to, inner, next_plane[along]
                    )
    return missed


cdef void unpool_tiles(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef UnpoolJob* job = <UnpoolJob*>data
    cdef Py_ssize_t item, batch, per_batch = count_boxes(&job.tiles)
    cdef Strided dy, indices, result
    cdef IndexRange* ranges = NULL
    cdef Box box
    cdef Four pitches
    cdef real* to
    cdef bint direct
    keep_subnormals()
    for item in range(start, stop):
        batch, box = item // per_batch, box_number(&job.tiles, item % per_batch)
        dy, indices = batch_number(&job.dy, batch), batch_number(&job.indices, batch)
        result = batch_number(&job.result, batch)
        direct = is_native_from(&result, &box, 0)
        to = <real*>(box_origin(&result, &box) if direct else scratch)
        dense_pitches(box.size, pitches)
        memset(to, 0, volume(box.size) * sizeof(real))
        dy.data += box.start[0] * dy.strides[0] + box.start[3] * dy.strides[3]
        indices.data += box.start[0] * indices.strides[0] + box.start[3] * indices.strides[3]
        if job.ranges != NULL:  # then a tile has one plane
            ranges = job.ranges + (batch * job.tiles.shape[0] + box.start[0]) * job.rows
        if scatter_tile(job, &box, &dy, &indices, ranges, to) and ranges == NULL:
            job.out_of_range = True
        if not direct:
            write_box(&result, &box, to, pitches)


def max_unpool(cnp.ndarray dy, cnp.ndarray indices, tuple shape, cnp.dtype dtype):
    """Return the gradient for images of this shape, or None if an index is out of range."""
    dy, indices = readable(dy), readable(indices)
    cdef cnp.ndarray result = new_in_order_of(dy, shape, dtype)
    cdef Py_ssize_t size = cnp.PyArray_SIZE(result)
    if size == 0:
        return None if cnp.PyArray_SIZE(dy) else result

    cdef UnpoolJob job
    cdef Planes planes = arrange_planes(result, dy, indices)
    job.dy, job.indices = batches_of(dy, &planes), batches_of(indices, &planes)
    job.result = batches_of(result, &planes)
    job.rows, job.columns, job.out_of_range = dy.shape[2], dy.shape[3], False
    job.ranges = NULL

    cdef Py_ssize_t height = result.shape[2], width = result.shape[3]
    cdef Py_ssize_t inner = even_step(planes.inner, MAX_INNER_PLANES)
    job.tiles.shape = [planes.count, height, width, planes.inner]
    job.tiles.step = [1, height, width, inner]
    job.tiles.step[0] = even_step(
        planes.count, in_reals(UNPOOL_TILE_BYTES) // (height * width * inner)
    )
    cdef Py_ssize_t work = size * sizeof(real), n_ranges = planes.batches * planes.count * job.rows
    cdef Py_ssize_t scratch = 0, rows = in_reals(UNPOOL_BAND_BYTES) // (width * inner)
    cdef Box first = box_number(&job.tiles, 0)
    if rows >= height or not (
        is_native_from(&job.result.first, &first, 0)
        and divides_well(planes.batches * count_boxes(&job.tiles), threads_for(work))
    ):
        job.tiles.step[1] = even_step(height, rows)
        scratch = volume(job.tiles.step) * sizeof(real)
    cdef cnp.ndarray ranges
    if job.tiles.step[1] < height and cnp.PyArray_SIZE(dy):
        ranges = numpy.empty((n_ranges, 2), numpy.int64)
        job.ranges = <IndexRange*>ranges.data
        run(find_index_ranges, &job, n_ranges, work, 0)
    run(unpool_tiles, &job, planes.batches * count_boxes(&job.tiles), work, scratch)
    return None if job.out_of_range else result
