# The load and store steps between operands of any dtype and layout and a thread's tiles.
# Loads need a bound input, and stores a bound output, unless a function says otherwise.

from xentops.kernels.rows.layout cimport Operand, Slot, is_packed
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.vec cimport real

# An operand's part of the current tile.
cdef struct View:
    char* data
    int code
    Py_ssize_t lane_stride
    Py_ssize_t line_stride
    Py_ssize_t fold_stride
    bint folded  # a line is in several runs

# Load or store by transposing, if that is how the operand lies in memory.
cdef bint move_across_lines(Work* work, View view, real* values, bint loading) noexcept nogil

# Bring an operand into its buffer, padded with `fill`, for the caller to change.
cdef real* load_tile(Work* work, Slot slot, double fill) noexcept nogil

# An operand's tile, padded with zeros; NULL if the operand is absent.
cdef const real* read_tile(Work* work, Slot slot) noexcept nogil

cdef void store_tile(Work* work, Slot buffer, Slot output) noexcept nogil

# Read a float64 per row of the group, or 1 if absent, times a factor; zeros in the padding.
cdef void load_rows(const Work* work, Slot slot, double factor, real* to) noexcept nogil

# Write one value per row of the group, if the slot is wanted.
cdef void store_rows(const Work* work, Slot slot, const real* values) noexcept nogil


cdef inline View view_of(const Work* work, Slot slot) noexcept nogil:
    cdef const Operand* operand = &work.layout.operands[slot]
    cdef View view
    view.data, view.code = work.pointers[slot], operand.code
    view.lane_stride = operand.class_stride if work.tile.along else operand.row_stride
    view.line_stride = operand.row_stride if work.tile.along else operand.class_stride
    view.fold_stride, view.folded = operand.fold_stride, operand.folded
    return view


cdef inline bint has_packed_lines(View view) noexcept nogil:
    return is_packed(view.code, view.lane_stride) and not view.folded
