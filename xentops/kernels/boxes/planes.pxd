# Pooling treats all planes alike. It sees an NCHW array as batches of boxes of
# (planes, rows, columns, inner planes), where inner planes lie side by side, as in channels-last
# images. N and C each give one of the batches, planes and inner planes, or one of them together.

cimport numpy as cnp
from libc.stdlib cimport llabs

from xentops.kernels.boxes.boxes cimport Strided, strided_of

cdef enum:
    MAX_INNER_PLANES = 512  # in a tile

cdef struct Planes:
    int near  # N or C, whichever has the smaller stride
    bint interleaved  # whether that axis gives the inner planes
    Py_ssize_t batches
    Py_ssize_t count
    Py_ssize_t inner

cdef struct Batches:
    Strided first
    Py_ssize_t stride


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


cdef inline Planes arrange_planes(cnp.ndarray model, cnp.ndarray a, cnp.ndarray b) noexcept:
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


cdef inline Batches batches_of(cnp.ndarray images, const Planes* planes) noexcept:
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
