# What pooling and patches share: which pixels a window covers, and the reverse.

# One spatial axis, as xentops._windows.geometry packs it.
cdef struct Slide:
    int64_t size  # of the image
    int64_t count  # of windows
    int64_t kernel
    int64_t stride
    int64_t padding
    int64_t dilation

cdef struct Span:
    Py_ssize_t first
    Py_ssize_t count


cdef inline void unpack_slides(bytes geometry, Slide* down, Slide* across) noexcept:
    cdef const char* packed = geometry
    memcpy(down, packed, sizeof(Slide))
    memcpy(across, packed + sizeof(Slide), sizeof(Slide))


cdef inline Span clipped_span(Py_ssize_t first, Py_ssize_t stop, Py_ssize_t size) noexcept nogil:
    cdef Span span
    span.first = min(max(first, 0), size)
    span.count = max(min(stop, size) - span.first, 0)
    return span


cdef inline Span pixels_under(
    const Slide* slide, Py_ssize_t first, Py_ssize_t n
) noexcept nogil:
    """The pixels from the start of window `first` to the end of the n-th."""
    cdef Py_ssize_t start = first * slide.stride - slide.padding
    return clipped_span(start, start + (n - 1) * slide.stride + slide.kernel, slide.size)


cdef inline Py_ssize_t windows_before(const Slide* slide, Py_ssize_t pixel) noexcept nogil:
    """Count the windows that start before a pixel, as if they never ended."""
    return ceil_div(max(pixel + slide.padding, 0), slide.stride)


cdef inline Span windows_over(const Slide* slide, Py_ssize_t first, Py_ssize_t n) noexcept nogil:
    """The windows that reach any of the n pixels from `first`."""
    return clipped_span(
        windows_before(slide, first - slide.kernel + 1),
        windows_before(slide, first + n),
        slide.count,
    )


cdef inline bint lies_side_by_side(cnp.ndarray images, int axis) noexcept:
    """Tell whether neighbours along N or C are nearer in memory than neighbouring pixels."""
    cdef Py_ssize_t stride = llabs(images.strides[axis])
    cdef int dim
    for dim in range(2, 4):
        if images.shape[dim] > 1 and llabs(images.strides[dim]) <= stride:
            return False
    return stride > 0 and images.shape[axis] > 1 and images.shape[2] * images.shape[3] > 1


cdef inline bint can_join_planes(cnp.ndarray images, int outer) noexcept:
    return images is None or images.shape[outer] == 1 or (
        images.strides[outer] == images.shape[1 - outer] * images.strides[1 - outer]
    )


cdef enum Folding:
    FOLD_MAX
    FOLD_ARGMAX
    FOLD_MEAN
    FOLD_SHARES  # the gradient of the mean: a sum of values that were divided first


cdef inline bint is_sum(Folding kind) noexcept nogil:
    return kind == FOLD_MEAN or kind == FOLD_SHARES


cdef inline Vec max_or_nan(Vec value, Vec best) noexcept nogil:
    return select(value != value, value, larger(value, best))


# Pooling treats all planes alike. It sees an NCHW array as batches of boxes of
# (planes, rows, columns, inner planes), where inner planes lie side by side, as in channels-last
# images. N and C each give one of the batches, planes and inner planes, or one of them together.
cdef struct Planes:
    int near  # N or C, whichever has the smaller stride
    bint interleaved  # whether that axis gives the inner planes
    Py_ssize_t batches
    Py_ssize_t count
    Py_ssize_t inner

cdef struct Batches:
    Strided first
    Py_ssize_t stride


cdef Planes arrange_planes(cnp.ndarray model, cnp.ndarray a, cnp.ndarray b) noexcept:
    """Choose the view that suits `model`; a and b, if given, have the same planes."""
    cdef Planes planes
    cdef int far = model.shape[1] == 1 or (
        model.shape[0] > 1 and llabs(model.strides[0]) < llabs(model.strides[1])
    )
    cdef Py_ssize_t wide = model.shape[far], close = model.shape[1 - far]
    if can_join_planes(model, far) and can_join_planes(a, far) and can_join_planes(b, far):
        wide, close = 1, wide * close
    planes.near = 1 - far
    planes.interleaved = lies_side_by_side(model, planes.near)
    if planes.interleaved:
        planes.batches, planes.count, planes.inner = 1, wide, close
    else:
        planes.batches, planes.count, planes.inner = wide, close, 1
    return planes


cdef Batches batches_of(cnp.ndarray images, const Planes* planes) noexcept:
    cdef Batches view
    cdef Py_ssize_t near = images.strides[planes.near], far = images.strides[1 - planes.near]
    view.first, view.stride = strided_of(images), far
    view.first.strides[0] = far if planes.interleaved else near
    view.first.strides[1], view.first.strides[2] = images.strides[2], images.strides[3]
    view.first.strides[3] = near
    return view


cdef inline Strided batch_number(const Batches* batches, Py_ssize_t number) noexcept nogil:
    cdef Strided view = batches.first
    view.data += number * batches.stride
    return view
