# A thread's workspace, and the tile that it is at.
#
# A tile holds `lines` runs of `length` values, each padded to whole vectors. A line is a row when
# vectors run along rows, and a class when they run across. Reductions walk it in *strips*: the
# vectors that belong to one row, or to one vector of rows.

from xentops.kernels.rows.layout cimport MAX_SLOTS, X, Layout
from xentops.kernels.rows.tiling cimport MAX_ROWS, MAX_STRIPS
from xentops.kernels.simd.vec cimport LANES, Vec, real, whole_vectors

cdef struct Tile:
    bint along
    Py_ssize_t rows
    Py_ssize_t classes
    Py_ssize_t lines
    Py_ssize_t length
    Py_ssize_t pitch
    Py_ssize_t strips
    Py_ssize_t vectors  # in a strip

# The tile that a buffer holds, so that a broadcast operand is loaded once.
cdef struct Loaded:
    const char* source
    Py_ssize_t lines
    Py_ssize_t length

# Memory to prefetch, in runs of bytes that start `gap` apart.
cdef struct Stream:
    const char* at
    const char* goal  # where the pace would have it
    const char* end  # of the current run
    Py_ssize_t run
    Py_ssize_t gap
    Py_ssize_t pace  # bytes per vector of the tile

cdef enum:
    LINES_AHEAD = 12  # the CPU does not foresee short lines that lie far apart
    LONG_LINE = 512
    UNROLL = 4
    MAX_COEFFICIENTS = 12

cdef struct Work:
    # One partial result per strip.
    Vec first[MAX_STRIPS + 16]
    Vec second[MAX_STRIPS + 16]
    Vec third[MAX_STRIPS + 16]
    # Values per row, for terms and formulas. The odd length spreads them over the cache's sets.
    real coefficients[MAX_COEFFICIENTS][MAX_ROWS + 16]
    void* options  # the kernel's, shared by all threads
    void* own  # the kernel's scratch in this thread
    const Layout* layout
    Tile tile
    Py_ssize_t group
    Py_ssize_t first_class
    Py_ssize_t row_vectors
    char* group_pointers[MAX_SLOTS]
    char* pointers[MAX_SLOTS]
    real* buffers[MAX_SLOTS]
    Loaded loaded[MAX_SLOTS]
    real* retained  # the group's blocks of X's buffer, each followed by its maxima; or NULL
    Stream streams[MAX_SLOTS]
    Py_ssize_t n_streams
    bint writing  # the store step comes next
    bint irregular  # some row needs more than the plain formula


cdef inline Py_ssize_t buffer_size(const Layout* layout) noexcept nogil:
    """The vector after a tile is spare; four more keep the buffers in different cache sets."""
    return whole_vectors(layout.tile_size) + 5 * LANES


cdef inline Py_ssize_t retained_size(const Layout* layout) noexcept nogil:
    """The values that one block takes."""
    return layout.tile_size + LANES + layout.group_rows if layout.retains else 0


cdef inline real* block_maxima(const Work* work) noexcept nogil:
    return work.buffers[X] + work.layout.tile_size + LANES


cdef inline bint recomputes(const Work* work) noexcept nogil:
    """Tell whether a block's buffer is lost before it is written."""
    return work.layout.classes.count > 1 and work.retained == NULL


cdef inline Py_ssize_t tile_vectors(const Work* work) noexcept nogil:
    return work.tile.strips * work.tile.vectors
