# What the three loops over a tile share: max_loop.pxd, sum_loop.pxd and map_loop.pxd.
# Each serves both tilings, and takes its arithmetic as an inline function.

from xentops.kernels.rows.sources cimport Source
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.sums cimport Sum, sum_of
from xentops.kernels.simd.vec cimport LANES, Vec, load, max_each, real, store, sum_each

cdef enum Coefficient:
    A
    B
    C
    D
    E
    RESCALE  # from a block's maximum to the row's
    SHIFT  # the row's maximum

# The tiles that a term or formula reads.
cdef struct Inputs:
    Source z
    Source u
    Source v
    real unit  # a factor for the terms that ask for one


cdef inline Inputs pair(Source z, Source u) noexcept nogil:
    cdef Inputs tiles
    tiles.z, tiles.u, tiles.v, tiles.unit = z, u, u, 1
    return tiles


cdef inline Inputs only(Source z) noexcept nogil:
    return pair(z, z)


cdef inline real* coefficient(Work* work, Coefficient which) noexcept nogil:
    return work.coefficients[<int>which]


cdef inline void set_rows(Work* work, Coefficient which, Py_ssize_t g, Vec values) noexcept nogil:
    """Set a coefficient for vector number g of the group's rows."""
    store(coefficient(work, which) + g * LANES, values)


cdef inline Vec row_vector(Work* work, Coefficient which, Py_ssize_t g) noexcept nogil:
    return load(coefficient(work, which) + g * LANES)


cdef inline Vec coefficient_at(
    Work* work, Coefficient which, bint along, Py_ssize_t index
) noexcept nogil:
    return Vec(coefficient(work, which)[index]) if along else load(coefficient(work, which) + index)


cdef inline Vec per_row(Work* work, Vec* partials, Py_ssize_t g, bint maximum) noexcept nogil:
    """Turn the strips' partial results into vector number g of the group's rows, once."""
    cdef Py_ssize_t strip
    if not work.tile.along:
        return partials[g]
    for strip in range(work.tile.strips, (g + 1) * LANES):
        partials[strip] = partials[work.tile.strips - 1]
    return max_each(partials + g * LANES) if maximum else sum_each(partials + g * LANES)


cdef inline Sum row_sum(Work* work, Vec* partials, Py_ssize_t g) noexcept nogil:
    return sum_of(per_row(work, partials, g, False))
