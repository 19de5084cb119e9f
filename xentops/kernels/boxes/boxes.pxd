# Cut 4-d arrays into boxes, and move a box of any dtype and strides to or from a buffer of `real`.
# Arrays are `readable`, and a box that is moved lies inside its array.

cimport numpy as cnp
from libc.string cimport memcpy

from xentops.kernels.simd.dtypes cimport native_type, type_code
from xentops.kernels.simd.vec cimport ceil_div, real
from xentops.runtime.threads cimport CACHE_LINE

ctypedef Py_ssize_t[4] Four

# Four axes of an array, in the order that a kernel chose. Strides are in bytes.
cdef struct Strided:
    char* data
    int code
    Four strides

cdef struct Box:
    Four start
    Four size

# Boxes of up to `step` that cover `shape`, numbered in C order.
cdef struct Boxes:
    Four shape
    Four step

# A box as runs along the last axis, in an array (strides in bytes) and in a buffer (in values).
cdef struct Runs:
    char* data
    int code
    Four size
    Four strides
    Four pitches

# Moves n values, `stride` bytes apart in the array and packed in the buffer.
ctypedef void (*RunMove)(char*, int code, Py_ssize_t stride, void*, Py_ssize_t n) noexcept nogil

cdef Box box_number(const Boxes* boxes, Py_ssize_t number) noexcept nogil

# Join the axes that continue each other on both sides. The buffer's last axis is packed.
cdef Runs runs_of(const Strided* view, const Box* box, const Py_ssize_t* pitches) noexcept nogil

cdef void read_box(
    const Strided* view, const Box* box, real* buffer, const Py_ssize_t* pitches
) noexcept nogil

cdef void write_box(
    const Strided* view, const Box* box, real* buffer, const Py_ssize_t* pitches
) noexcept nogil


cdef inline Strided strided_of(cnp.ndarray array) noexcept:
    cdef Strided view
    view.data, view.code = array.data, type_code(array)
    memcpy(view.strides, array.strides, sizeof(Four))
    return view


cdef inline char* box_origin(const Strided* view, const Box* box) noexcept nogil:
    cdef char* data = view.data
    cdef int dim
    for dim in range(4):
        data += box.start[dim] * view.strides[dim]
    return data


cdef inline char* address(
    char* data, const Py_ssize_t* strides, Py_ssize_t i, Py_ssize_t j, Py_ssize_t k
) noexcept nogil:
    return data + i * strides[0] + j * strides[1] + k * strides[2]


cdef inline Py_ssize_t volume(const Py_ssize_t* size) noexcept nogil:
    return size[0] * size[1] * size[2] * size[3]


cdef inline void dense_pitches(const Py_ssize_t* size, Py_ssize_t* pitches) noexcept nogil:
    pitches[3], pitches[2], pitches[1] = 1, size[3], size[3] * size[2]
    pitches[0] = pitches[1] * size[1]


cdef inline Py_ssize_t count_boxes(const Boxes* boxes) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int dim
    for dim in range(4):
        count *= ceil_div(boxes.shape[dim], boxes.step[dim])
    return count


cdef inline Py_ssize_t claim(Py_ssize_t* used, Py_ssize_t n_bytes) noexcept nogil:
    """Reserve scratch, with room for a vector that hangs over its end, and return its offset."""
    cdef Py_ssize_t offset = used[0]
    used[0] += (n_bytes + 2 * CACHE_LINE - 1) & -CACHE_LINE
    return offset


cdef inline void each_run(
    const Runs* runs, RunMove move, void* buffer, Py_ssize_t itemsize
) noexcept nogil:
    cdef Py_ssize_t i, j, k, n = runs.size[3], stride = runs.strides[3]
    cdef Py_ssize_t count = runs.size[2], apart = runs.strides[2], pitch = runs.pitches[2]
    cdef char* data
    cdef char* values
    for i in range(runs.size[0]):
        for j in range(runs.size[1]):
            data = address(runs.data, runs.strides, i, j, 0)
            values = <char*>buffer + (i * runs.pitches[0] + j * runs.pitches[1]) * itemsize
            for k in range(count):
                move(data + k * apart, runs.code, stride, values + k * pitch * itemsize, n)


cdef inline bint is_dense_from(
    const Strided* view, const Box* box, int first, Py_ssize_t itemsize
) noexcept nogil:
    """Tell whether the box's axes from `first` on are one packed run."""
    cdef Py_ssize_t stride = itemsize
    cdef int dim
    for dim in range(3, first - 1, -1):
        if box.size[dim] > 1 and view.strides[dim] != stride:
            return False
        stride *= box.size[dim]
    return True


cdef inline bint is_native_from(const Strided* view, const Box* box, int first) noexcept nogil:
    """Tell whether a kernel can use these axes in place of a buffer's."""
    return view.code == native_type() and is_dense_from(view, box, first, sizeof(real))
