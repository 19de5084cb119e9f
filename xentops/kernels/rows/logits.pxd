# Load a tile of z = scale * x + bias, with its soft cap and mask, and find its rows' maxima.

cimport numpy as cnp
from libc.stdint cimport uint64_t

from xentops.kernels.rows.layout cimport DRIVER_SLOTS, Layout, Slot
from xentops.kernels.rows.sources cimport Source
from xentops.kernels.rows.tiles cimport Work
from xentops.kernels.simd.vec cimport real

cdef enum:
    BIAS = DRIVER_SLOTS
    WHERE
    SLOPE  # a buffer for the soft cap's derivative
    LOGIT_SLOTS

cdef enum:
    SHIFT  # the row's maximum; `finish` sets it again, for the whole row
    RESCALE  # from a block's maximum to the row's
    INSIDE
    LOGIT_COEFFICIENTS

cdef struct Logits:
    Slot source  # X, or another INPUT; z takes its buffer
    double scale
    double softcap  # 0 for none

# Start a layout whose X is the logits. All arrays are `readable`.
cdef Logits begin_logits(
    Layout* layout, cnp.ndarray x, uint64_t class_axes, cnp.ndarray bias, cnp.ndarray where,
    double scale, double softcap,
) noexcept

# Put z in the source's buffer, with -inf for absent entries, and its strips' maxima in work.first.
# `keep`, if given, takes the place of `where`.
cdef void load_logits(Work* work, const Logits* logits, const real* keep) noexcept nogil

# Load the tile of z from X, and set SHIFT to its rows' maxima, which are never -inf or NaN.
cdef void measure_max(Work* work, const Logits* logits, const real* keep) noexcept nogil

# After `measure_max`, set INSIDE to the number of the tile's classes inside `where`. Unless
# `exactly`, it only tells whether there are any. Overwrites work.first and work.second.
cdef void count_inside(Work* work, bint exactly) noexcept nogil

# Return the tile of z from X, for writing. Measuring must have left it in the buffer.
cdef Source recall_logits(Work* work, const Logits* logits) noexcept nogil

# Overwrite the entries of a buffer that are outside `where`, if that is bound.
cdef void fill_outside(Work* work, real* values, double fill) noexcept nogil
