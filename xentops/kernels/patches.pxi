# im2col and col2im.
#
# A tile holds a box of the images in a buffer, with its padding, and a table tells where each run
# of a patch lies in that buffer: a run is a row of the kernel, or one tap if the columns are
# dilated. im2col copies the runs out of the buffer, and col2im adds them into it. A kernel that
# reaches too far for the buffer is taken a block of taps at a time.
#
# Adding short runs is slow. So where it has enough channels or images, col2im puts those in the
# lanes: it transposes a window's taps, and adds a whole vector per tap.

cdef enum:
    NO_LANES = -1
    PATCHES_AHEAD = 16  # about as many are added while memory answers
    PATCH_LANE_TILE_BYTES = 393216  # of the images' buffer, when it has planes in the lanes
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
    int lanes  # the images' axis that col2im keeps in the lanes of vectors, or NO_LANES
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


cdef Py_ssize_t fill_table(
    const PatchJob* job, const PatchBlock* block, int32_t* table, Py_ssize_t channels,
    Py_ssize_t length,
) noexcept nogil:
    """Note where in the buffer each run of `length` taps starts, and count the runs."""
    cdef Py_ssize_t channel, i, j, runs = 0, per_row = block.taps.size[3] // length
    for channel in range(channels):
        for i in range(block.taps.size[2]):
            for j in range(per_row):
                table[runs] = (
                    channel * block.pitches[1] + i * job.down.dilation * block.pitches[2]
                    + j * job.across.dilation * block.pitches[3]
                )
                runs += 1
    return runs


cdef inline real* in_frame(
    const PatchBlock* block, char* scratch, Py_ssize_t row, Py_ssize_t column
) noexcept nogil:
    return <real*>scratch + (
        (row - block.frame.start[2]) * block.pitches[2]
        + (column - block.frame.start[3]) * block.pitches[3]
    )


cdef inline real* first_window(
    const PatchJob* job, const PatchBlock* block, char* scratch, Py_ssize_t image, Py_ssize_t row
) noexcept nogil:
    """Find, in the buffer, the first tap of one of the block's rows of windows."""
    return image * block.pitches[0] + in_frame(
        block, scratch,
        first_pixel(&job.down, block.patches.start[1] + row, block.taps.start[2]),
        first_pixel(&job.across, block.patches.start[2], block.taps.start[3]),
    )


cdef inline void move_patch_block(
    const PatchJob* job, const PatchBlock* block, char* scratch, bint adding
) noexcept nogil:
    cdef const Box* taps = &block.taps
    cdef const Box* box = &block.patches
    cdef int32_t* table = <int32_t*>(scratch + job.table)
    cdef Py_ssize_t length = taps.size[3] if job.across.dilation == 1 else 1
    cdef Py_ssize_t i, image, row, stride = job.across.stride
    cdef Py_ssize_t runs = fill_table(job, block, table, taps.size[1], length)
    cdef real* patches = <real*>(scratch + job.stage)
    cdef Four pitches
    dense_pitches(box.size, pitches)
    if job.direct:
        patches = <real*>box_origin(&job.patches, box)
        for i in range(3):
            pitches[i] = in_reals(job.patches.strides[i])
    elif adding:
        read_box(&job.patches, box, patches, pitches)

    cdef Py_ssize_t windows = box.size[2], pitch = pitches[2], fours = length // 4
    cdef real* pixels
    cdef real* patch
    for image in range(box.size[0]):
        for row in range(box.size[1]):
            pixels = first_window(job, block, scratch, image, row)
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


cdef inline void add_tap_vectors(
    const real* patch, Py_ssize_t pitch, Py_ssize_t lanes, Py_ssize_t n, real* pixels,
    const int32_t* table,
) noexcept nogil:
    cdef Vec[LANES] taps
    cdef int tap
    transpose_exactly(patch, pitch, <real*>taps, LANES, lanes, n)
    for tap in range(LANES):
        if tap < n:
            store(pixels + table[tap], load(pixels + table[tap]) + taps[tap])


cdef void add_block_in_lanes(
    const PatchJob* job, const PatchBlock* block, char* scratch
) noexcept nogil:
    cdef const Box* box = &block.patches
    cdef int32_t* table = <int32_t*>(scratch + job.table)
    cdef bint by_image = job.lanes == 0
    cdef Py_ssize_t taps = fill_table(job, block, table, block.taps.size[1] if by_image else 1, 1)
    cdef Py_ssize_t image, row, window, at, lanes = block.frame.size[job.lanes]
    cdef Py_ssize_t pitch = in_reals(job.patches.strides[0]) if by_image else taps
    cdef Py_ssize_t apart = in_reals(job.patches.strides[2]), stride = job.across.stride * LANES
    # The CPU does not fetch ahead by itself for a part of each patch.
    cdef Py_ssize_t fetched = 0 if by_image or lanes == job.taps.shape[1] else lanes * taps
    cdef char* origin = box_origin(&job.patches, box)
    cdef real* pixels
    cdef const real* patch
    for image in range(1 if by_image else box.size[0]):
        for row in range(box.size[1]):
            pixels = first_window(job, block, scratch, image, row)
            patch = <real*>address(origin, job.patches.strides, image, row, 0)
            for window in range(box.size[2]):
                for at from 0 <= at < fetched by 64 // sizeof(real):
                    prefetch(patch + PATCHES_AHEAD * apart + at)
                if lanes == LANES and taps == 9 < LANES:
                    add_tap_vectors(patch, pitch, LANES, 9, pixels, table)
                else:
                    for at from 0 <= at < taps by LANES:
                        if lanes == LANES and taps - at >= LANES:
                            add_tap_vectors(patch + at, pitch, LANES, LANES, pixels, table + at)
                        elif lanes == LANES and taps - at == 1:
                            add_tap_vectors(patch + at, pitch, LANES, 1, pixels, table + at)
                        else:
                            add_tap_vectors(
                                patch + at, pitch, lanes, min(taps - at, <Py_ssize_t>LANES), pixels,
                                table + at,
                            )
                patch += apart
                pixels += stride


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


cdef Py_ssize_t plan_patch_tiles(PatchJob* job, bint adding, bint images_together) noexcept nogil:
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
    plan_taps(&job, images.shape[1])
    if adding:
        choose_lanes(&job, images.shape[0])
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
