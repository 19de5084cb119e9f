# The routes that moves.pxd takes for each dtype and layout.

from libc.stdlib cimport llabs

from xentops.kernels.rows.layout cimport STAGE, Operand, Slot, has, is_packed
from xentops.kernels.rows.tiles cimport LINES_AHEAD, LONG_LINE, Loaded, Tile, Work
from xentops.kernels.simd.dtypes cimport narrow, native_type, read_one, widen
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, copy_reals, first_lanes, gather_transposed, in_reals, load, load_first,
    prefetch, real, scatter_transposed, select, store,
)


cdef void pad_lines(const Tile* tile, real* values, double fill) noexcept nogil:
    cdef Py_ssize_t line, pitch = tile.pitch
    cdef real* last = values + pitch - LANES
    cdef Mask valid = first_lanes(tile.length - (pitch - LANES))
    if tile.length != pitch:
        for line in range(tile.lines):
            store(last + line * pitch, select(valid, load(last + line * pitch), Vec(fill)))


cdef bint move_across_lines(Work* work, View view, real* values, bint loading) noexcept nogil:
    cdef Tile tile = work.tile
    cdef Py_ssize_t i, pitch = tile.lines
    cdef real* memory = work.buffers[STAGE]
    cdef bint direct = is_packed(view.code, view.line_stride)
    # Other dtypes and strides pass through the stage, in one run or in one run per lane.
    cdef bint one_run = view.lane_stride == tile.lines * view.line_stride
    cdef Py_ssize_t runs = 0 if direct else 1 if one_run else tile.length
    cdef Py_ssize_t run_length = tile.lines * (tile.length if one_run else 1)
    if tile.lines == 1 or not 0 < llabs(view.line_stride) < llabs(view.lane_stride):
        return False
    if not (direct or one_run or tile.lines >= 16):
        return False
    if direct:
        memory, pitch = <real*>view.data, in_reals(view.lane_stride)
    if loading:
        for i in range(runs):
            widen(view.data + i * view.lane_stride, view.code, view.line_stride, memory + i * pitch,
                  run_length)
    i = 0
    while i < tile.lines:
        (gather_transposed if loading else scatter_transposed)(
            memory + i, pitch, tile.length, values + i * tile.pitch, tile.pitch,
            min(<Py_ssize_t>LANES, tile.lines - i),
        )
        i += LANES
    if not loading:
        for i in range(runs):
            narrow(memory + i * pitch, view.data + i * view.lane_stride, view.code,
                   view.line_stride, run_length)
    return True


cdef inline void load_run(
    const real* source, real* to, Py_ssize_t n, double fill, Py_ssize_t ahead
) noexcept nogil:
    """Copy n values and pad the last vector, while prefetching `ahead` bytes on, unless 0."""
    cdef Py_ssize_t at = 0
    while n - at >= LANES:
        if ahead:
            prefetch(<const char*>(source + at) + ahead)
        store(to + at, load(source + at))
        at += LANES
    if at < n:
        store(to + at, load_first(source + at, n - at, Vec(fill)))


cdef inline void move_folded(Work* work, View view, real* values, bint loading) noexcept nogil:
    cdef Tile tile = work.tile
    cdef Py_ssize_t line, run, fold = work.layout.fold, runs = tile.length // fold
    cdef real* stage = work.buffers[STAGE]
    cdef View near = view
    cdef char* memory
    cdef real* own
    cdef bint staged = (
        not is_packed(view.code, view.lane_stride)
        and view.line_stride == fold * view.lane_stride
        and view.fold_stride == tile.lines * view.line_stride
    )
    if staged:
        near = View(<char*>stage, native_type(), sizeof(real), fold * sizeof(real),
                    tile.lines * fold * sizeof(real), True)
    if staged and loading:
        widen(view.data, view.code, view.lane_stride, stage, tile.lines * tile.length)
    for line in range(tile.lines):
        for run in range(runs):
            memory = near.data + line * near.line_stride + run * near.fold_stride
            own = values + line * tile.pitch + run * fold
            if is_packed(near.code, near.lane_stride) and loading:
                load_run(<real*>memory, own, fold, 0.0, 0)
            elif is_packed(near.code, near.lane_stride):
                copy_reals(own, <real*>memory, fold)
            elif loading:
                widen(memory, near.code, near.lane_stride, own, fold)
            else:
                narrow(own, memory, near.code, near.lane_stride, fold)
    if staged and not loading:
        narrow(stage, view.data, view.code, view.lane_stride, tile.lines * tile.length)


