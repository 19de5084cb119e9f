# The elementwise steps of a backward pass, as NumPy ufuncs on `real`.

cimport numpy as cnp
from libc.math cimport isfinite
from libc.string cimport memset

from xentops.kernels.simd.math cimport strong_product
from xentops.kernels.simd.slopes cimport bell, strong_quotient
from xentops.kernels.simd.vec cimport (
    LANES, Vec, any_lane, load, load_first, load_some, real, store, store_some,
)

cnp.import_array()

cdef extern from "<fenv.h>" nogil:
    enum: FE_INVALID
    enum: FE_OVERFLOW
    int fetestexcept(int)
    int feclearexcept(int)

cnp.import_umath()

ctypedef Vec (*Elementwise)(Vec, Vec) noexcept nogil


cdef inline Vec slope_of_sigmoid(Vec x, Vec _same) noexcept nogil:
    return bell(x, 1)


cdef inline Vec slope_of_tanh(Vec x, Vec _same) noexcept nogil:
    return bell(x + x, 4)


cdef inline Vec load_spaced(const char* source, Py_ssize_t step, Py_ssize_t n) noexcept nogil:
    """Spare lanes repeat the first, so that they raise no floating-point flag of their own."""
    cdef real[LANES] lanes
    cdef Py_ssize_t i
    cdef Vec first = Vec((<const real*>source)[0])
    if step == sizeof(real):
        return load_first(<const real*>source, n, first)
    if step == 0:
        return first
    for i in range(LANES):
        lanes[i] = (<const real*>(source + (i * step if i < n else 0)))[0]
    return load(lanes)


cdef inline void apply_elementwise(
    Elementwise formula, int inputs, char** data, Py_ssize_t size, cnp.npy_intp* steps
) noexcept nogil:
    cdef char* a = data[0]
    cdef char* b = data[inputs - 1]
    cdef char* out = data[inputs]
    cdef Py_ssize_t a_step = steps[0], b_step = steps[inputs - 1], out_step = steps[inputs]
    cdef Py_ssize_t i, n
    cdef real[LANES] lanes
    cdef Vec y, first_a, first_b
    cdef bint runs = out_step == sizeof(real) and (a_step | b_step) == sizeof(real)
    while size > 0:
        n = min(size, <Py_ssize_t>LANES)
        first_a, first_b = load_spaced(a, a_step, n), load_spaced(b, b_step, n)
        if runs and size >= 8 * LANES:  # each input is contiguous or one number
            n = LANES - (<size_t>out // sizeof(real)) % LANES  # up to an aligned store
            if n == LANES:
                n = size & -<Py_ssize_t>LANES
                for i in range(n // LANES):
                    store(<real*>out + i * LANES, formula(
                        load(<real*>a + i * LANES) if a_step else first_a,
                        load(<real*>b + i * LANES) if b_step else first_b,
                    ))
                a, b, out, size = a + n * a_step, b + n * b_step, out + n * out_step, size - n
                continue
        y = formula(first_a, first_b)
        if out_step == sizeof(real):
            store_some(<real*>out, n, y)
        else:
            store(lanes, y)
            for i in range(n):
                (<real*>(out + i * out_step))[0] = lanes[i]
        a, b, out, size = a + n * a_step, b + n * b_step, out + n * out_step, size - n
    if inputs == 1 and fetestexcept(FE_INVALID | FE_OVERFLOW):  # no slope has cause to warn
        feclearexcept(FE_INVALID | FE_OVERFLOW)


cdef void product_loop(char** data, cnp.npy_intp* n, cnp.npy_intp* steps, void* _) noexcept nogil:
    apply_elementwise(strong_product, 2, data, n[0], steps)


cdef void quotient_loop(char** data, cnp.npy_intp* n, cnp.npy_intp* steps, void* _) noexcept nogil:
    apply_elementwise(strong_quotient, 2, data, n[0], steps)


cdef void sigmoid_loop(char** data, cnp.npy_intp* n, cnp.npy_intp* steps, void* _) noexcept nogil:
    apply_elementwise(slope_of_sigmoid, 1, data, n[0], steps)


cdef void tanh_loop(char** data, cnp.npy_intp* n, cnp.npy_intp* steps, void* _) noexcept nogil:
    apply_elementwise(slope_of_tanh, 1, data, n[0], steps)


# NumPy keeps pointers into these.
cdef void* UFUNC_LOOPS[4]
cdef char UFUNC_TYPES[3]
memset(UFUNC_TYPES, cnp.NPY_FLOAT if sizeof(real) == 4 else cnp.NPY_DOUBLE, 3)


cdef new_ufunc(int slot, void* loop, int inputs, char* name):
    UFUNC_LOOPS[slot] = loop
    return cnp.PyUFunc_FromFuncAndData(
        <cnp.PyUFuncGenericFunction*>&UFUNC_LOOPS[slot], NULL, UFUNC_TYPES, 1, inputs, 1,
        cnp.PyUFunc_None, name, NULL, 0,
    )


strong_multiply = new_ufunc(0, <void*>product_loop, 2, "strong_multiply")
strong_divide = new_ufunc(1, <void*>quotient_loop, 2, "strong_divide")
sigmoid_slope = new_ufunc(2, <void*>sigmoid_loop, 1, "sigmoid_slope")
tanh_slope = new_ufunc(3, <void*>tanh_loop, 1, "tanh_slope")


def surely_finite(x):
    """Tell that `x` is a contiguous array of finite `real`s. False may also mean another layout."""
    if not cnp.PyArray_Check(x):
        return isfinite(x)
    cdef cnp.ndarray array = <cnp.ndarray>x
    if not (
        cnp.PyArray_TYPE(array) == UFUNC_TYPES[0]
        and cnp.PyArray_ISONESEGMENT(array)
        and cnp.PyArray_ISBEHAVED_RO(array)
    ):
        return False
    cdef const real* values = <const real*>array.data
    cdef Py_ssize_t size = cnp.PyArray_SIZE(array)
    cdef Vec even = Vec(0.0), odd = Vec(0.0)  # x * 0 is NaN unless x is finite
    while size >= 2 * LANES:
        even, odd = load(values) * 0.0 + even, load(values + LANES) * 0.0 + odd
        values, size = values + 2 * LANES, size - 2 * LANES
    if size >= LANES:
        even, values, size = load(values) * 0.0 + even, values + LANES, size - LANES
    return not any_lane(even != load_some(values, size) * 0.0 + odd)
