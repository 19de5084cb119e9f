# Elementwise steps. Truth values are 0 and 1.

from xentops.kernels.blocks.steps cimport Nest
from xentops.kernels.simd.arithmetic cimport lesser, magnitude, sqrt_of
from xentops.kernels.simd.exponentials cimport erf_of, exp_of, expm1_of, tanh_of
from xentops.kernels.simd.logarithms cimport log1p_of, log_of, logaddexp_of
from xentops.kernels.simd.math cimport strong_product, times_unless_zero
from xentops.kernels.simd.powers cimport power_of
from xentops.kernels.simd.slopes cimport bell, strong_quotient
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, larger, load, load_first, real, select, store, store_some,
)

ctypedef Vec (*Unary)(Vec) noexcept nogil
ctypedef Vec (*Binary)(Vec, Vec) noexcept nogil
ctypedef Vec (*Ternary)(Vec, Vec, Vec) noexcept nogil


cdef inline Vec apply_one(Unary f, Binary g, Ternary h, Vec* x) noexcept nogil:
    if f != NULL:
        return f(x[0])
    if g != NULL:
        return g(x[0], x[1])
    return h(x[0], x[1], x[2])


cdef inline void map_lines(const Nest* nest, Unary f, Binary g, Ternary h, int turn) noexcept nogil:
    """Apply the one function that is given, to `turn` vectors at a time. A repeated input is read
    from a vector of copies, so that one loop serves every pattern of broadcasting."""
    cdef int k, v, inputs = 1 if f != NULL else 2 if g != NULL else 3
    cdef Py_ssize_t i, n, _line, size = nest.size[0], out_pitch = nest.loop[1].stride[0]
    cdef char* out = nest.at[0]
    cdef real[3][LANES] copies
    cdef const char* line[3]
    cdef const real* source[3]
    cdef Py_ssize_t[3] step, pitch
    cdef Vec[3] x
    cdef Vec[4] y
    for k in range(inputs):
        line[k], pitch[k] = nest.at[k + 1], nest.loop[1].stride[k + 1]
        step[k] = LANES if nest.loop[0].stride[k + 1] else 0
    for _line in range(nest.size[1]):
        for k in range(inputs):
            store(copies[k], Vec((<const real*>line[k])[0]))
            source[k] = <const real*>line[k] if step[k] else <const real*>copies[k]
            line[k] += pitch[k]
        i = 0
        while i + turn * LANES <= size and turn:
            for v in range(turn):
                for k in range(inputs):
                    x[k] = load(source[k])
                    source[k] += step[k]
                y[v] = apply_one(f, g, h, x)
            for v in range(turn):
                store(<real*>out + i + v * LANES, y[v])
            i += turn * LANES
        while i < size:
            n = min(size - i, <Py_ssize_t>LANES)
            for k in range(inputs):
                x[k] = load(source[k]) if n == LANES else load_first(source[k], n, Vec(1.0))
                source[k] += step[k]
            store_some(<real*>out + i, n, apply_one(f, g, h, x))
            i += LANES
        out += out_pitch


cdef inline Vec truth(Mask holds) noexcept nogil:
    return select(holds, Vec(1.0), Vec(0.0))


cdef inline Vec same(Vec x) noexcept nogil:
    return x


cdef inline Vec negative_of(Vec x) noexcept nogil:
    return -x


cdef inline Vec magnitude_of(Vec x) noexcept nogil:
    return magnitude(x)


cdef inline Vec root_of(Vec x) noexcept nogil:
    return sqrt_of(x)


cdef inline Vec sign_of(Vec x) noexcept nogil:
    return select(x != x, x, truth(x > 0.0) - truth(x < 0.0))


cdef inline Vec sigmoid_slope_of(Vec x) noexcept nogil:
    return bell(x, 1)


cdef inline Vec tanh_slope_of(Vec x) noexcept nogil:
    return bell(x + x, 4)


cdef inline Vec plus(Vec a, Vec b) noexcept nogil:
    return a + b


cdef inline Vec minus(Vec a, Vec b) noexcept nogil:
    return a - b


cdef inline Vec times(Vec a, Vec b) noexcept nogil:
    return a * b


cdef inline Vec over(Vec a, Vec b) noexcept nogil:
    return a / b


cdef inline Vec maximum_of(Vec a, Vec b) noexcept nogil:
    return select(a != a, a, larger(a, b))


cdef inline Vec minimum_of(Vec a, Vec b) noexcept nogil:
    return select(a != a, a, lesser(a, b))


cdef inline Vec is_less(Vec a, Vec b) noexcept nogil:
    return truth(a < b)


cdef inline Vec is_at_most(Vec a, Vec b) noexcept nogil:
    return truth((a < b) | (a == b))


cdef inline Vec is_equal(Vec a, Vec b) noexcept nogil:
    return truth(a == b)


