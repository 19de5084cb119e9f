# Choose how a layout's rows and classes are cut into tiles.

from xentops.kernels.rows.layout cimport Layout

cdef enum:
    TILE_BYTES = 16384  # stays in the first-level cache beside the data that streams through
    WHOLE_ROW_BYTES = 262144  # a tile this large still beats merging blocks
    BLOCK_BYTES = 32768
    RETAINED_BYTES = 1048576  # beyond the second-level cache, computing exp again is as quick
    CACHED_BYTES = 4194304  # smaller input is not worth prefetching
    MIN_LINE = 12  # values
    MIN_TILE = 192
    MIN_FOLD = 4
    MIN_LINE_BYTES = 256  # shorter runs waste memory bandwidth
    WIDE_LINE_BYTES = 768
    BLOCK_LINES = 32  # fewer make merging costly
    LINES_IN_PLACE = 32  # walked in strips, more would evict each other
    FEW_ROWS = 8  # threads may have to share them, so they are cut sooner
    MAX_STRIPS = 128
    MAX_ROWS = 512
    MIN_SEGMENT_CLASSES = 512
    MAX_SEGMENTS = 64

# What measuring a tile leaves for writing it.
cdef enum Leftover:
    NOTHING  # but sums, which cost less than moving the tile
    LOST  # if the row has several blocks
    RETAINABLE  # X's buffer

cdef void cut_into_tiles(Layout* layout, Leftover leftover) noexcept nogil
