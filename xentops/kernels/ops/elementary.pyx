"""The elementary functions on whole arrays."""

import numpy

cimport numpy as cnp

from xentops.kernels.simd.arithmetic cimport sqrt_of
from xentops.kernels.simd.exponentials cimport erf_of, exp_of, expm1_of, sigmoid_of, tanh_of
from xentops.kernels.simd.logarithms cimport log1p_of, log_of, logaddexp_of, softplus_of
from xentops.kernels.simd.powers cimport power_of
from xentops.kernels.simd.vec cimport (
    LANES, Vec, ceil_div, keep_subnormals, load, load_first, real, store, store_first,
)
from xentops.runtime.threads cimport run

cnp.import_array()

# In the order of `evaluate`.
UNARY = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf", "sqrt")
BINARY = ("logaddexp", "power")

cdef enum:
    PIECE = 4096  # values; a whole number of vectors

cdef struct Job:
    int function
    const real* x
    const real* y
    real* out
    Py_ssize_t size


cdef inline Vec evaluate(int function, Vec x, Vec y) noexcept nogil:
    if function == 0:
        return exp_of(x)
    elif function == 1:
        return expm1_of(x)
    elif function == 2:
        return log_of(x)
    elif function == 3:
        return log1p_of(x)
    elif function == 4:
        return tanh_of(x)
    elif function == 5:
        return sigmoid_of(x)
    elif function == 6:
        return softplus_of(x)
    elif function == 7:
        return erf_of(x)
    elif function == 8:
        return sqrt_of(x)
    elif function == 9:
        return logaddexp_of(x, y)
    return power_of(x, y)


cdef void map_vectors(
    int function, const real* x, const real* y, real* out, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i < n:
        store(out + i, evaluate(function, load(x + i), load(y + i)))
        i += LANES


cdef void map_pieces(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Py_ssize_t first = start * PIECE, end = min(stop * PIECE, job.size)
    cdef Py_ssize_t left = end % LANES
    cdef Py_ssize_t last = end - left
    cdef real x[LANES]
    cdef real y[LANES]
    keep_subnormals()
    map_vectors(job.function, job.x + first, job.y + first, job.out + first, last - first)
    if left:
        store(x, load_first(job.x + last, left, Vec(1.0)))
        store(y, load_first(job.y + last, left, Vec(1.0)))
        map_vectors(job.function, x, y, x, LANES)
        store_first(job.out + last, left, load(x))


def elementary(str name, *operands):
    """Return the function `name` of the operands, broadcast, in this build's precision."""
    if name not in {1: UNARY, 2: BINARY}.get(len(operands), ()):
        raise ValueError(f"no elementary function {name!r} takes {len(operands)} operands")
    dtype = numpy.float32 if sizeof(real) == 4 else numpy.float64
    arrays = [numpy.require(array, dtype, "CAE") for array in numpy.broadcast_arrays(*operands)]
    cdef cnp.ndarray x = arrays[0], y = arrays[len(arrays) - 1]
    cdef cnp.ndarray out = numpy.empty_like(x)
    cdef Job job = Job(
        (UNARY + BINARY).index(name), <real*>x.data, <real*>y.data, <real*>out.data, out.size
    )
    run(map_pieces, &job, ceil_div(job.size, PIECE), job.size, 0)
    return out
