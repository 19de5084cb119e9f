# Find the sheets of sheets.pxd, and move them to buffers and back.

from libc.stdlib cimport llabs

from xentops.kernels.rows.layout cimport Layout, Operand, Slot, is_packed, order_axes
from xentops.kernels.simd.dtypes cimport narrow, native_type, read_one, widen
from xentops.kernels.simd.vec cimport (
    LANES, Vec, copy_reals, gather_transposed, in_reals, load_some, prefetch, real,
    scatter_transposed, store, whole_vectors,
)

cdef enum:
    AHEAD = 16  # lines


cdef void cut_into_sheets(Sheets* sheets, int axis) noexcept nogil:
    cdef Layout* layout = &sheets.layout
    cdef int i, dim
    order_axes(layout)
    sheets.axis, sheets.lane_axis, sheets.count = axis, layout.ndim, 1
    # The innermost axis that fills a vector, or else the longest.
    for i in range(layout.rows.ndim):
        dim = layout.rows.dims[i]
        sheets.count *= layout.shape[dim]
        if layout.shape[dim] >= min(layout.shape[sheets.lane_axis], <Py_ssize_t>LANES):
            sheets.lane_axis = dim
    sheets.lines, sheets.lanes = layout.shape[axis], layout.shape[sheets.lane_axis]
    sheets.count //= sheets.lanes


cdef Sheet sheet_of(
    const Sheets* sheets, Slot slot, Py_ssize_t number, Py_ssize_t line, Py_ssize_t lane
) noexcept nogil:
    cdef const Operand* operand = &sheets.layout.operands[slot]
    cdef Sheet sheet = Sheet(
        operand.data, operand.code, operand.strides[sheets.axis], operand.strides[sheets.lane_axis]
    )
    cdef int i, dim
    sheet.data += line * sheet.line_stride + lane * sheet.lane_stride
    for i in range(sheets.layout.rows.ndim - 1, -1, -1):
        dim = sheets.layout.rows.dims[i]
        if dim != sheets.lane_axis:
            sheet.data += number % sheets.layout.shape[dim] * operand.strides[dim]
            number //= sheets.layout.shape[dim]
    return sheet


cdef inline void move_run(
    char* data, int code, Py_ssize_t stride, real* buffer, Py_ssize_t n, bint inward
) noexcept nogil:
    cdef Py_ssize_t last = whole_vectors(n) - LANES
    if is_packed(code, stride) and inward:
        copy_reals(<real*>data, buffer, last)
        store(buffer + last, load_some(<real*>data + last, n - last))
    elif is_packed(code, stride):
        copy_reals(buffer, <real*>data, n)
    elif inward:
        store(buffer + last, Vec(0.0))
        widen(data, code, stride, buffer, n)
    else:
        narrow(buffer, data, code, stride, n)


cdef void transpose_sheet(Sheet sheet, Extent extent, real* buffer, bint inward) noexcept nogil:
    cdef real* data = <real*>sheet.data
    cdef Py_ssize_t n, line = 0, step = extent.pitch, pitch = in_reals(sheet.lane_stride)
    if sheet.line_stride < 0:
        data, buffer, step = data - (extent.lines - 1), buffer + (extent.lines - 1) * step, -step
    while line < extent.lines:
        n = min(extent.lines - line, <Py_ssize_t>LANES)
        if inward:
            gather_transposed(data + line, pitch, extent.lanes, buffer + line * step, step, n)
        else:
            scatter_transposed(data + line, pitch, extent.lanes, buffer + line * step, step, n)
        line += n


cdef void move_by_lanes(Sheet sheet, Extent extent, real* buffer, bint inward) noexcept nogil:
    cdef Py_ssize_t lane, line, step = in_reals(sheet.line_stride)
    cdef real* data
    for line in range(extent.lines if inward else 0):
        store(buffer + (line + 1) * extent.pitch - LANES, Vec(0.0))
    for lane in range(extent.lanes):
        data = <real*>(sheet.data + lane * sheet.lane_stride)
        for line in range(extent.lines):
            if inward:
                buffer[line * extent.pitch + lane] = data[line * step]
            else:
                data[line * step] = buffer[line * extent.pitch + lane]


cdef void move_sheet(Sheet sheet, Extent extent, real* buffer, bint inward) noexcept nogil:
    cdef Py_ssize_t line
    cdef char* data
    cdef real* own
    if extent.order == NULL and extent.pitch == 1:
        move_run(sheet.data, sheet.code, sheet.line_stride, buffer, extent.lines, inward)
        return
    cdef bint is_along = extent.order == NULL and is_packed(sheet.code, llabs(sheet.line_stride))
    if is_along and extent.lanes > 1:
        transpose_sheet(sheet, extent, buffer, inward)
        return
    if (
        extent.order == NULL and sheet.code == native_type()
        and (extent.lanes == 1 or 0 < llabs(sheet.line_stride) < llabs(sheet.lane_stride))
    ):
        move_by_lanes(sheet, extent, buffer, inward)
        return
    for line in range(extent.lines):
        data = sheet.data + sheet.line_stride * (extent.order[line] if extent.order else line)
        own = buffer + line * extent.pitch
        if extent.order != NULL and line + AHEAD < extent.lines:
            prefetch(sheet.data + sheet.line_stride * extent.order[line + AHEAD])
        if extent.lanes == 1 and inward:
            store(own, Vec(read_one(data, sheet.code)))
        elif extent.lanes == 1 and sheet.code == native_type():
            (<real*>data)[0] = own[0]
        else:
            move_run(data, sheet.code, sheet.lane_stride, own, extent.lanes, inward)
