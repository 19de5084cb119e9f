# The moves of boxes.pxd.

from xentops.kernels.simd.dtypes cimport narrow, native_type, widen
from xentops.kernels.simd.vec cimport LANES, ceil_div, copy_reals, in_reals, real, transpose_exactly


cdef Box box_number(const Boxes* boxes, Py_ssize_t number) noexcept nogil:
    cdef Box box
    cdef Py_ssize_t count
    cdef int dim
    for dim in range(3, -1, -1):
        box.start[dim] = 0
        if number and boxes.step[dim] < boxes.shape[dim]:
            count = ceil_div(boxes.shape[dim], boxes.step[dim])
            box.start[dim] = number % count * boxes.step[dim]
            number //= count
        box.size[dim] = min(boxes.step[dim], boxes.shape[dim] - box.start[dim])
    return box


cdef Runs runs_of(const Strided* view, const Box* box, const Py_ssize_t* pitches) noexcept nogil:
    cdef Runs runs
    cdef int dim, last = 3
    runs.data, runs.code = box_origin(view, box), view.code
    for dim in range(4):
        runs.size[dim], runs.strides[dim], runs.pitches[dim] = 1, 0, 1
    for dim in range(3, -1, -1):
        if box.size[dim] == 1:
            continue
        if pitches[dim] == runs.size[last] * runs.pitches[last]:
            if runs.size[last] == 1:
                runs.strides[last] = view.strides[dim]
            if view.strides[dim] == runs.size[last] * runs.strides[last]:
                runs.size[last] *= box.size[dim]
                continue
        last -= 1
        runs.size[last], runs.strides[last] = box.size[dim], view.strides[dim]
        runs.pitches[last] = pitches[dim]
    return runs


cdef inline void read_packed_run(
    char* data, int _code, Py_ssize_t _stride, void* values, Py_ssize_t n
) noexcept nogil:
    copy_reals(<real*>data, <real*>values, n)


cdef inline void read_run(
    char* data, int code, Py_ssize_t stride, void* values, Py_ssize_t n
) noexcept nogil:
    widen(data, code, stride, <real*>values, n)


cdef inline void write_packed_run(
    char* data, int _code, Py_ssize_t _stride, void* values, Py_ssize_t n
) noexcept nogil:
    copy_reals(<real*>values, <real*>data, n)


cdef inline void write_run(
    char* data, int code, Py_ssize_t stride, void* values, Py_ssize_t n
) noexcept nogil:
    narrow(<real*>values, data, code, stride, n)


cdef void transpose_plane(
    const real* source, Py_ssize_t pitch, real* to, Py_ssize_t to_pitch, Py_ssize_t runs,
    Py_ssize_t n,
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef const real* corner
    cdef real* mirror
    for i from 0 <= i < runs by LANES:
        for j from 0 <= j < n by LANES:
            corner, mirror = source + i * pitch + j, to + j * to_pitch + i
            if runs - i >= LANES and n - j >= LANES:
                transpose_exactly(corner, pitch, mirror, to_pitch, LANES, LANES)
            else:
                transpose_exactly(
                    corner, pitch, mirror, to_pitch, min(runs - i, LANES), min(n - j, LANES)
                )


cdef bint move_crosswise(const Runs* runs, real* buffer, bint writing) noexcept nogil:
    """Transpose, if the array is packed along another axis than the buffer is."""
    cdef Py_ssize_t i, j, stride = in_reals(runs.strides[3])
    cdef int dim, outer, middle
    cdef real* data
    cdef real* values
    for dim in range(3):
        if runs.strides[dim] == sizeof(real) and runs.size[dim] * runs.size[3] >= 3 * LANES:
            break
    else:
        return False
    if runs.code != native_type() or min(runs.size[dim], runs.size[3]) < 3:
        return False
    outer, middle = dim == 0, 2 - (dim == 2)
    for i in range(runs.size[outer]):
        for j in range(runs.size[middle]):
            data = <real*>(runs.data + i * runs.strides[outer] + j * runs.strides[middle])
            values = buffer + i * runs.pitches[outer] + j * runs.pitches[middle]
            if writing:
                transpose_plane(
                    values, runs.pitches[dim], data, stride, runs.size[dim], runs.size[3]
                )
            else:
                transpose_plane(
                    data, stride, values, runs.pitches[dim], runs.size[3], runs.size[dim]
                )
    return True


cdef inline bint has_packed_runs(const Runs* runs) noexcept nogil:
    return runs.code == native_type() and runs.strides[3] == sizeof(real)


cdef void read_box(
    const Strided* view, const Box* box, real* buffer, const Py_ssize_t* pitches
) noexcept nogil:
    cdef Runs runs = runs_of(view, box, pitches)
    if has_packed_runs(&runs):
        each_run(&runs, read_packed_run, buffer, sizeof(real))
    elif not move_crosswise(&runs, buffer, False):
        each_run(&runs, read_run, buffer, sizeof(real))


cdef void write_box(
    const Strided* view, const Box* box, real* buffer, const Py_ssize_t* pitches
) noexcept nogil:
    cdef Runs runs = runs_of(view, box, pitches)
    if has_packed_runs(&runs):
        each_run(&runs, write_packed_run, buffer, sizeof(real))
    elif not move_crosswise(&runs, buffer, True):
        each_run(&runs, write_run, buffer, sizeof(real))
