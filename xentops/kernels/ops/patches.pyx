# im2col and col2im: cut the work into tiles, and each tile into blocks of taps.

cimport numpy as cnp
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from xentops.kernels.boxes.boxes cimport (
    Box, Boxes, Four, Strided, address, box_number, box_origin, claim, count_boxes, dense_pitches,
    read_box, strided_of, volume, write_box,
)
from xentops.kernels.boxes.windows cimport (
    Slide, Span, clipped_span, first_pixel, reach_of, slide_of_taps, unpack_slides, windows_over,
)
from xentops.kernels.simd.arrays cimport new_four, readable
from xentops.kernels.simd.dtypes cimport native_type
from xentops.kernels.simd.vec cimport (
    LANES, Vec, ceil_div, even_step, in_reals, keep_subnormals, load, prefetch_near, real, store,
    transpose_exactly,
)
from xentops.runtime.threads cimport CACHE_LINE, run

cnp.import_array()

include "patch_blocks.pxi"

cdef enum:
    PATCH_LANE_TILE_BYTES = 393216  # of the images' buffer, when it has planes in the lanes
    PATCH_BLOCK_BYTES = 16384  # of the pixels under one block of taps
    PATCH_TILE_BYTES = 65536  # of the images' buffer
    PATCH_STAGE_BYTES = 131072  # of the patches' buffer, where they cannot be used in place


cdef inline void choose_taps(
    const PatchJob* job, PatchBlock* block, Py_ssize_t number
) noexcept nogil:
    cdef Box taps = box_number(&job.taps, number)
    block.taps = taps
    block.patches.start[3] = (
        (taps.start[1] * job.down.kernel + taps.start[2]) * job.across.kernel + taps.start[3]
    )
    block.patches.size[3] = volume(taps.size)
    block.frame.start[0], block.frame.size[0] = block.patches.start[0], block.patches.size[0]
    block.frame.start[1], block.frame.size[1] = taps.start[1], taps.size[1]


cdef inline const Slide* slide_along(const PatchJob* job, int dim) noexcept nogil:
    return &job.down if dim == 2 else &job.across


