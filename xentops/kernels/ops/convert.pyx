# Convert a matrix for BLAS, and back. NumPy converts half precision one value at a time.

cimport numpy as cnp

from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.dtypes cimport narrow, type_code, widen
from xentops.kernels.simd.vec cimport keep_subnormals, real
from xentops.runtime.threads cimport run

cnp.import_array()

cdef struct Conversion:
    char* stored
    int code
    Py_ssize_t line_stride
    Py_ssize_t stride
    real* packed
    Py_ssize_t packed_stride  # between lines, in values
    Py_ssize_t length
    bint widening


cdef void convert_lines(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* _scratch
) noexcept nogil:
    cdef Conversion* job = <Conversion*>data
    cdef Py_ssize_t line
    cdef char* stored
    cdef real* packed
    keep_subnormals()
    for line in range(start, stop):
        stored = job.stored + line * job.line_stride
        packed = job.packed + line * job.packed_stride
        if job.widening:
            widen(stored, job.code, job.stride, packed, job.length)
        else:
            narrow(packed, stored, job.code, job.stride, job.length)


def convert(cnp.ndarray stored, cnp.ndarray packed, bint widening):
    """Copy a matrix of any dtype to `packed`, which holds `real` in contiguous rows.

    Without `widening`, copy the other way, from float32 to half precision.
    """
    cdef Conversion job
    if widening:
        stored = readable(stored)
    job.stored, job.code = stored.data, type_code(stored)
    job.line_stride, job.stride = stored.strides[0], stored.strides[1]
    job.packed, job.packed_stride = <real*>packed.data, packed.strides[0] // sizeof(real)
    job.length, job.widening = packed.shape[1], widening
    run(convert_lines, &job, packed.shape[0], packed.shape[0] * job.length, 0)
