# Load a tile of z = scale * x + bias, with its soft cap and mask, and find its rows' maxima.

cimport numpy as cnp
from libc.stdint cimport uint64_t

from xentops.kernels.rows.driver cimport Job, Stats
from xentops.kernels.rows.sources cimport Source
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.vec cimport real

# Overwrite the entries where `keep`, if given, is 0.
cdef void fill_outside(const Work* work, real* z, const real* keep, double fill) noexcept nogil

# Put z in X's buffer, with -inf for absent entries, and its strips' maxima in work.first.
# `keep`, if given, takes the place of `where`. A soft cap leaves its derivative in SLOPE.
cdef void load_logits(Job* job, Work* work, const real* keep) noexcept nogil

# Load the tile of z, and find its rows' maxima.
cdef void measure_max(Job* job, Work* work, const real* keep, Stats* stats) noexcept nogil

# Return the tile of z, for writing.
cdef Source recall_logits(Job* job, Work* work) noexcept nogil

cdef void begin_logits(
    Job* job, cnp.ndarray x, uint64_t class_axes, double scale, cnp.ndarray bias, cnp.ndarray where
) noexcept
