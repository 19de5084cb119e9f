# A call's operands, of any rank and layout, and where each tile of them lies.
#
# The reduced axes number the *classes* and the others the *rows*. A tile is a *group* of rows by a
# *block* of classes, and is a two-dimensional strided view of every operand. Vectors run either
# *along* a row or *across* rows. Consecutive blocks form *segments*, which threads may take apart.
# If the innermost row axis is short, as in (batch, classes, 12), a group has several *folds* of it.
# None of this depends on the thread count, so neither do the results' bits.

cimport numpy as cnp
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport llabs

from xentops.kernels.simd.dtypes cimport native_type
from xentops.kernels.simd.vec cimport real

cdef enum:
    MAX_DIMS = 65  # NumPy's limit, and a spare axis of length 1

# A slot names an operand, or a tile buffer of each thread. A kernel numbers its own in an enum,
# from DRIVER_SLOTS on, or from LOGIT_SLOTS if it uses logits.pxd. All stay below MAX_SLOTS.
ctypedef int Slot

cdef enum:
    X  # the input that gives the shape, and whose memory order the tiles follow
    OUT  # the usual output
    STAGE  # a buffer for converting and transposing
    DRIVER_SLOTS
    MAX_SLOTS = 20

cdef enum Role:
    INPUT  # a value per row and class
    SIDE_INPUT  # the same, but often broadcast, so it has no say in the tiling
    OUTPUT  # a value per row and class
    PER_ROW  # read or written; it may leave out the class axes

cdef struct Operand:
    char* data
    Role role
    int code
    Py_ssize_t row_stride
    Py_ssize_t class_stride
    Py_ssize_t fold_stride
    bint folded  # its folds do not follow each other at the row stride
    Py_ssize_t strides[MAX_DIMS]

# The rows or the classes: one axis is cut into pieces, the others are stepped through.
cdef struct Side:
    int ndim
    int dims[MAX_DIMS]  # outermost first
    int cut
    Py_ssize_t length  # of the cut axis
    Py_ssize_t piece
    Py_ssize_t pieces  # along the cut axis
    Py_ssize_t count  # pieces over all axes

cdef struct Layout:
    int ndim
    uint64_t class_axes  # one bit per axis
    Py_ssize_t size
    Py_ssize_t shape[MAX_DIMS]
    uint32_t present  # one bit per slot
    uint32_t buffered
    int n_buffers
    int n_inputs  # of the role INPUT
    int n_outputs
    int n_bound
    Slot bound[MAX_SLOTS]
    Operand operands[MAX_SLOTS]
    Side rows
    Side classes
    Py_ssize_t fold  # rows per step of the rows' cut axis
    Py_ssize_t group_rows  # at most, and in whole vectors
    bint along
    bint prefetches
    bint keeps_subnormals
    bint retains  # a group's blocks stay in the workspace until they are written
    Py_ssize_t tile_size
    Py_ssize_t segment_blocks
    Py_ssize_t segments


# Start a layout with x in the slot X. Bind the other operands, and then call `cut_into_tiles`.
cdef void begin_layout(Layout* layout, cnp.ndarray x, uint64_t class_axes) noexcept

# Put an array, unless it is None, into a free slot. It must broadcast to x or to x's rows, be
# `readable`, and outlive the layout. Outputs hold `real` or, from float32, a half type.
cdef void bind(Layout* layout, Slot slot, cnp.ndarray array, Role role) noexcept

# Sort each side's axes by X's strides, and merge those that continue each other in all operands.
cdef void order_axes(Layout* layout) noexcept nogil


cdef inline bint has(const Layout* layout, Slot slot) noexcept nogil:
    return layout.present >> slot & 1


cdef inline bint is_packed(int code, Py_ssize_t stride) noexcept nogil:
    return code == native_type() and stride == sizeof(real)


cdef inline bint is_class_axis(const Layout* layout, int dim) noexcept nogil:
    return layout.class_axes >> dim & 1


cdef inline void add_buffer(Layout* layout, Slot slot) noexcept nogil:
    """Give each thread a tile in `work.buffers[slot]`. Inputs have theirs already."""
    layout.buffered |= 1 << slot
    layout.n_buffers += 1


cdef inline size_t spacing(const Layout* layout, int dim) noexcept nogil:
    """Orders the axes as they lie in memory; broadcast ones count as outermost."""
    return <size_t>llabs(layout.operands[X].strides[dim]) - 1
