# A call's operands, of any rank and layout, and where each tile of them lies.
#
# The reduced axes number the *classes* and the others the *rows*. A tile is a *group* of rows by a
# *block* of classes, and is a two-dimensional strided view of every operand. Vectors run either
# *along* a row or *across* rows. Consecutive blocks form *segments*, which threads may take apart.
# If the innermost row axis is short, as in (batch, classes, 12), a group has several *folds* of it.
# None of this depends on the thread count, so neither do the results' bits.

cimport numpy as cnp
from libc.stdint cimport uint64_t
from libc.stdlib cimport llabs

from xentops.kernels.simd.dtypes cimport native_type, type_code
from xentops.kernels.simd.vec cimport real

cdef enum:
    MAX_DIMS = 65  # NumPy's limit, and a spare axis of length 1

cdef enum Slot:
    # One value per row and class.
    X
    BIAS
    WHERE
    PARTNER  # logsumexp's b, dense labels, or an upstream gradient
    CLASS_WEIGHT
    OUT
    # One value per row.
    LABEL
    WEIGHT
    UPSTREAM
    RESULT
    SECOND_RESULT
    ARGMAX
    SLOTS

cdef struct Operand:
    char* data  # NULL if absent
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
    int n_bound
    Slot bound[<int>SLOTS]
    Operand operands[<int>SLOTS]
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


cdef inline bint has(const Layout* layout, Slot slot) noexcept nogil:
    return layout.operands[<int>slot].data != NULL


cdef inline bint is_packed(int code, Py_ssize_t stride) noexcept nogil:
    return code == native_type() and stride == sizeof(real)


cdef inline bint is_class_axis(const Layout* layout, int dim) noexcept nogil:
    return layout.class_axes >> dim & 1


cdef inline void begin_layout(Layout* layout, cnp.ndarray x, uint64_t class_axes) noexcept:
    cdef int i
    layout.ndim, layout.class_axes, layout.n_bound, layout.size = x.ndim, class_axes, 0, 1
    layout.keeps_subnormals = False
    for i in range(x.ndim):
        layout.shape[i] = x.shape[i]
        layout.size *= x.shape[i]
    layout.shape[x.ndim] = 1
    for i in range(<int>SLOTS):
        layout.operands[i].data = NULL
    bind(layout, X, x)


cdef inline void bind(Layout* layout, Slot slot, cnp.ndarray array) noexcept:
    """Broadcast `array`, if any, into a slot. Arrays per row may leave out the class axes."""
    if array is None:
        return
    cdef Operand* operand = &layout.operands[<int>slot]
    cdef bint skip_classes = slot >= LABEL and array.ndim < layout.ndim
    cdef int dim, own = array.ndim - 1
    operand.data, operand.code = array.data, type_code(array)
    layout.bound[layout.n_bound] = slot
    layout.n_bound += 1
    operand.strides[layout.ndim] = 0
    for dim in range(layout.ndim - 1, -1, -1):
        operand.strides[dim] = 0
        if own >= 0 and not (skip_classes and is_class_axis(layout, dim)):
            if array.shape[own] != 1:
                operand.strides[dim] = array.strides[own]
            own -= 1


cdef inline size_t spacing(const Layout* layout, int dim) noexcept nogil:
    """Orders the axes as they lie in memory; broadcast ones count as outermost."""
    return <size_t>llabs(layout.operands[<int>X].strides[dim]) - 1


cdef inline Py_ssize_t locate(
    const Layout* layout, const Side* side, Py_ssize_t index, char** pointers
) noexcept nogil:
    """Advance each operand's pointer to piece `index`, and return its start on the cut axis."""
    cdef Py_ssize_t position, extent, start = 0
    cdef int i, k, dim, slot
    for i in range(side.ndim - 1, -1, -1):
        dim, position = side.dims[i], index
        if i > 0:
            extent = side.pieces if dim == side.cut else layout.shape[dim]
            position, index = index % extent, index // extent
        if dim == side.cut:
            position *= side.piece
            start = position
        for k in range(layout.n_bound):
            slot = layout.bound[k]
            pointers[slot] += position * layout.operands[slot].strides[dim]
    return start
