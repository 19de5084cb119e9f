# Convert runs of any real dtype to and from `real`.
# Values are aligned and in native byte order; `readable` in arrays.pxd sees to that.

cimport numpy as cnp

from xentops.kernels.simd.vec cimport real

cdef extern from "numpy/arrayobject.h":
    # The one dtype defined outside NumPy that the ops let through.
    enum: BFLOAT16 "NPY_USERDEF"

# Read n values, `stride` bytes apart.
cdef void widen(
    const char* source, int code, Py_ssize_t stride, real* to, Py_ssize_t n
) noexcept nogil

# Write n values, `stride` bytes apart, as `real` or, from float32, as a half type.
cdef void narrow(
    const real* source, char* to, int code, Py_ssize_t stride, Py_ssize_t n
) noexcept nogil


cdef inline int type_code(cnp.ndarray array) noexcept:
    return min(cnp.PyArray_TYPE(array), <int>BFLOAT16)


cdef inline int native_type() noexcept nogil:
    return cnp.NPY_FLOAT32 if sizeof(real) == 4 else cnp.NPY_FLOAT64


cdef inline real read_one(const char* source, int code) noexcept nogil:
    cdef real value
    if code == cnp.NPY_FLOAT32:
        return (<const float*>source)[0]
    if code == cnp.NPY_FLOAT64:
        return <real>(<const double*>source)[0]
    widen(source, code, 0, &value, 1)
    return value