cdef void gather_patches(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    cdef PatchJob* job = <PatchJob*>data
    cdef PatchBlock block
    cdef const Slide* slide
    cdef Box inside
    cdef real* corner
    cdef Span span
    cdef Py_ssize_t item, first, reach
    cdef int dim
    keep_subnormals()
    for item in range(start, stop):
        block.patches = box_number(&job.tiles, item)
        choose_taps(job, &block, block.patches.start[3])
        inside = block.frame
        for dim in range(2, 4):
            slide = slide_along(job, dim)
            first = first_pixel(slide, block.patches.start[dim - 1], block.taps.start[dim])
            reach = reach_of(slide, block.patches.size[dim - 1], block.taps.size[dim])
            span = clipped_span(first, first + reach, slide.size)
            block.frame.start[dim], block.frame.size[dim] = first, reach
            inside.start[dim], inside.size[dim] = span.first, span.count
        dense_pitches(block.frame.size, block.pitches)
        if volume(inside.size) < volume(block.frame.size):
            memset(scratch, 0, volume(block.frame.size) * sizeof(real))
        if volume(inside.size):
            corner = in_frame(&block, scratch, inside.start[2], inside.start[3])
            read_box(&job.images, &inside, corner, block.pitches)
        move_patch_block(job, &block, scratch, False)


cdef Py_ssize_t lay_out_frame(const PatchJob* job, PatchBlock* block) noexcept nogil:
    """Set the pitches of col2im's buffer, and return its size."""
    cdef Py_ssize_t size = 1 if job.lanes == NO_LANES else LANES
    cdef int dim
    for dim in range(3, -1, -1):
        block.pitches[dim] = 1 if dim == job.lanes else size
        size *= 1 if dim == job.lanes else block.frame.size[dim]
    return size


cdef void write_owned(
    const PatchJob* job, const PatchBlock* block, Box owned, char* scratch
) noexcept nogil:
    cdef Strided view = job.images
    cdef Box box = owned
    cdef Four pitches
    cdef int dim, at
    for dim in range(4):  # the buffer's packed axis goes last
        at = dim if job.lanes == NO_LANES else 3 if dim == job.lanes else dim - (dim > job.lanes)
        view.strides[at], pitches[at] = job.images.strides[dim], block.pitches[dim]
        box.start[at], box.size[at] = owned.start[dim], owned.size[dim]
    write_box(&view, &box, in_frame(block, scratch, owned.start[2], owned.start[3]), pitches)


cdef void scatter_patches(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    """A tile owns its pixels. What its windows add beyond them falls into a margin."""
    cdef PatchJob* job = <PatchJob*>data
    cdef Py_ssize_t item, number, margin, per_channel = count_boxes(&job.taps) // job.tiles.shape[3]
    cdef PatchBlock block
    cdef Box tile, owned
    cdef Slide slide
    cdef Span span
    cdef int dim
    keep_subnormals()
    for item in range(start, stop):
        tile = box_number(&job.tiles, item)
        block.patches = tile
        choose_taps(job, &block, tile.start[3] * per_channel)
        owned = block.frame
        for dim in range(2, 4):
            margin = reach_of(slide_along(job, dim), 1, job.taps.step[dim]) - 1
            owned.start[dim], owned.size[dim] = tile.start[dim - 1], tile.size[dim - 1]
            block.frame.start[dim] = owned.start[dim] - margin
            block.frame.size[dim] = owned.size[dim] + 2 * margin
        memset(scratch, 0, lay_out_frame(job, &block) * sizeof(real))
        for number in range(tile.start[3] * per_channel, (tile.start[3] + 1) * per_channel):
            choose_taps(job, &block, number)
            for dim in range(2, 4):
                slide = slide_of_taps(
                    slide_along(job, dim), block.taps.start[dim], block.taps.size[dim]
                )
                span = windows_over(&slide, owned.start[dim], owned.size[dim])
                block.patches.start[dim - 1], block.patches.size[dim - 1] = span.first, span.count
            if volume(block.patches.size) == 0:
                continue
            if job.lanes == NO_LANES:
                move_patch_block(job, &block, scratch, True)
            else:
                add_block_in_lanes(job, &block, scratch)
        write_owned(job, &block, owned, scratch)


cdef void choose_tap_blocks(PatchJob* job, Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t room = in_reals(PATCH_BLOCK_BYTES), rows = 1, count = 1
    cdef Py_ssize_t columns = even_step(job.across.kernel, (room - 1) // job.across.dilation + 1)
    room //= reach_of(&job.across, 1, columns)
    if columns == job.across.kernel:
        rows = even_step(job.down.kernel, (room - 1) // job.down.dilation + 1)
        if rows == job.down.kernel:
            count = even_step(channels, room // reach_of(&job.down, 1, rows) // 4)
    job.taps.shape = [1, channels, job.down.kernel, job.across.kernel]
    job.taps.step = [1, count, rows, columns]


cdef void choose_lanes(PatchJob* job, Py_ssize_t images) noexcept nogil:
    """Let col2im put channels or images in the lanes, where that needs fewer steps than runs do."""
    cdef Py_ssize_t channels = job.taps.shape[1], taps = job.down.kernel * job.across.kernel
    cdef Py_ssize_t reach = reach_of(&job.down, 1, job.taps.step[2])
    reach *= reach_of(&job.across, 1, job.taps.step[3])
    if not job.direct or job.taps.step[2] * job.taps.step[3] < taps or reach > 256:
        return
    cdef Py_ssize_t per_block = even_step(channels, 64 // taps)
    cdef double runs = job.down.kernel * (
        ceil_div(job.across.kernel, 4) if job.across.dilation == 1 else job.across.kernel
    )
    # In cycles per window, roughly. Images lie far apart, and so are slower to read.
    cdef double in_runs = 3.0 * images * channels * runs, transpose = 3.0 * LANES
    cdef double by_channel = transpose * images * ceil_div(channels, LANES) * ceil_div(taps, LANES)
    cdef double by_image = (
        2.5 * transpose * ceil_div(images, LANES) * ceil_div(channels, per_block)
        * ceil_div(per_block * taps, LANES)
    )
    if min(by_channel, by_image) < in_runs:
        job.lanes = by_channel <= by_image
        job.taps.step[1] = min(channels, <Py_ssize_t>LANES) if job.lanes else per_block


cdef void patch_tile_needs(
    const PatchJob* job, bint adding, Py_ssize_t* frame, Py_ssize_t* stage
) noexcept nogil:
    """Find the sizes of the two buffers, in values, or numbers that are too large to try."""
    cdef const Slide* slide
    cdef Py_ssize_t n, reach
    cdef int dim
    cdef double pixels = (LANES if job.lanes == 0 else job.tiles.step[0]) * (
        LANES if job.lanes == 1 else job.taps.step[1]
    )
    cdef double values = job.tiles.step[0] * volume(job.taps.step) * (not job.direct)
    for dim in range(2, 4):
        slide, n = slide_along(job, dim), job.tiles.step[dim - 1]
        if adding:
            reach = reach_of(slide, 1, job.taps.step[dim])
            pixels *= n + 2 * (reach - 1)
            values *= min(slide.count, (n + reach - 2) // slide.stride + 1)
        else:
            pixels *= reach_of(slide, n, job.taps.step[dim])
            values *= n
    frame[0], stage[0] = <Py_ssize_t>min(pixels, 1e15), <Py_ssize_t>min(values, 1e15)


cdef Py_ssize_t choose_patch_tiles(PatchJob* job, bint adding, bint images_together) noexcept nogil:
    """Halve the tile until it fits, and return the scratch's size."""
    cdef Py_ssize_t frame, stage, used = 0
    cdef Py_ssize_t[3] least
    cdef int dim
    cdef Py_ssize_t room = PATCH_TILE_BYTES if job.lanes == NO_LANES else PATCH_LANE_TILE_BYTES
    least[0] = LANES if images_together or job.lanes == 0 else 1
    for dim in range(2, 4):  # smaller tiles would be mostly margin
        least[dim - 1] = 4 * (reach_of(slide_along(job, dim), 1, job.taps.step[dim]) - 1) * adding
    job.tiles.step = [job.tiles.shape[0], job.tiles.shape[1], job.tiles.shape[2], 1]
    if job.lanes != NO_LANES:
        job.tiles.step[0] = min(job.tiles.shape[0], least[0])
    while True:
        patch_tile_needs(job, adding, &frame, &stage)
        if frame <= in_reals(room) and stage <= in_reals(PATCH_STAGE_BYTES):
            break
        for dim in range(3):
            if job.tiles.step[dim] > max(least[dim], 1):
                job.tiles.step[dim] = ceil_div(job.tiles.step[dim], 2)
                break
        else:
            break
    claim(&used, frame * sizeof(real))
    job.table = claim(&used, volume(job.taps.step) * sizeof(int32_t))
    job.stage = claim(&used, stage * sizeof(real))
    return used


def patches(cnp.ndarray source, tuple shape, cnp.dtype dtype, bytes geometry, bint adding):
    """Return the patches of images or, if `adding`, the images that patches add up to."""
    source = readable(source)
    cdef bint fortran = cnp.PyArray_ISFORTRAN(source)
    cdef cnp.ndarray result = new_four(shape, dtype, fortran)
    cdef cnp.ndarray images = result if adding else source, cols = source if adding else result
    if cnp.PyArray_SIZE(result) == 0:
        return result

    cdef PatchJob job
    unpack_slides(geometry, &job.down, &job.across)
    job.images, job.patches = strided_of(images), strided_of(cols)
    job.direct = job.patches.code == native_type() and (
        cols.strides[3] == sizeof(real) or cols.shape[3] == 1
    )
    job.lanes = NO_LANES
    choose_tap_blocks(&job, images.shape[1])
    if adding:
        choose_lanes(&job, images.shape[0])
    job.tiles.shape = [cols.shape[0], cols.shape[1], cols.shape[2], count_boxes(&job.taps)]
    if adding:
        job.tiles.shape[1], job.tiles.shape[2] = images.shape[2], images.shape[3]
        job.tiles.shape[3] = ceil_div(images.shape[1], job.taps.step[1])
    cdef Py_ssize_t scratch = choose_patch_tiles(&job, adding, fortran)
    run(
        scatter_patches if adding else gather_patches, &job, count_boxes(&job.tiles),
        max(cnp.PyArray_SIZE(cols), cnp.PyArray_SIZE(images)) * sizeof(real), scratch,
    )
    return result
