# The conversion loops of dtypes.pxd.

cimport numpy as cnp
from libc.stdint cimport int16_t, int32_t, int64_t, int8_t, uint16_t, uint32_t, uint64_t, uint8_t
from libc.string cimport memcpy

from xentops.kernels.simd.vec cimport narrow_to_halves, real, widen_halves

ctypedef fused stored:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double


cdef inline float float_of_bits(uint32_t bits) noexcept nogil:
    cdef float value
    memcpy(&value, &bits, 4)
    return value


cdef inline uint32_t bits_of_float(float value) noexcept nogil:
    cdef uint32_t bits
    memcpy(&bits, &value, 4)
    return bits


cdef inline float float_of_half(uint32_t half) noexcept nogil:
    cdef uint32_t size = half & 0x7fff
    cdef uint32_t bits = (size << 13) + ((127 - 15) << 23) * (2 if size >= 0x7c00 else 1)
    cdef uint32_t subnormal = bits_of_float(<float><int32_t>size * <float>5.9604644775390625e-08)
    return float_of_bits((subnormal if size < 0x400 else bits) | (half & 0x8000) << 16)


cdef inline uint16_t half_of_float(float value) noexcept nogil:
    cdef uint32_t bits = bits_of_float(value)
    cdef uint32_t size = bits & 0x7fffffff
    cdef uint32_t half = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13
    # Floats next to 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    cdef uint32_t subnormal = bits_of_float(float_of_bits(size) + <float>0.5) - (126 << 23)
    half = subnormal if size < (127 - 14) << 23 else min(half, <uint32_t>0x7c00)
    return (0x7e00 if size > 0x7f800000 else half) | (bits >> 16 & 0x8000)


cdef inline uint16_t bfloat_of_float(float value) noexcept nogil:
    cdef uint32_t bits = bits_of_float(value)
    cdef uint32_t rounded = bits + <uint32_t>0x7fff + (bits >> 16 & <uint32_t>1)
    return (<uint32_t>0x7fc00000 if value != value else rounded) >> 16


cdef inline real widened(stored value, int code) noexcept nogil:
    if stored is uint16_t:
        if code == cnp.NPY_FLOAT16:
            return float_of_half(value)
        if code == BFLOAT16:
            return float_of_bits(<uint32_t>value << 16)
    if stored is uint8_t:
        if code == cnp.NPY_BOOL:  # a comparison would become a branch
            return <real>((<int32_t>value + 255) >> 8)
    return <real>value


cdef inline void widen_from(
    const stored* source, int code, Py_ssize_t stride, real* to, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i, step = stride // <Py_ssize_t>sizeof(stored)
    if step == 1:  # a loop of its own, which the compiler vectorises
        for i in range(n):
            to[i] = widened(source[i], code)
    elif step == 2 and sizeof(stored) == sizeof(real):  # x[..., ::2], or x.real
        for i in range(n):
            to[i] = widened(source[2 * i], code)
    else:
        for i in range(n):
            to[i] = widened(source[i * step], code)


cdef void widen(
    const char* source, int code, Py_ssize_t stride, real* to, Py_ssize_t n
) noexcept nogil:
    cdef const uint16_t* halves = <const uint16_t*>source
    cdef Py_ssize_t done
    if code == cnp.NPY_FLOAT32:
        widen_from(<const float*>source, cnp.NPY_FLOAT32, stride, to, n)
    elif code == cnp.NPY_FLOAT64:
        widen_from(<const double*>source, cnp.NPY_FLOAT64, stride, to, n)
    elif code == cnp.NPY_BOOL:
        widen_from(<const uint8_t*>source, cnp.NPY_BOOL, stride, to, n)
    elif code == cnp.NPY_FLOAT16:
        done = widen_halves(halves, to, n) if stride == 2 else 0
        widen_from(halves + done, cnp.NPY_FLOAT16, stride, to + done, n - done)
    elif code == BFLOAT16:
        widen_from(halves, BFLOAT16, stride, to, n)
    elif code == cnp.NPY_BYTE:
        widen_from(<const int8_t*>source, cnp.NPY_BYTE, stride, to, n)
    elif code == cnp.NPY_UBYTE:
        widen_from(<const uint8_t*>source, cnp.NPY_UBYTE, stride, to, n)
    elif code == cnp.NPY_SHORT:
        widen_from(<const int16_t*>source, cnp.NPY_SHORT, stride, to, n)
    elif code == cnp.NPY_USHORT:
        widen_from(halves, cnp.NPY_USHORT, stride, to, n)
    elif code == cnp.NPY_INT:
        widen_from(<const int32_t*>source, cnp.NPY_INT, stride, to, n)
    elif code == cnp.NPY_UINT:
        widen_from(<const uint32_t*>source, cnp.NPY_UINT, stride, to, n)
    elif code == cnp.NPY_LONG or code == cnp.NPY_LONGLONG:
        widen_from(<const int64_t*>source, cnp.NPY_LONG, stride, to, n)
    else:
        widen_from(<const uint64_t*>source, cnp.NPY_ULONG, stride, to, n)


cdef inline void narrow_to(
    const real* source, uint16_t* to, int code, Py_ssize_t step, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t i
    cdef float value
    for i in range(n):
        value = <float>source[i]
        to[i * step] = bfloat_of_float(value) if code == BFLOAT16 else half_of_float(value)


cdef void narrow(
    const real* source, char* to, int code, Py_ssize_t stride, Py_ssize_t n
) noexcept nogil:
    cdef uint16_t* halves = <uint16_t*>to
    cdef Py_ssize_t i
    if code == native_type() and stride == sizeof(real):
        memcpy(to, source, n * sizeof(real))
    elif code == native_type() or sizeof(real) == 8:
        for i in range(n):
            (<real*>(to + i * stride))[0] = source[i]
    elif stride != 2:
        narrow_to(source, halves, code, stride // 2, n)
    elif code == BFLOAT16:
        narrow_to(source, halves, BFLOAT16, 1, n)
    else:
        i = narrow_to_halves(source, halves, n)
        narrow_to(source + i, halves + i, cnp.NPY_FLOAT16, 1, n - i)
