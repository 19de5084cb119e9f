# im2col and col2im.
#
# A tile holds a box of the images in a buffer, with its padding, and a table tells where each run
# of a patch lies in that buffer: a run is a row of the kernel, or one tap if the columns are
# dilated. im2col copies the runs out of the buffer, and col2im adds them into it. A kernel that
# reaches too far for the buffer is taken a block of taps at a time.

cdef enum:
    PATCH_BLOCK_BYTES = 16384  # of the pixels under one block of taps
    PATCH_TILE_BYTES = 65536  # of the images' buffer
    PATCH_STAGE_BYTES = 131072  # of the patches' buffer, where they cannot be used in place

cdef struct PatchJob:
    Slide down
    Slide across
    Strided images
    Strided patches
    Boxes taps  # (1, channels, kernel rows, kernel columns); each block is a run of a patch
    Boxes tiles  # (images, rows, columns, blocks of channels), of the patches or of the images
    bint direct  # whether the patches are used in place
    Py_ssize_t table, stage  # offsets into the scratch, after the images' buffer

# One block of taps on a box of windows, against a buffer that holds `frame` of the images.
cdef struct PatchBlock:
    Box taps
    Box patches
    Box frame  # may reach into the padding and beyond
    Four pitches


cdef inline Slide slide_of_taps(
    const Slide* whole, Py_ssize_t first, Py_ssize_t n
) noexcept nogil:
    """See n taps from `first` as a plain window, whose `kernel` is all that they reach over."""
    cdef Slide slide = whole[0]
    slide.kernel = (n - 1) * slide.dilation + 1
    slide.padding -= first * slide.dilation
    return slide


cdef inline Py_ssize_t reach_of(
    const Slide* slide, Py_ssize_t windows, Py_ssize_t taps
) noexcept nogil:
    return (windows - 1) * slide.stride + (taps - 1) * slide.dilation + 1


cdef inline void move_values(real* pixels, real* patch, int n, bint adding) noexcept nogil:
    """Move n <= 4 values. With a constant n, the compiler uses its widest moves that fit."""
    cdef real[4] sums
    cdef int i
    if not adding:
        memcpy(patch, pixels, n * sizeof(real))
        return
    for i in range(n):
        sums[i] = pixels[i] + patch[i]
    for i in range(n):
        pixels[i] = sums[i]


cdef inline void move_patch_row(
    real* pixels, Py_ssize_t stride, real* patch, Py_ssize_t pitch, Py_ssize_t windows,
    const int32_t* table, Py_ssize_t runs, Py_ssize_t fours, int rest, bint adding,
) noexcept nogil:
    """Move the patches of one row of windows; a run has 4 * fours + rest values."""
    cdef Py_ssize_t _window, run, four
    cdef real* source
    cdef real* to
    for _window in range(windows):
        to = patch
        for run in range(runs):
            source = pixels + table[run]
            for four in range(fours):
                move_values(source + 4 * four, to + 4 * four, 4, adding)
            move_values(source + 4 * fours, to + 4 * fours, rest, adding)
            to += 4 * fours + rest
        pixels += stride
        patch += pitch


cdef inline void move_patch_block(
    const PatchJob* job, const PatchBlock* block, char* scratch, bint adding
) noexcept nogil:
    cdef const Box* taps = &block.taps
    cdef const Box* box = &block.patches
    cdef int32_t* table = <int32_t*>(scratch + job.table)
    cdef Py_ssize_t length = taps.size[3] if job.across.dilation == 1 else 1
    cdef Py_ssize_t channel, i, j, image, row, runs = 0, stride = job.across.stride
    for channel in range(taps.size[1]):
        for i in range(taps.size[2]):
            for j in range(taps.size[3] if length == 1 else 1):
                table[runs] = (
                    channel * block.pitches[1] + i * job.down.dilation * block.pitches[2]
                    + j * job.across.dilation
                )
                runs += 1

    cdef real* patches = <real*>(scratch + job.stage)
    cdef Four pitches
    dense_pitches(box.size, pitches)
    if job.direct:
        patches = <real*>box_origin(&job.patches, box)
        for i in range(3):
            pitches[i] = in_reals(job.patches.strides[i])
    elif adding:
        read_box(&job.patches, box, patches, pitches)

    cdef Py_ssize_t top = first_pixel(&job.down, box.start[1], taps.start[2]) - block.frame.start[2]
    cdef Py_ssize_t left = first_pixel(&job.across, box.start[2], taps.start[3])
    cdef Py_ssize_t windows = box.size[2], pitch = pitches[2], fours = length // 4
    cdef real* pixels
    cdef real* patch
    for image in range(box.size[0]):
        for row in range(box.size[1]):
            pixels = <real*>scratch + image * block.pitches[0] + (left - block.frame.start[3])
            pixels += (top + row * job.down.stride) * block.pitches[2]
            patch = patches + image * pitches[0] + row * pitches[1]
            if length == 1:
                move_patch_row(pixels, stride, patch, pitch, windows, table, runs, 0, 1, adding)
            elif length == 2:
                move_patch_row(pixels, stride, patch, pitch, windows, table, runs, 0, 2, adding)
            elif length == 3:
                move_patch_row(pixels, stride, patch, pitch, windows, table, runs, 0, 3, adding)
            elif length == 5:
                move_patch_row(pixels, stride, patch, pitch, windows, table, runs, 1, 1, adding)
            elif length == 7:
                move_patch_row(pixels, stride, patch, pitch, windows, table, runs, 1, 3, adding)
            else:
                move_patch_row(
                    pixels, stride, patch, pitch, windows, table, runs, fours, length % 4, adding
                )
    if not (job.direct or adding):
        write_box(&job.patches, box, patches, pitches)


