# Values per row: a kernel's coefficients, and what the loops' partial results add up to.

from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.sums cimport Sum, sum_of
from xentops.kernels.simd.vec cimport LANES, Vec, load, max_each, real, store, sum_each

# A coefficient is a value per row of the group, which a term or formula reads as `row[NAME]`.
# A kernel numbers its own in an enum, from 0 on, or from LOGIT_COEFFICIENTS if it uses logits.pxd.
# All stay below MAX_COEFFICIENTS.
ctypedef int Coefficient


cdef inline real* coefficient(Work* work, Coefficient which) noexcept nogil:
    return work.coefficients[which]


cdef inline void set_rows(Work* work, Coefficient which, Py_ssize_t g, Vec values) noexcept nogil:
    """Set a coefficient for vector number g of the group's rows."""
    store(coefficient(work, which) + g * LANES, values)


cdef inline Vec row_vector(Work* work, Coefficient which, Py_ssize_t g) noexcept nogil:
    return load(coefficient(work, which) + g * LANES)


cdef inline Vec coefficient_at(
    Work* work, Coefficient which, bint along, Py_ssize_t index
) noexcept nogil:
    return Vec(coefficient(work, which)[index]) if along else load(coefficient(work, which) + index)


cdef inline void four_coefficients(
    Work* work, Coefficient first, bint along, Py_ssize_t index, Vec* row
) noexcept nogil:
    row[first] = coefficient_at(work, first, along, index)
    row[first + 1] = coefficient_at(work, first + 1, along, index)
    row[first + 2] = coefficient_at(work, first + 2, along, index)
    row[first + 3] = coefficient_at(work, first + 3, along, index)


cdef inline void load_coefficients(
    Work* work, bint along, Py_ssize_t index, Vec* row
) noexcept nogil:
    """Without a loop, so that the compiler is sure to drop those that are not used."""
    four_coefficients(work, 0, along, index, row)
    four_coefficients(work, 4, along, index, row)
    four_coefficients(work, 8, along, index, row)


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
