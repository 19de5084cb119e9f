# Steps that move values: between dtypes, between layouts, and by index.

from libc.stdint cimport uint8_t

from xentops.kernels.blocks.steps cimport Loop, Nest
from xentops.kernels.simd.dtypes cimport widen
from xentops.kernels.simd.vec cimport (
    LANES, Vec, gather_transposed, in_reals, load_some, real, scatter_transposed, store_some,
    transpose_exactly,
)


cdef void convert_step(const Nest* nest) noexcept nogil:
    """Read any dtype, whose code is the second detail, with any stride."""
    cdef const Py_ssize_t* pitch = nest.loop[1].stride
    cdef Py_ssize_t line
    for line in range(nest.size[1]):
        widen(
            nest.at[1] + line * pitch[1], <int>nest.detail[1], nest.loop[0].stride[1],
            <real*>(nest.at[0] + line * pitch[0]), nest.size[0],
        )


cdef void to_bool_step(const Nest* nest) noexcept nogil:
    cdef Py_ssize_t i, line, n = nest.size[0], step = in_reals(nest.loop[0].stride[1])
    cdef const real* source
    cdef uint8_t* to
    for line in range(nest.size[1]):
        to = <uint8_t*>(nest.at[0] + line * nest.loop[1].stride[0])
        source = <const real*>(nest.at[1] + line * nest.loop[1].stride[1])
        for i in range(n):
            to[i] = source[i * step] != 0


cdef void transpose_step(const Nest* nest) noexcept nogil:
    """The input is contiguous along the second loop."""
    cdef real* to = <real*>nest.at[0]
    cdef real* source = <real*>nest.at[1]
    cdef Py_ssize_t pitch = in_reals(nest.loop[0].stride[1])
    cdef Py_ssize_t to_pitch = in_reals(nest.loop[1].stride[0])
    cdef Py_ssize_t runs = nest.size[0], length = nest.size[1], whole = runs & -<Py_ssize_t>LANES
    cdef Py_ssize_t n, j = 0
    if runs < LANES <= length:
        j = length & -<Py_ssize_t>LANES
        scatter_transposed(to, to_pitch, j, source, pitch, runs)
    while j < length:
        n = min(length - j, <Py_ssize_t>LANES)
        if whole:
            gather_transposed(source + j, pitch, whole, to + j * to_pitch, to_pitch, n)
        if whole < runs:
            transpose_exactly(
                source + whole * pitch + j, pitch, to + j * to_pitch + whole, to_pitch,
                runs - whole, n,
            )
        j += LANES


cdef inline Py_ssize_t indexed(const Nest* nest, const char* index) noexcept nogil:
    """Return the offset for a float64 index; the details are the axis' length and stride. One out
    of range gives 0: the program reports it by other steps."""
    cdef double i = (<const double*>index)[0]
    cdef double length = nest.detail[0]
    i += length if i < 0 else 0
    return <Py_ssize_t>i * nest.detail[1] if 0 <= i < length else 0


cdef inline void move_indexed(const Nest* nest, bint adds) noexcept nogil:
    """Copy from the input at an index, or add to the result at one."""
    cdef Loop along = nest.loop[0]
    cdef const Py_ssize_t* pitch = nest.loop[1].stride
    cdef bint runs = along.stride[2] == 0 and along.stride[0] == along.stride[1] == sizeof(real)
    cdef Py_ssize_t i, line, n, offset
    cdef char* to
    cdef const char* source
    cdef const char* index
    cdef Vec values
    for line in range(nest.size[1]):
        to, source = nest.at[0] + line * pitch[0], nest.at[1] + line * pitch[1]
        index = nest.at[2] + line * pitch[2]
        i = 0
        while i < nest.size[0]:
            offset = indexed(nest, index)
            n = min(nest.size[0] - i, <Py_ssize_t>LANES) if runs else 1
            if runs and adds:
                values = load_some(<real*>(to + offset), n) + load_some(<const real*>source, n)
                store_some(<real*>(to + offset), n, values)
            elif runs:
                store_some(<real*>to, n, load_some(<const real*>(source + offset), n))
            elif adds:
                (<real*>(to + offset))[0] += (<const real*>source)[0]
            else:
                (<real*>to)[0] = (<const real*>(source + offset))[0]
            to, source = to + n * along.stride[0], source + n * along.stride[1]
            index, i = index + along.stride[2], i + n


cdef void take_step(const Nest* nest) noexcept nogil:
    move_indexed(nest, False)


cdef void put_step(const Nest* nest) noexcept nogil:
    move_indexed(nest, True)


def block_copies():
    """As `block_maps`."""
    return {
        "convert": (<size_t>convert_step, 2, 0),
        "to_bool": (<size_t>to_bool_step, 2, 0),
        "transpose": (<size_t>transpose_step, 2, 0),
        "take": (<size_t>take_step, 2, 0),
        "put": (<size_t>put_step, 2, 0),
    }