cdef inline Py_ssize_t first_pixel(
    const Slide* slide, Py_ssize_t window, Py_ssize_t tap
) noexcept nogil:
    return window * slide.stride + tap * slide.dilation - slide.padding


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


cdef inline real* corner_in_frame(
    const PatchBlock* block, const Box* box, char* scratch
) noexcept nogil:
    return <real*>scratch + (
        (box.start[2] - block.frame.start[2]) * block.pitches[2]
        + (box.start[3] - block.frame.start[3])
    )


cdef inline const Slide* slide_along(const PatchJob* job, int dim) noexcept nogil:
    return &job.down if dim == 2 else &job.across


cdef void gather_patches(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    cdef PatchJob* job = <PatchJob*>data
    cdef PatchBlock block
    cdef const Slide* slide
    cdef Box inside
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
            read_box(&job.images, &inside, corner_in_frame(&block, &inside, scratch), block.pitches)
        move_patch_block(job, &block, scratch, False)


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
        dense_pitches(block.frame.size, block.pitches)
        memset(scratch, 0, volume(block.frame.size) * sizeof(real))
        for number in range(tile.start[3] * per_channel, (tile.start[3] + 1) * per_channel):
            choose_taps(job, &block, number)
            for dim in range(2, 4):
                slide = slide_of_taps(
                    slide_along(job, dim), block.taps.start[dim], block.taps.size[dim]
                )
                span = windows_over(&slide, owned.start[dim], owned.size[dim])
                block.patches.start[dim - 1], block.patches.size[dim - 1] = span.first, span.count
            if volume(block.patches.size):
                move_patch_block(job, &block, scratch, True)
        write_box(&job.images, &owned, corner_in_frame(&block, &owned, scratch), block.pitches)


cdef void plan_taps(PatchJob* job, Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t room = in_reals(PATCH_BLOCK_BYTES), rows = 1, count = 1
    cdef Py_ssize_t columns = even_step(job.across.kernel, (room - 1) // job.across.dilation + 1)
    room //= reach_of(&job.across, 1, columns)
    if columns == job.across.kernel:
        rows = even_step(job.down.kernel, (room - 1) // job.down.dilation + 1)
        if rows == job.down.kernel:
            count = even_step(channels, room // reach_of(&job.down, 1, rows) // 4)
    job.taps.shape = [1, channels, job.down.kernel, job.across.kernel]
    job.taps.step = [1, count, rows, columns]


cdef void patch_tile_needs(
    const PatchJob* job, bint adding, Py_ssize_t* frame, Py_ssize_t* stage
) noexcept nogil:
    """Find the sizes of the two buffers, in values, or numbers that are too large to try."""
    cdef const Slide* slide
    cdef Py_ssize_t n, reach
    cdef int dim
    cdef double pixels = job.tiles.step[0] * job.taps.step[1]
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


cdef Py_ssize_t plan_patch_tiles(PatchJob* job, bint adding, bint images_together) noexcept nogil:
    """Halve the tile until it fits, and return the scratch's size."""
    cdef Py_ssize_t frame, stage, used = 0
    cdef Py_ssize_t[3] least
    cdef int dim
    least[0] = LANES if images_together else 1
    for dim in range(2, 4):  # smaller tiles would be mostly margin
        least[dim - 1] = 4 * (reach_of(slide_along(job, dim), 1, job.taps.step[dim]) - 1) * adding
    job.tiles.step = [job.tiles.shape[0], job.tiles.shape[1], job.tiles.shape[2], 1]
    while True:
        patch_tile_needs(job, adding, &frame, &stage)
        if frame <= in_reals(PATCH_TILE_BYTES) and stage <= in_reals(PATCH_STAGE_BYTES):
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
    plan_taps(&job, images.shape[1])
    job.tiles.shape = [cols.shape[0], cols.shape[1], cols.shape[2], count_boxes(&job.taps)]
    if adding:
        job.tiles.shape[1], job.tiles.shape[2] = images.shape[2], images.shape[3]
        job.tiles.shape[3] = ceil_div(images.shape[1], job.taps.step[1])
    cdef Py_ssize_t scratch = plan_patch_tiles(&job, adding, fortran)
    run(
        scatter_patches if adding else gather_patches, &job, count_boxes(&job.tiles),
        max(cnp.PyArray_SIZE(cols), cnp.PyArray_SIZE(images)) * sizeof(real), scratch,
    )
    return result
