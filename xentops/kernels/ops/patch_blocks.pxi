# Move one block of taps between patches and a tile of the images.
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


cdef inline void fetch_values(const real* values, Py_ssize_t n) noexcept nogil:
    """Values seldom start on a cache line, and then they reach into one more."""
    cdef Py_ssize_t line
    for line in range(ceil_div(n, in_reals(CACHE_LINE)) + (n > 0)):
        prefetch_near(<const char*>values + line * CACHE_LINE)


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


cdef void add_3x3_row(
    const real* patch, Py_ssize_t apart, Py_ssize_t windows, real* pixels, Py_ssize_t pitch
) noexcept nogil:
    """For windows one pixel apart, with channels in the lanes: the two columns that the next
    window also covers stay in registers."""
    cdef Vec[9] taps
    cdef Vec[3] left, middle
    cdef Py_ssize_t _window
    cdef int i, at
    for i in range(3):
        left[i], middle[i] = load(pixels + i * pitch), load(pixels + i * pitch + LANES)
    for _window in range(windows):
        fetch_values(patch + PATCHES_AHEAD * apart, 9 * LANES)
        for i in range(ceil_div(9, LANES)):
            at = i * LANES
            transpose_exactly(patch + at, 9, <real*>(taps + at), LANES, LANES, min(9 - at, LANES))
        for i in range(3):
            store(pixels + i * pitch, left[i] + taps[3 * i])
            left[i] = middle[i] + taps[3 * i + 1]
            middle[i] = load(pixels + i * pitch + 2 * LANES) + taps[3 * i + 2]
        patch += apart
        pixels += LANES
    for i in range(3):
        store(pixels + i * pitch, left[i])
        store(pixels + i * pitch + LANES, middle[i])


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
    cdef bint sliding = (
        not by_image and lanes == LANES and job.down.kernel == job.across.kernel == 3
        and job.across.stride == job.across.dilation == 1
    )
    cdef char* origin = box_origin(&job.patches, box)
    cdef real* pixels
    cdef const real* patch
    cdef Py_ssize_t images = 1 if by_image else box.size[0]  # the lanes take them all at once
    for image in range(images):
        for row in range(box.size[1]):
            pixels = first_window(job, block, scratch, image, row)
            patch = <real*>address(origin, job.patches.strides, image, row, 0)
            if sliding:
                add_3x3_row(patch, apart, box.size[2], pixels, table[3])
                continue
            for window in range(box.size[2]):
                fetch_values(patch + PATCHES_AHEAD * apart, fetched)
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
