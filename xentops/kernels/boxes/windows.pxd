# What pooling and patches share: which pixels a window covers, and the reverse.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from xentops.kernels.simd.vec cimport ceil_div

# One spatial axis, as xentops.ops.windows.rules packs it.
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


cdef inline Span span_of(Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef Span span
    span.first, span.count = first, count
    return span


cdef inline Span clipped_span(Py_ssize_t first, Py_ssize_t stop, Py_ssize_t size) noexcept nogil:
    first = min(max(first, 0), size)
    return span_of(first, max(min(stop, size) - first, 0))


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


cdef inline Slide slide_of_taps(
    const Slide* whole, Py_ssize_t first, Py_ssize_t n
) noexcept nogil:
    """See n taps from `first` as a plain window, whose `kernel` is all that they reach over."""
    cdef Slide slide = whole[0]
    slide.kernel = (n - 1) * slide.dilation + 1
    slide.padding -= first * slide.dilation
    return slide


cdef inline Py_ssize_t first_pixel(
    const Slide* slide, Py_ssize_t window, Py_ssize_t tap
) noexcept nogil:
    return window * slide.stride + tap * slide.dilation - slide.padding


cdef inline Py_ssize_t reach_of(
    const Slide* slide, Py_ssize_t windows, Py_ssize_t taps
) noexcept nogil:
    return (windows - 1) * slide.stride + (taps - 1) * slide.dilation + 1
