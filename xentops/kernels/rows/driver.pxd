# Run a row kernel: measure each block, merge the blocks' statistics, finish the rows, and write
# each block. A row that fits one tile is loaded once. A longer one's blocks are retained if the
# layout says so, and otherwise loaded again for writing. ops/entropy.pyx is a short example.
#
# The statistics are the kernel's own struct of Vec and Sum fields, for one vector of rows.

from xentops.kernels.rows.layout cimport Layout
from xentops.kernels.rows.tiles cimport Work

# Fill `work.row_vectors` statistics from the current tile.
ctypedef void (*Measure)(Work* work, void* stats) noexcept nogil
# Add to one struct the statistics of the same rows' later classes.
ctypedef void (*Merge)(Work* work, void* stats, void* later) noexcept nogil
# Set the coefficients for `write`. Each thread that shares the rows does so, and the one that is to
# `report` also stores the results per row.
ctypedef void (*Finish)(Work* work, void* stats, bint report) noexcept nogil
# Store the current tile of each OUTPUT. Not called if none is bound.
ctypedef void (*Write)(Work* work) noexcept nogil

cdef struct RowKernel:
    size_t stats_bytes
    Measure measure
    Merge merge
    Finish finish
    Write write
    size_t own_bytes  # of `work.own`, which is aligned for Vec

# The layout has been cut into tiles. The kernel finds `options` in its Work.
cdef int run_rows(const Layout* layout, RowKernel kernel, void* options) except -1
