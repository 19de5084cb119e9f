# The loops over groups, segments and blocks behind driver.pxd.

from libc.string cimport memcpy

from xentops.kernels.rows.layout cimport X, Layout, Side, Slot
from xentops.kernels.rows.tiles cimport Tile, Work, buffer_size, retained_size
from xentops.kernels.simd.vec cimport (
    LANES, Vec, ceil_div, in_reals, keep_subnormals, real, whole_vectors,
)
from xentops.runtime.threads cimport (
    Workspace, borrow, divides_well, fence, give_back, run, threads_for,
)

cdef struct Job:
    const Layout* layout
    RowKernel kernel
    void* options
    Py_ssize_t group_bytes  # of one group's statistics
    Py_ssize_t own_bytes
    # When threads take rows apart: every segment's statistics, and every group's retained blocks.
    char* shared
    real* shared_blocks


cdef Py_ssize_t locate(
    const Layout* layout, const Side* side, Py_ssize_t index, char** pointers
) noexcept nogil:
    """Advance each operand's pointer to piece `index`, and return its start on the cut axis."""
    cdef Py_ssize_t position, extent, start = 0
    cdef int i, k, dim, slot
    for i in range(side.ndim - 1, -1, -1):
        dim, position = side.dims[i], index
        if i > 0:
            extent = side.pieces if dim == side.cut else layout.shape[dim]
            position, index = index % extent, index // extent
        if dim == side.cut:
            position *= side.piece
            start = position
        for k in range(layout.n_bound):
            slot = layout.bound[k]
            pointers[slot] += position * layout.operands[slot].strides[dim]
    return start


cdef void enter_group(Work* work, Py_ssize_t group) noexcept nogil:
    cdef const Layout* layout = work.layout
    cdef int i
    for i in range(layout.n_bound):
        work.group_pointers[layout.bound[i]] = layout.operands[layout.bound[i]].data
    cdef Py_ssize_t start = locate(layout, &layout.rows, group, work.group_pointers)
    work.group = group
    work.tile.rows = min(layout.rows.piece, layout.rows.length - start) * layout.fold
    work.row_vectors = whole_vectors(work.tile.rows) // LANES


cdef void enter_block(Work* work, Py_ssize_t block) noexcept nogil:
    cdef const Layout* layout = work.layout
    cdef Tile* tile = &work.tile
    cdef int i
    for i in range(layout.n_bound):
        work.pointers[layout.bound[i]] = work.group_pointers[layout.bound[i]]
    if work.retained != NULL:
        work.buffers[X] = work.retained + block * retained_size(layout)
    work.first_class = locate(layout, &layout.classes, block, work.pointers)
    tile.classes = min(layout.classes.piece, layout.classes.length - work.first_class)
    tile.lines = tile.rows if tile.along else tile.classes
    tile.length = tile.classes if tile.along else tile.rows
    tile.pitch = whole_vectors(tile.length)
    tile.strips = tile.lines if tile.along else tile.pitch // LANES
    tile.vectors = tile.pitch // LANES if tile.along else tile.lines


cdef char* open_scratch(const Job* job, char* scratch) noexcept nogil:
    """Lay out a Work, the kernel's own part, three groups' statistics, which are returned, and the
    tile buffers."""
    cdef Work* work = <Work*>scratch
    cdef char* stats = scratch + sizeof(Work) + job.own_bytes
    cdef real* memory = <real*>(stats + 3 * job.group_bytes)
    cdef Slot slot = 0
    work.layout, work.options, work.own = job.layout, job.options, scratch + sizeof(Work)
    work.retained, work.tile.along = <real*>NULL, job.layout.along
    while job.layout.buffered >> slot:
        if job.layout.buffered >> slot & 1:
            work.buffers[slot], work.loaded[slot].source = memory, <char*>NULL
            memory += buffer_size(job.layout)
            fence(memory - 4 * LANES, 4 * sizeof(Vec))
        slot += 1
    if job.layout.keeps_subnormals:
        keep_subnormals()
    return stats


cdef inline size_t retained_bytes(const Layout* layout) noexcept nogil:
    """What one group takes."""
    return layout.classes.count * retained_size(layout) * sizeof(real)


cdef inline size_t scratch_size(const Job* job) noexcept nogil:
    cdef size_t buffers = job.layout.n_buffers * buffer_size(job.layout) * sizeof(real)
    return sizeof(Work) + job.own_bytes + 3 * job.group_bytes + buffers