cdef inline Vec is_unequal(Vec a, Vec b) noexcept nogil:
    return truth(a != b)


cdef inline Vec exp_of_difference(Vec a, Vec b) noexcept nogil:
    return exp_of(a - b)


# A value's sigmoid and softplus, and those of its negative, all come from one `tail`.
cdef inline Vec tail_of(Vec x) noexcept nogil:
    return exp_of(-magnitude(x))


cdef inline Vec sigmoid_from(Vec x, Vec tail) noexcept nogil:
    return select(x > 0.0, Vec(1.0), tail) / (tail + 1.0)


cdef inline Vec softplus_from(Vec x, Vec log1p_of_tail) noexcept nogil:
    return larger(Vec(0.0), x) + log1p_of_tail


cdef inline Vec chosen(Vec condition, Vec a, Vec b) noexcept nogil:
    return select(condition != 0.0, a, b)


cdef inline Vec share_if_larger(Vec g, Vec a, Vec b) noexcept nogil:
    return select(a > b, g, select(a == b, g * 0.5, Vec(0.0)))


# In the order of `map_step`.
NAMES = (
    "copy", "negative", "absolute", "sqrt", "sign", "exp", "expm1", "log", "log1p", "tanh", "tail",
    "erf", "sigmoid_slope", "tanh_slope", "add", "subtract", "multiply", "divide", "maximum",
    "minimum", "less", "less_equal", "equal", "not_equal", "exp_of_difference", "sigmoid_from",
    "softplus_from", "logaddexp", "power", "weighted", "strong_multiply", "strong_divide", "where",
    "if_larger",
)


cdef void map_step(const Nest* nest) noexcept nogil:
    cdef Py_ssize_t which = nest.detail[0]
    if which == 0:
        map_lines(nest, same, NULL, NULL, 2)
    elif which == 1:
        map_lines(nest, negative_of, NULL, NULL, 2)
    elif which == 2:
        map_lines(nest, magnitude_of, NULL, NULL, 2)
    elif which == 3:
        map_lines(nest, root_of, NULL, NULL, 0)
    elif which == 4:
        map_lines(nest, sign_of, NULL, NULL, 0)
    elif which == 5:
        map_lines(nest, exp_of, NULL, NULL, 4)
    elif which == 6:
        map_lines(nest, expm1_of, NULL, NULL, 2)
    elif which == 7:
        map_lines(nest, log_of, NULL, NULL, 2)
    elif which == 8:
        map_lines(nest, log1p_of, NULL, NULL, 2)
    elif which == 9:
        map_lines(nest, tanh_of, NULL, NULL, 2)
    elif which == 10:
        map_lines(nest, tail_of, NULL, NULL, 2)
    elif which == 11:
        map_lines(nest, erf_of, NULL, NULL, 0)
    elif which == 12:
        map_lines(nest, sigmoid_slope_of, NULL, NULL, 2)
    elif which == 13:
        map_lines(nest, tanh_slope_of, NULL, NULL, 2)
    elif which == 14:
        map_lines(nest, NULL, plus, NULL, 4)
    elif which == 15:
        map_lines(nest, NULL, minus, NULL, 4)
    elif which == 16:
        map_lines(nest, NULL, times, NULL, 4)
    elif which == 17:
        map_lines(nest, NULL, over, NULL, 2)
    elif which == 18:
        map_lines(nest, NULL, maximum_of, NULL, 2)
    elif which == 19:
        map_lines(nest, NULL, minimum_of, NULL, 2)
    elif which == 20:
        map_lines(nest, NULL, is_less, NULL, 2)
    elif which == 21:
        map_lines(nest, NULL, is_at_most, NULL, 2)
    elif which == 22:
        map_lines(nest, NULL, is_equal, NULL, 2)
    elif which == 23:
        map_lines(nest, NULL, is_unequal, NULL, 2)
    elif which == 24:
        map_lines(nest, NULL, exp_of_difference, NULL, 4)
    elif which == 25:
        map_lines(nest, NULL, sigmoid_from, NULL, 2)
    elif which == 26:
        map_lines(nest, NULL, softplus_from, NULL, 2)
    elif which == 27:
        map_lines(nest, NULL, logaddexp_of, NULL, 0)
    elif which == 28:
        map_lines(nest, NULL, power_of, NULL, 0)
    elif which == 29:
        map_lines(nest, NULL, times_unless_zero, NULL, 4)
    elif which == 30:
        map_lines(nest, NULL, strong_product, NULL, 4)
    elif which == 31:
        map_lines(nest, NULL, strong_quotient, NULL, 2)
    elif which == 32:
        map_lines(nest, NULL, NULL, chosen, 2)
    elif which == 33:
        map_lines(nest, NULL, NULL, share_if_larger, 2)


def block_maps():
    """Return for each name the kernel's address, the loops that it runs, and its first detail."""
    return {name: (<size_t>map_step, 2, which) for which, name in enumerate(NAMES)}
