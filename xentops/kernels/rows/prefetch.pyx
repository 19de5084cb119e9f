# Where the streams of prefetch.pxd start.

from libc.stdlib cimport llabs

from xentops.kernels.rows.layout cimport INPUT, OUTPUT, SIDE_INPUT, Layout, Operand, Role, Slot
from xentops.kernels.rows.tiles cimport Stream, Work, tile_vectors
from xentops.kernels.simd.vec cimport ceil_div
from xentops.runtime.threads cimport CACHE_LINE


cdef void add_stream(Work* work, Slot slot, bint next_tile) noexcept nogil:
    """The next tile's address is a guess, which is wrong only where an axis ends."""
    cdef const Operand* operand = &work.layout.operands[slot]
    cdef Stream* stream = &work.streams[work.n_streams]
    cdef Py_ssize_t inner = operand.class_stride, outer = operand.fold_stride
    cdef Py_ssize_t length = work.tile.classes, runs = work.tile.rows
    if work.layout.fold > 1:
        runs //= work.layout.fold
    if outer == 0 and work.layout.classes.count == 1:
        return
    stream.at = work.pointers[slot]
    if next_tile and work.first_class + length < work.layout.classes.length:
        stream.at += length * inner
    elif next_tile:
        stream.at += runs * outer - work.first_class * inner
    if work.layout.fold > 1:  # the usual layout has each fold's classes end to end
        if inner != work.layout.fold * operand.row_stride:
            return
        inner, length = operand.row_stride, length * work.layout.fold
    elif runs > 1 and llabs(outer) < llabs(inner):
        inner, outer, length, runs = outer, inner, runs, length
    if outer == length * inner:
        length, runs = length * runs, 1
    if not 0 < inner <= CACHE_LINE:
        return
    stream.run, stream.gap, stream.goal = length * inner, outer, stream.at
    stream.end = stream.at + stream.run
    stream.at = line_start(stream.at)
    stream.pace = ceil_div(stream.run * runs, max(tile_vectors(work), 1))
    work.n_streams += 1


cdef void aim_streams(Work* work, bint measuring) noexcept nogil:
    cdef const Layout* layout = work.layout
    cdef Role role
    cdef int i
    work.n_streams = 0
    if not layout.prefetches:
        return
    for i in range(layout.n_bound):
        role = layout.operands[layout.bound[i]].role
        if role == INPUT or role == SIDE_INPUT:
            add_stream(work, layout.bound[i], True)
        elif role == OUTPUT and work.writing:
            add_stream(work, layout.bound[i], not measuring)
