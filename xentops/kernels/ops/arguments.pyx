# Questions about a call's arrays that would take Python longer than a small call itself.

import numpy

cimport numpy as cnp

from xentops.kernels.simd.arrays cimport allocate_like

cnp.import_array()

cdef enum:
    OVERLAP_EFFORT = 10000  # steps that NumPy may spend on proving interleaved arrays apart

cdef struct Extent:
    char* start
    char* stop


cdef inline Extent extent_of(cnp.ndarray array) noexcept:
    cdef Extent extent = Extent(array.data, array.data + cnp.PyArray_ITEMSIZE(array))
    cdef int dim
    for dim in range(array.ndim):
        extent.start += (array.shape[dim] - 1) * min(array.strides[dim], 0)
        extent.stop += (array.shape[dim] - 1) * max(array.strides[dim], 0)
    return extent


cdef bint overlaps(cnp.ndarray a, cnp.ndarray b) except -1:
    if b is None or cnp.PyArray_SIZE(a) == 0 or cnp.PyArray_SIZE(b) == 0:
        return False
    cdef Extent first = extent_of(a), second = extent_of(b)
    if first.stop <= second.start or second.stop <= first.start:
        return False
    return numpy.may_share_memory(a, b, OVERLAP_EFFORT)


cdef inline bint is_same_view(cnp.ndarray a, cnp.ndarray b) noexcept:
    return (
        b is not None and a.data == b.data and cnp.PyArray_SAMESHAPE(a, b)
        and cnp.PyArray_ITEMSIZE(a) == cnp.PyArray_ITEMSIZE(b)
        and cnp.PyArray_CompareLists(a.strides, b.strides, a.ndim)
    )


def can_write(cnp.ndarray out, tuple shape, cnp.dtype dtype, tuple in_step, tuple others):
    """Tell whether a kernel can write a result of this shape and dtype to `out` as it reads inputs.

    `out` may be exactly one of those `in_step`, whose values are read before they are written.
    """
    cdef cnp.ndarray array
    cdef int dim
    if not (
        cnp.PyArray_ISBEHAVED(out) and cnp.PyArray_EquivTypes(out.descr, dtype)
        and out.ndim == len(shape)
    ):
        return False
    for dim in range(out.ndim):
        if out.shape[dim] != shape[dim] or (out.strides[dim] == 0 and out.shape[dim] > 1):
            return False
    for array in in_step:
        if not is_same_view(out, array) and overlaps(out, array):
            return False
    for array in others:
        if overlaps(out, array):
            return False
    return True


def new_like(cnp.ndarray model, cnp.dtype dtype):
    return allocate_like(model, dtype)
