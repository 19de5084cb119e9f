# Run a row kernel: measure each block, merge the blocks' statistics, finish the rows, and write
# each block. A row that fits one tile is loaded once. A longer one's blocks are retained if the
# layout says so, and otherwise loaded again for writing.

from xentops.kernels.rows.layout cimport Layout
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.sums cimport Sum
from xentops.kernels.simd.vec cimport Vec, real

# Target weights t against logits z with maximum m.
cdef struct Targets:
    Sum mass  # of t
    Sum gap  # of t * (m - z)

# What is known of one vector of rows. A kernel uses the fields that it needs.
cdef struct Stats:
    Vec max
    Sum top  # weight of the entries equal to the maximum
    Sum below  # exp(z - max) of the others, lifted; for linear kernels, their plain sum
    Vec picked  # z at the index label; for a weighted logsumexp, the largest |b|
    Targets labels
    Targets smoothing
    Sum inside  # entries that `where` keeps
    Vec argmax_high  # in two parts, since float32 counts only to 2**24
    Vec argmax_low

cdef struct Job:
    Layout layout
    # Fill in the statistics of the current tile.
    void (*measure)(Job*, Work*, Stats*) noexcept nogil
    # Add a later part of the same vector of rows.
    void (*merge)(Job*, Stats*, Stats*) noexcept nogil
    # Set the coefficients for `write`; with the flag, also store the results per row.
    void (*finish)(Job*, Work*, Stats*, bint) noexcept nogil
    # Store the current tile of OUT.
    void (*write)(Job*, Work*) noexcept nogil
    double scale
    double softcap  # 0 for none
    # When threads take rows apart: every segment's statistics, and every group's retained blocks.
    Stats* shared
    real* shared_blocks

# Run a job whose layout is finished.
cdef int run_job(Job* job) except -1
