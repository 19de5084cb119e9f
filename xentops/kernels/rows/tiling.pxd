# Choose how a layout's rows and classes are cut into tiles.

from xentops.kernels.rows.layout cimport Layout

cdef enum:
    MAX_ROWS = 512  # in a group
    MAX_STRIPS = 128
    LINES_IN_PLACE = 32  # walked in strips, more would evict each other

# What measuring a tile leaves for writing it.
cdef enum Leftover:
    NOTHING  # but sums, which cost less than moving the tile
    LOST  # if the row has several blocks
    RETAINABLE  # X's buffer

# Call this once, after the last `bind` and `add_buffer`.
cdef void cut_into_tiles(Layout* layout, Leftover leftover) noexcept nogil
