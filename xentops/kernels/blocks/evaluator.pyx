# Run a block program on all threads.
#
# The blocks are cut into shares by the shapes alone. Each share has its own totals, and these are
# merged pairwise, so the bits do not depend on the threads.

cimport numpy as cnp
from libc.string cimport memset

from xentops.kernels.blocks.steps cimport OPERANDS, Kernel, Loop, Nest, Step
from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.vec cimport Vec, ceil_div, keep_subnormals, prefetch
from xentops.runtime.threads cimport CACHE_LINE, Workspace, borrow, give_back, run

cnp.import_array()

cdef enum:  # what an operand's offset counts from; the arrays follow
    OWN  # a thread's intermediate values
    RECENT  # a thread's totals over its last few blocks
    TOTALS  # a share's totals
    COMMON  # what is computed once, before or after the blocks
    ARRAYS

cdef struct Steps:
    const Py_ssize_t* start
    const Py_ssize_t* end

cdef struct BlockJob:
    Steps each, merge
    Py_ssize_t axes, arrays, rows, blocks, shares, period
    const Py_ssize_t* grid  # the length of each blocked axis; the last one is cut into rows
    const Py_ssize_t* strides  # of each array, along each of them
    char** data
    char* common
    char* totals
    size_t bases_bytes, own_bytes, totals_bytes


cdef void walk_loops(Step* step, Nest* nest, Py_ssize_t loops, Py_ssize_t rows) noexcept nogil:
    if loops == step.inner_loops:
        (<Kernel>step.kernel)(nest)
        return
    cdef Loop* loop = &nest.loop[loops - 1]
    cdef Py_ssize_t k, _i, size = loop.per_row * rows or loop.size
    for _i in range(size):
        walk_loops(step, nest, loops - 1, rows)
        for k in range(OPERANDS):
            nest.at[k] += loop.stride[k]
    for k in range(OPERANDS):
        nest.at[k] -= size * loop.stride[k]


cdef void run_steps(Steps steps, char** bases, Py_ssize_t rows) noexcept nogil:
    cdef Step* step = <Step*>steps.start
    cdef Nest nest
    cdef Py_ssize_t k
    cdef const char* ahead
    nest.ahead = &ahead
    while step != <Step*>steps.end:
        nest.loop, nest.detail, nest.pace = <Loop*>(step + 1), step.detail, step.pace
        ahead = bases[step.ahead_base] + step.ahead_offset
        for k in range(step.ahead_bytes // CACHE_LINE):
            prefetch(ahead + k * CACHE_LINE)
        for k in range(OPERANDS):
            nest.at[k] = bases[step.base[k]] + step.offset[k]
        for k in range(step.inner_loops):
            nest.size[k] = nest.loop[k].per_row * rows or nest.loop[k].size
        walk_loops(step, &nest, step.loops, rows)
        step = <Step*>(nest.loop + step.loops)


cdef Py_ssize_t find_block(const BlockJob* job, Py_ssize_t block, char** arrays) noexcept nogil:
    """Point at the block in each array, and return its number of rows."""
    cdef Py_ssize_t axis, k, position, last = job.axes - 1
    cdef Py_ssize_t across = ceil_div(job.grid[last], job.rows), first = block % across * job.rows
    for k in range(job.arrays):
        arrays[k] = job.data[k] + first * job.strides[k * job.axes + last]
    block //= across
    for axis in range(last - 1, -1, -1):
        block, position = block // job.grid[axis], block % job.grid[axis]
        for k in range(job.arrays):
            arrays[k] += position * job.strides[k * job.axes + axis]
    return min(job.rows, job.grid[last] - first)


cdef void run_shares(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef const BlockJob* job = <BlockJob*>data
    cdef char** bases = <char**>scratch
    cdef Py_ssize_t share, block, first, end
    keep_subnormals()
    bases[OWN], bases[COMMON] = scratch + job.bases_bytes, job.common
    for share in range(start, stop):
        first, end = job.blocks * share // job.shares, job.blocks * (share + 1) // job.shares
        bases[RECENT] = bases[TOTALS] = job.totals + share * job.totals_bytes
        for block in range(first, end):
            if (block - first) % job.period == 0:
                if block > first:
                    bases[RECENT] = bases[OWN] + job.own_bytes
                memset(bases[RECENT], 0, job.totals_bytes)
            run_steps(job.each, bases, find_block(job, block, bases + <int>ARRAYS))
            if bases[RECENT] != bases[TOTALS] and (
                (block + 1 - first) % job.period == 0 or block + 1 == end
            ):
                run_steps(job.merge, bases, 0)


cdef inline Steps steps_in(cnp.ndarray table) noexcept:
    return Steps(<Py_ssize_t*>table.data, <Py_ssize_t*>table.data + table.shape[0])


def run_blocks(code, list arrays):
    """Run a `Code` on aligned, native arrays that have the strides it was made for."""
    cdef BlockJob job
    cdef cnp.ndarray grid, strides
    cdef size_t common_bytes
    cdef Py_ssize_t k, work, apart = 1
    (before, each, merge, after, grid, strides, _, job.rows, job.blocks, job.shares, job.period,
     job.own_bytes, job.totals_bytes, common_bytes, work) = code
    job.each, job.merge = steps_in(each), steps_in(merge)
    job.grid, job.strides = <Py_ssize_t*>grid.data, <Py_ssize_t*>strides.data
    job.axes, job.arrays = grid.shape[0], len(arrays)
    job.bases_bytes = ceil_div((ARRAYS + job.arrays) * sizeof(char*), CACHE_LINE) * CACHE_LINE
    cdef Workspace space = borrow(job.bases_bytes + common_bytes + job.shares * job.totals_bytes)
    cdef char** bases = <char**>space.start
    job.data, job.common = bases + <int>ARRAYS, space.start + job.bases_bytes
    job.totals = job.common + common_bytes
    try:
        for k in range(job.arrays):
            job.data[k] = (<cnp.ndarray?>arrays[k]).data
        bases[OWN] = bases[RECENT] = bases[TOTALS] = bases[COMMON] = job.common
        run_steps(steps_in(before), bases, 0)
        run(run_shares, &job, job.shares, work, job.bases_bytes + job.own_bytes + job.totals_bytes)
        while apart < job.shares:
            for k in range(0, job.shares - apart, 2 * apart):
                bases[TOTALS] = job.totals + k * job.totals_bytes
                bases[RECENT] = bases[TOTALS] + apart * job.totals_bytes
                run_steps(job.merge, bases, 0)
            apart *= 2
        bases[TOTALS] = job.totals
        run_steps(steps_in(after), bases, 0)
    finally:
        give_back(space)


def block_operand(array):
    return readable(array)


def vector_bytes():
    return sizeof(Vec)
