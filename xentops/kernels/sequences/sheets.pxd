# Arrays of any rank and layout as sheets, for kernels that work along one axis in order.
#
# A sheet's *lines* follow that axis, and its *lanes* one other. The rest number the sheets.

from libc.stdint cimport int64_t

from xentops.kernels.rows.layout cimport Layout, Slot
from xentops.kernels.simd.vec cimport LANES, Vec, real, store

cdef struct Sheets:
    Layout layout
    int axis
    int lane_axis
    Py_ssize_t lines
    Py_ssize_t lanes
    Py_ssize_t count

cdef struct Sheet:
    char* data
    int code
    Py_ssize_t line_stride
    Py_ssize_t lane_stride

# The part of a sheet that a buffer holds.
cdef struct Extent:
    Py_ssize_t lines
    Py_ssize_t lanes
    Py_ssize_t pitch  # between the buffer's lines: whole vectors, or 1 for a single lane
    const int64_t* order  # the lines' numbers, or NULL for 0, 1, 2...

# Choose the lanes, once the layout's operands are bound. Its one class axis is `axis`.
cdef void cut_into_sheets(Sheets* sheets, int axis) noexcept nogil

# Return an operand's sheet, from a line and a lane on.
cdef Sheet sheet_of(
    const Sheets* sheets, Slot slot, Py_ssize_t number, Py_ssize_t line, Py_ssize_t lane
) noexcept nogil

# Convert part of a sheet to a buffer, whose last vectors are padded with zeros, or back from it.
cdef void move_sheet(Sheet sheet, Extent extent, real* buffer, bint inward) noexcept nogil


cdef inline void fill(real* buffer, Py_ssize_t n, Vec value) noexcept nogil:
    """Set n values, and the rest of their last vector, which is written even if n is 0."""
    cdef Py_ssize_t at = LANES
    store(buffer, value)
    while at < n:
        store(buffer + at, value)
        at += LANES
