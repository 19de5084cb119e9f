# The tiles and blocks of whole_rows.pxd.

from xentops.kernels.rows.layout cimport Layout, Operand, Side, order_axes, spacing
from xentops.kernels.rows.logits cimport load_logits
from xentops.kernels.rows.tiles cimport Tile, Work
from xentops.kernels.rows.tiling cimport MAX_ROWS, MAX_STRIPS
from xentops.kernels.simd.lanes cimport over_lanes
from xentops.kernels.simd.vec cimport LANES, ceil_div, whole_vectors

cdef enum:
    LINE_ROWS = 16  # as many may share a cache line
    SEGMENT_BLOCKS = 4
    CACHED = 1 << 20  # values


cdef void choose_axis(const Layout* layout, Side* side) noexcept nogil:
    """Take the innermost axis that fills a cache line, or else the longest."""
    cdef int i
    side.cut = layout.ndim
    for i in range(side.ndim):
        if layout.shape[side.dims[i]] >= min(layout.shape[side.cut], <Py_ssize_t>LINE_ROWS):
            side.cut = side.dims[i]
    side.length = layout.shape[side.cut]


cdef void cut_axis(const Layout* layout, Side* side, Py_ssize_t piece) noexcept nogil:
    cdef int i
    side.piece = min(piece, side.length)
    side.count = side.pieces = ceil_div(side.length, piece)
    for i in range(side.ndim):
        if side.dims[i] != side.cut:
            side.count *= layout.shape[side.dims[i]]


cdef void cut_whole_rows(Layout* layout, bint along, bint may_be_shared) noexcept nogil:
    """For a layout that is not empty."""
    cdef Operand* operand
    cdef int i
    order_axes(layout)
    choose_axis(layout, &layout.classes)
    choose_axis(layout, &layout.rows)
    for i in range(layout.n_bound):
        operand = &layout.operands[layout.bound[i]]
        operand.row_stride = operand.fold_stride = operand.strides[layout.rows.cut]
        operand.class_stride, operand.folded = operand.strides[layout.classes.cut], False
    cdef Py_ssize_t rows = BLOCK // layout.classes.length
    if not along:
        rows = min(max(rows & -<int>LINE_ROWS, LINE_ROWS), <Py_ssize_t>MAX_ROWS, MAX_STRIPS * LANES)
    elif rows and spacing(layout, layout.rows.cut) < spacing(layout, layout.classes.cut):
        rows = LINE_ROWS
    cut_axis(layout, &layout.classes, BLOCK)
    cut_axis(layout, &layout.rows, min(max(rows, 1), MAX_STRIPS) if along else rows)
    layout.fold, layout.along, layout.retains = 1, along, False
    layout.prefetches = layout.size > CACHED
    layout.group_rows = whole_vectors(layout.rows.piece)
    layout.tile_size = layout.group_rows * layout.classes.piece
    if along:
        layout.tile_size = layout.rows.piece * whole_vectors(layout.classes.piece)
    layout.segment_blocks = layout.classes.count
    if may_be_shared and layout.rows.count == 1:
        layout.segment_blocks = max(<Py_ssize_t>SEGMENT_BLOCKS, layout.classes.count // 64)
    layout.segments = ceil_div(layout.classes.count, layout.segment_blocks)


cdef Block block_of(const Row* row, Py_ssize_t first) noexcept nogil:
    cdef Py_ssize_t n = min(row.whole.n - first, <Py_ssize_t>BLOCK), pitch = whole_vectors(n)
    cdef Work* work = row.work
    cdef int i, slot
    if row.whole.z != NULL:
        return Block(row.whole.z + first, first, n, row.whole.max)
    for i in range(work.layout.n_bound):
        slot = work.layout.bound[i]
        work.pointers[slot] = (
            work.group_pointers[slot] + first * work.layout.operands[slot].class_stride
        )
    work.first_class, work.tile = first, Tile(True, 1, n, 1, n, pitch, 1, pitch // LANES)
    load_logits(work, row.logits, NULL)
    return Block(work.buffers[row.logits.source], first, n, over_lanes(work.first[0], True))
