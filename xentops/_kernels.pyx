"""Every kernel, written once. setup.py builds this file per CPU target and precision.

The entry points trust their callers in xentops.ops for shapes, dtypes and options. Each included
file uses only those above it.
"""

import numpy

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.math cimport INFINITY, ceil, exp2, fabs, frexp, isfinite, ldexp
from libc.stdint cimport (int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
                          uint64_t)
from libc.stdlib cimport free, llabs, malloc
from libc.string cimport memcpy, memset

from xentops._threads cimport (CACHE_LINE, Workspace, borrow, divides_well, fence, give_back, run,
                               threads_for)

cnp.import_array()

include "kernels/vec.pxi"
include "kernels/math.pxi"
include "kernels/chain_rule.pxi"
include "kernels/dtypes.pxi"
include "kernels/arrays.pxi"
include "kernels/plan.pxi"
include "kernels/tiling.pxi"
include "kernels/tiles.pxi"
include "kernels/moves.pxi"
include "kernels/sources.pxi"
include "kernels/prefetch.pxi"
include "kernels/primitives.pxi"
include "kernels/max_loop.pxi"
include "kernels/sum_loop.pxi"
include "kernels/map_loop.pxi"
include "kernels/driver.pxi"
include "kernels/logits.pxi"
include "kernels/exp_sums.pxi"
include "kernels/softmax.pxi"
include "kernels/softmax_grad.pxi"
include "kernels/labels.pxi"
include "kernels/loss_stats.pxi"
include "kernels/loss.pxi"
include "kernels/convert.pxi"
include "kernels/arguments.pxi"
include "kernels/boxes.pxi"
include "kernels/windows.pxi"
include "kernels/planes.pxi"
include "kernels/pool_passes.pxi"
include "kernels/global_pooling.pxi"
include "kernels/pooling.pxi"
include "kernels/unpooling.pxi"
include "kernels/patch_blocks.pxi"
include "kernels/patches.pxi"
include "kernels/sampling.pxi"
