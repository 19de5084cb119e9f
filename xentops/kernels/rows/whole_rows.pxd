# Rows of logits with one class axis, for kernels that choose among the classes.
#
# Such a kernel may go through a row several times, and a draw must not depend on the layout or on
# the other rows. So the kernel says which way vectors run, and blocks always have BLOCK classes.
# A row of several blocks lies along vectors, and is a group of its own.

from xentops.kernels.rows.layout cimport X, Layout
from xentops.kernels.rows.logits cimport Logits
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.vec cimport real

cdef enum:
    BLOCK = 4096

# Values of z, padded with -inf to whole vectors.
cdef struct Block:
    const real* z
    Py_ssize_t first  # the index of z[0] in its row
    Py_ssize_t n
    real max

cdef struct Row:
    Block whole  # z is NULL if the row is loaded block by block
    Work* work
    const Logits* logits

# In place of `cut_into_tiles`. Threads measure a lone row together if it `may_be_shared`.
cdef void cut_whole_rows(Layout* layout, bint along, bint may_be_shared) noexcept nogil

# Return up to BLOCK classes from `first` on. They last until the next call.
cdef Block block_of(const Row* row, Py_ssize_t first) noexcept nogil


cdef inline Row row_in_memory(const real* z, Py_ssize_t n, real max) noexcept nogil:
    return Row(Block(z, 0, n, max), <Work*>NULL, <Logits*>NULL)


cdef inline Row row_of(Work* work, const Logits* logits, Py_ssize_t r, real max) noexcept nogil:
    """Row number r of a group along vectors. If that is one tile, it must have been loaded."""
    cdef const real* z = NULL
    if work.layout.classes.count == 1:
        z = work.buffers[X] + r * work.tile.pitch
    return Row(Block(z, 0, work.layout.classes.length, max), work, logits)


cdef inline char* result_of(const Work* work, int slot, Py_ssize_t r) noexcept nogil:
    return work.group_pointers[slot] + r * work.layout.operands[slot].row_stride
