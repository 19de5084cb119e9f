# Random bits: Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).

from libc.stdint cimport uint32_t, uint64_t

from xentops.kernels.simd.vec cimport Words, multiply_low_halves, same_words

cdef enum:
    DRAW_VECTORS = 4  # independent counters in flight, to hide the multiplier's latency


cdef inline void philox(uint64_t key, Words* low, Words* high, int n) noexcept nogil:
    """Replace the halves of n <= DRAW_VECTORS vectors of counters by their random bits."""
    cdef Words[DRAW_VECTORS] a, b, c, d  # their upper halves hold junk
    cdef Words left, right, half = same_words(0xffffffffU)
    cdef uint32_t key0 = key, key1 = key >> 32
    cdef int v, _round
    for v in range(n):
        a[v], b[v], c[v], d[v] = low[v], low[v] >> 32, high[v], high[v] >> 32
    for _round in range(10):
        for v in range(n):
            left = multiply_low_halves(a[v], same_words(0xd2511f53U))
            right = multiply_low_halves(c[v], same_words(0xcd9e8d57U))
            a[v] = (right >> 32) ^ b[v] ^ same_words(key0)
            c[v] = (left >> 32) ^ d[v] ^ same_words(key1)
            b[v], d[v] = right, left
        key0 += 0x9e3779b9U
        key1 += 0xbb67ae85U
    for v in range(n):
        low[v], high[v] = (a[v] & half) | (b[v] << 32), (c[v] & half) | (d[v] << 32)