cdef void merge_group(Job* job, Work* work, char* stats, char* later) noexcept nogil:
    cdef Py_ssize_t g, size = job.kernel.stats_bytes
    for g in range(work.row_vectors):
        job.kernel.merge(work, stats + g * size, later + g * size)


cdef inline Py_ssize_t segment_end(const Layout* layout, Py_ssize_t segment) noexcept nogil:
    return min((segment + 1) * layout.segment_blocks, layout.classes.count)


cdef void measure_segment(
    Job* job, Work* work, Py_ssize_t segment, char* stats, char* spare
) noexcept nogil:
    cdef Py_ssize_t block, first = segment * job.layout.segment_blocks
    work.writing = job.layout.classes.count == 1
    for block in range(first, segment_end(job.layout, segment)):
        enter_block(work, block)
        job.kernel.measure(work, stats if block == first else spare)
        if block != first:
            merge_group(job, work, stats, spare)


cdef void write_segment(Job* job, Work* work, Py_ssize_t segment) noexcept nogil:
    cdef Py_ssize_t block
    if job.layout.classes.count == 1:
        job.kernel.write(work)
        return
    work.writing = True
    for block in range(segment * job.layout.segment_blocks, segment_end(job.layout, segment)):
        enter_block(work, block)
        job.kernel.write(work)


cdef void do_groups(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef char* stats = open_scratch(job, scratch)
    cdef Py_ssize_t group, segment, n = job.group_bytes
    if job.layout.retains:
        work.retained = <real*>(scratch + scratch_size(job))
    for group in range(start, stop):
        enter_group(work, group)
        measure_segment(job, work, 0, stats, stats + 2 * n)
        for segment in range(1, job.layout.segments):
            measure_segment(job, work, segment, stats + n, stats + 2 * n)
            merge_group(job, work, stats, stats + n)
        job.kernel.finish(work, stats, True)
        if job.layout.n_outputs:
            for segment in range(job.layout.segments):
                write_segment(job, work, segment)


cdef void enter_shared_group(Job* job, Work* work, Py_ssize_t group) noexcept nogil:
    enter_group(work, group)
    if job.layout.retains:
        work.retained = job.shared_blocks + group * in_reals(retained_bytes(job.layout))


cdef void measure_segments(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef char* spare = open_scratch(job, scratch)
    cdef Py_ssize_t item, n = job.group_bytes
    for item in range(start, stop):
        enter_shared_group(job, work, item // job.layout.segments)
        measure_segment(job, work, item % job.layout.segments, job.shared + item * n, spare)


cdef void finish_segments(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    """Threads that share a row each merge its segments, in the order that `do_groups` does."""
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef char* stats = open_scratch(job, scratch)
    cdef Py_ssize_t item, segment, later, n = job.group_bytes
    for item in range(start, stop):
        segment = item % job.layout.segments
        if segment == 0 or item == start:
            enter_shared_group(job, work, item // job.layout.segments)
            memcpy(stats, job.shared + (item - segment) * n, n)
            for later in range(item - segment + 1, item - segment + job.layout.segments):
                merge_group(job, work, stats, job.shared + later * n)
            job.kernel.finish(work, stats, segment == 0)
        if job.layout.n_outputs:
            write_segment(job, work, segment)


cdef int run_rows(const Layout* layout, RowKernel kernel, void* options) except -1:
    cdef Job job
    job.layout, job.kernel, job.options = layout, kernel, options
    job.group_bytes = layout.group_rows // LANES * kernel.stats_bytes
    job.own_bytes = ceil_div(kernel.own_bytes, sizeof(Vec)) * sizeof(Vec)
    cdef Py_ssize_t groups = layout.rows.count, items = groups * layout.segments
    cdef Py_ssize_t work = layout.size * sizeof(real)
    cdef int threads = threads_for(work) if layout.segments > 1 else 1
    if divides_well(groups, threads):
        return run(do_groups, &job, groups, work, scratch_size(&job) + retained_bytes(layout))

    cdef Workspace space = borrow(items * job.group_bytes + groups * retained_bytes(layout))
    job.shared = space.start
    job.shared_blocks = <real*>(job.shared + items * job.group_bytes)
    try:
        run(measure_segments, &job, items, work, scratch_size(&job))
        run(finish_segments, &job, items, work if layout.n_outputs else 0, scratch_size(&job))
    finally:
        give_back(space)
    return 0