cdef inline bint is_one_run(const Tile* tile, View view) noexcept nogil:
    """Tell whether short lines lie end to end, so that one vectorised loop can convert them."""
    return tile.length < LONG_LINE and view.line_stride == tile.length * view.lane_stride != 0


cdef real* load_tile(Work* work, Slot slot, double fill) noexcept nogil:
    cdef Tile tile = work.tile
    cdef View view = view_of(work, slot)
    cdef real* values = work.buffers[slot]
    cdef Py_ssize_t line, i
    cdef real* to
    cdef Vec constant
    work.loaded[slot].source = NULL
    if view.folded:
        move_folded(work, view, values, True)
        pad_lines(&tile, values, fill)
        return values
    if not is_packed(view.code, view.lane_stride) and is_one_run(&tile, view):
        to = work.buffers[STAGE]
        widen(view.data, view.code, view.lane_stride, to, tile.lines * tile.length)
        view.data, view.code = <char*>to, native_type()
        view.lane_stride, view.line_stride = sizeof(real), tile.length * sizeof(real)
    if is_packed(view.code, view.lane_stride):
        for line in range(tile.lines):
            load_run(<real*>(view.data + line * view.line_stride), values + line * tile.pitch,
                     tile.length, fill, LINES_AHEAD * view.line_stride)
        return values
    if view.lane_stride == 0 and tile.length > 0:
        for line in range(tile.lines):
            constant = Vec(read_one(view.data + line * view.line_stride, view.code))
            for i in range(tile.pitch // LANES):
                store(values + line * tile.pitch + i * LANES, constant)
    elif not move_across_lines(work, view, values, True):
        for line in range(tile.lines):
            widen(view.data + line * view.line_stride, view.code, view.lane_stride,
                  values + line * tile.pitch, tile.length)
    pad_lines(&tile, values, fill)
    return values


cdef const real* read_tile(Work* work, Slot slot) noexcept nogil:
    cdef Loaded* loaded = &work.loaded[slot]
    if not has(work.layout, slot):
        return NULL
    if not (
        loaded.source == work.pointers[slot]
        and loaded.lines == work.tile.lines
        and loaded.length == work.tile.length
    ):
        load_tile(work, slot, 0.0)
        loaded.source = work.pointers[slot]
        loaded.lines, loaded.length = work.tile.lines, work.tile.length
    return work.buffers[slot]


cdef void store_tile(Work* work, Slot buffer, Slot output) noexcept nogil:
    cdef real* values = work.buffers[buffer]
    cdef View view = view_of(work, output)
    cdef real* stage = work.buffers[STAGE]
    cdef Tile tile = work.tile
    cdef Py_ssize_t line, i
    if view.folded:
        move_folded(work, view, values, False)
    elif is_one_run(&tile, view):
        for line in range(tile.lines):  # each line's padding is overwritten by the next
            for i in range(tile.pitch // LANES):
                store(stage + line * tile.length + i * LANES,
                      load(values + line * tile.pitch + i * LANES))
        narrow(stage, view.data, view.code, view.lane_stride, tile.lines * tile.length)
    elif not move_across_lines(work, view, values, False):
        for line in range(tile.lines):
            narrow(values + line * tile.pitch, view.data + line * view.line_stride, view.code,
                   view.lane_stride, tile.length)


cdef void load_rows(const Work* work, Slot slot, double factor, real* to) noexcept nogil:
    cdef const double* source
    cdef Py_ssize_t row, step, rows = work.tile.rows
    if not has(work.layout, slot):
        for row in range(work.row_vectors):
            store(to + row * LANES, Vec(factor))
    else:
        source = <const double*>work.group_pointers[slot]
        step = work.layout.operands[slot].row_stride // <Py_ssize_t>sizeof(double)
        if step == 1:  # a loop of its own, which the compiler vectorises
            for row in range(rows):
                to[row] = <real>(source[row] * factor)
        else:
            for row in range(rows):
                to[row] = <real>(source[row * step] * factor)
    row = (work.row_vectors - 1) * LANES
    store(to + row, select(first_lanes(rows - row), load(to + row), Vec(0.0)))


cdef void store_rows(const Work* work, Slot slot, const real* values) noexcept nogil:
    cdef const Operand* operand = &work.layout.operands[slot]
    if has(work.layout, slot):
        narrow(values, work.group_pointers[slot], operand.code, operand.row_stride,
               work.tile.rows)
