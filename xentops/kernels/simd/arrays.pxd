# Make inputs readable, and allocate results.
# These need the GIL, and `cnp.import_array()` in the module that uses them.

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport malloc

cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void*, cnp.dtype, void* base)
    # These steal a reference to the dtype.
    object PyArray_NewLikeArray(cnp.ndarray, cnp.NPY_ORDER, cnp.dtype, int subclass)
    object new_array "PyArray_Empty" (int ndim, cnp.npy_intp* shape, cnp.dtype, int fortran)


cdef inline cnp.ndarray readable(array):
    """The array itself, or a copy if it is unaligned or byte-swapped."""
    if array is None or cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>array):
        return <cnp.ndarray>array
    return array.astype(array.dtype.newbyteorder("="))


cdef inline cnp.ndarray packed(cnp.ndarray array):
    if array is None or cnp.PyArray_ISCARRAY_RO(array):
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


cdef inline bint is_broadcast(cnp.ndarray array) noexcept:
    cdef int dim
    for dim in range(array.ndim):
        if array.strides[dim] == 0:
            return True
    return False


cdef inline cnp.ndarray allocate_like(cnp.ndarray model, cnp.dtype dtype):
    """An empty array in the model's memory order; C order if the model is a broadcast view."""
    cdef cnp.NPY_ORDER order = cnp.NPY_ANYORDER if is_broadcast(model) else cnp.NPY_KEEPORDER
    Py_INCREF(dtype)
    return PyArray_NewLikeArray(model, order, dtype, 0)


cdef inline cnp.ndarray new_four(tuple shape, cnp.dtype dtype, bint fortran):
    cdef cnp.npy_intp[4] sizes = [shape[0], shape[1], shape[2], shape[3]]
    Py_INCREF(dtype)
    return new_array(4, sizes, dtype, fortran)


cdef inline cnp.ndarray new_in_order_of(cnp.ndarray model, tuple shape, cnp.dtype dtype):
    """As `allocate_like`, with another shape of four sizes."""
    if cnp.PyArray_IS_C_CONTIGUOUS(model) or is_broadcast(model):
        return new_four(shape, dtype, False)
    import numpy
    return numpy.empty_like(model, dtype, shape=shape, subok=False)


cdef inline double* new_doubles(Py_ssize_t n) except NULL:
    cdef double* memory = <double*>malloc((n + 1) * sizeof(double))
    if memory == NULL:
        raise MemoryError(f"cannot allocate {n} partial sums")
    return memory
