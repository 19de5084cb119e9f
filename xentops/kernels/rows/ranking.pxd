# Find a row's largest entries in linear time, without sorting it.
#
# Entries are in order of falling z, and equal ones in order of their indices.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from xentops.kernels.rows.whole_rows cimport BLOCK, Row
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, lane_int, lane_numbers, real, select, whole_vectors,
)

cdef enum:
    MOST_SORTED = 64  # by `sort_across`

# A place in that order. Ahead of it are the larger entries, and the equal ones below index `end`.
cdef struct Cut:
    real value
    real next  # the least number above `value`
    Py_ssize_t end

# Some of a row's entries, in order of their indices. z is padded with -inf.
cdef struct Leaders:
    real* z
    Py_ssize_t* indices
    Py_ssize_t n

# Set a cut with k to `most` entries ahead of it. False if the row holds NaN or +inf.
cdef bint find_cut(const Row* row, Py_ssize_t k, Py_ssize_t most, Cut* cut) noexcept nogil

# Collect the first k to `most` <= `with_slack(k)` entries, in `leaders_bytes` of memory.
# False if the row holds NaN, and perhaps if it holds +inf.
cdef bint find_leaders(
    const Row* row, Py_ssize_t k, Py_ssize_t most, void* memory, Leaders* leaders
) noexcept nogil

# Sort the first k entries of a vector of short rows, whose n classes lie `pitch` apart. Return NaN
# in the rows that hold NaN, and 0 in the others.
cdef Vec sort_across(
    const real* z, Py_ssize_t pitch, Py_ssize_t n, Py_ssize_t k, Vec* values, Vec* indices
) noexcept nogil


cdef inline bint sorts_across(Py_ssize_t k, Py_ssize_t classes, int lanes) noexcept nogil:
    """Tell whether `sort_across`, with so many lanes in use, beats a search in each row."""
    return k <= MOST_SORTED and classes <= 32 * lanes and k * classes <= 512 * lanes


cdef inline Py_ssize_t with_slack(Py_ssize_t k) noexcept nogil:
    """A cut that may let this many through is found in fewer steps."""
    return k + k // 2 + 8 if k < BLOCK else k


cdef inline Py_ssize_t leaders_room(Py_ssize_t k, Py_ssize_t classes) noexcept nogil:
    return whole_vectors(min(3 * with_slack(k), classes) if k < BLOCK else k) + LANES


cdef inline size_t leaders_bytes(Py_ssize_t k, Py_ssize_t classes) noexcept nogil:
    return leaders_room(k, classes) * (sizeof(real) + sizeof(Py_ssize_t))


cdef inline lane_int sign_bit() noexcept nogil:
    return <lane_int>(<size_t>1 << (8 * sizeof(real) - 1))


cdef inline int64_t ordinal(real value) noexcept nogil:
    """Number the floats in rising order, with 0 for both zeros."""
    cdef lane_int bits
    memcpy(&bits, &value, sizeof(real))
    return bits if bits >= 0 else -(bits ^ sign_bit())


cdef inline real from_ordinal(int64_t number) noexcept nogil:
    cdef lane_int bits = <lane_int>number if number >= 0 else <lane_int>(-number) ^ sign_bit()
    cdef real value
    memcpy(&value, &bits, sizeof(real))
    return value


cdef inline Cut cut_at(real value, Py_ssize_t end) noexcept nogil:
    return Cut(value, from_ordinal(ordinal(value) + 1), end)


cdef inline Mask is_ahead(Vec z, Py_ssize_t index, Cut cut) noexcept nogil:
    """For a vector that starts at `index`. NaN is ahead, so that it does not go unnoticed."""
    cdef Mask early = lane_numbers() < Vec(<real>(cut.end - index))
    return ~(z < select(early, Vec(cut.value), Vec(cut.next)))
