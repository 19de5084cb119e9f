# Broadcast the operands of layout.pxd, and put their axes in order.

cimport numpy as cnp
from libc.stdint cimport uint64_t

from xentops.kernels.simd.dtypes cimport type_code


cdef void begin_layout(Layout* layout, cnp.ndarray x, uint64_t class_axes) noexcept:
    cdef int dim
    layout.ndim, layout.class_axes, layout.size = x.ndim, class_axes, 1
    layout.present = layout.buffered = 0
    layout.n_bound = layout.n_buffers = layout.n_inputs = layout.n_outputs = 0
    layout.keeps_subnormals = False
    for dim in range(x.ndim):
        layout.shape[dim] = x.shape[dim]
        layout.size *= x.shape[dim]
    layout.shape[x.ndim] = 1
    bind(layout, X, x, INPUT)
    add_buffer(layout, STAGE)


cdef void bind(Layout* layout, Slot slot, cnp.ndarray array, Role role) noexcept:
    if array is None:
        return
    cdef Operand* operand = &layout.operands[slot]
    cdef bint skip_classes = role == PER_ROW and array.ndim < layout.ndim
    cdef int dim, own = array.ndim - 1
    operand.data, operand.code, operand.role = array.data, type_code(array), role
    layout.present |= 1 << slot
    layout.bound[layout.n_bound] = slot
    layout.n_bound += 1
    layout.n_inputs += role == INPUT
    layout.n_outputs += role == OUTPUT
    if role == INPUT or role == SIDE_INPUT:
        add_buffer(layout, slot)
    operand.strides[layout.ndim] = 0
    for dim in range(layout.ndim - 1, -1, -1):
        operand.strides[dim] = 0
        if own >= 0 and not (skip_classes and is_class_axis(layout, dim)):
            if array.shape[own] != 1:
                operand.strides[dim] = array.strides[own]
            own -= 1


cdef bint can_merge(Layout* layout, int outer, int inner) noexcept nogil:
    cdef const Py_ssize_t* strides
    cdef int i
    for i in range(layout.n_bound):
        strides = &layout.operands[layout.bound[i]].strides[0]
        if strides[outer] != strides[inner] * layout.shape[inner]:
            return False
    return True


cdef void collect_axes(Layout* layout, Side* side, bint classes) noexcept nogil:
    """Sort and merge one side's axes."""
    cdef int dim, i, n = 0
    for dim in range(layout.ndim):
        if is_class_axis(layout, dim) == classes and layout.shape[dim] != 1:
            if layout.shape[dim] == 0:
                side.dims[0], n = dim, 1
                break
            i = n
            while i > 0 and spacing(layout, side.dims[i - 1]) < spacing(layout, dim):
                side.dims[i] = side.dims[i - 1]
                i -= 1
            side.dims[i] = dim
            n += 1
    side.ndim = 0
    for i in range(n):
        dim = side.dims[i]
        if side.ndim > 0 and can_merge(layout, side.dims[side.ndim - 1], dim):
            side.ndim -= 1
            layout.shape[dim] *= layout.shape[side.dims[side.ndim]]
        side.dims[side.ndim] = dim
        side.ndim += 1


cdef void order_axes(Layout* layout) noexcept nogil:
    collect_axes(layout, &layout.rows, False)
    collect_axes(layout, &layout.classes, True)
