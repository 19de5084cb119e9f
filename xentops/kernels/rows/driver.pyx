# The loops over groups, segments and blocks behind driver.pxd.

from libc.string cimport memcpy

from xentops._threads cimport Workspace, borrow, divides_well, fence, give_back, run, threads_for
from xentops.kernels.rows.layout cimport OUT, SLOTS, X, Layout, has, locate
from xentops.kernels.rows.tiles cimport BUFFERS, Tile, Work, buffer_size, retained_size
from xentops.kernels.simd.vec cimport LANES, Vec, in_reals, keep_subnormals, real, whole_vectors


cdef void begin_work(Work* work, const Layout* layout, real* memory) noexcept nogil:
    cdef int i
    work.layout = layout
    work.retained = NULL
    work.tile.along = layout.along
    for i in range(<int>SLOTS):
        work.group_pointers[i] = NULL
    for i in range(<int>BUFFERS):
        work.buffers[i] = memory + i * buffer_size(layout)
        work.loaded[i].source = NULL
        fence(work.buffers[i] + buffer_size(layout) - 4 * LANES, 4 * sizeof(Vec))


cdef void enter_group(Work* work, Py_ssize_t group) noexcept nogil:
    cdef const Layout* layout = work.layout
    cdef int i
    for i in range(layout.n_bound):
        work.group_pointers[<int>layout.bound[i]] = layout.operands[<int>layout.bound[i]].data
    cdef Py_ssize_t start = locate(layout, &layout.rows, group, work.group_pointers)
    work.group = group
    work.tile.rows = min(layout.rows.piece, layout.rows.length - start) * layout.fold
    work.row_vectors = whole_vectors(work.tile.rows) // LANES


cdef void enter_block(Work* work, Py_ssize_t block) noexcept nogil:
    cdef const Layout* layout = work.layout
    cdef Tile* tile = &work.tile
    cdef int i
    for i in range(layout.n_bound):
        work.pointers[<int>layout.bound[i]] = work.group_pointers[<int>layout.bound[i]]
    if work.retained != NULL:
        work.buffers[<int>X] = work.retained + block * retained_size(layout)
    work.first_class = locate(layout, &layout.classes, block, work.pointers)
    tile.classes = min(layout.classes.piece, layout.classes.length - work.first_class)
    tile.lines = tile.rows if tile.along else tile.classes
    tile.length = tile.classes if tile.along else tile.rows
    tile.pitch = whole_vectors(tile.length)
    tile.strips = tile.lines if tile.along else tile.pitch // LANES
    tile.vectors = tile.pitch // LANES if tile.along else tile.lines


cdef inline Py_ssize_t stats_per_group(const Layout* layout) noexcept nogil:
    return layout.group_rows // LANES


cdef inline Stats* open_scratch(const Layout* layout, char* scratch) noexcept nogil:
    """Scratch holds a Work, three groups' Stats, which are returned, and the tile buffers."""
    cdef Stats* stats = <Stats*>(scratch + sizeof(Work))
    if layout.keeps_subnormals:
        keep_subnormals()
    begin_work(<Work*>scratch, layout, <real*>(stats + 3 * stats_per_group(layout)))
    return stats


cdef inline size_t retained_bytes(const Layout* layout) noexcept nogil:
    """What one group takes."""
    return layout.classes.count * retained_size(layout) * sizeof(real)


cdef inline size_t scratch_size(const Layout* layout) noexcept nogil:
    return (
        sizeof(Work)
        + 3 * stats_per_group(layout) * sizeof(Stats)
        + BUFFERS * buffer_size(layout) * sizeof(real)
    )


cdef void merge_group(Job* job, const Work* work, Stats* stats, Stats* later) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        job.merge(job, stats + g, later + g)


cdef inline Py_ssize_t segment_end(const Layout* layout, Py_ssize_t segment) noexcept nogil:
    return min((segment + 1) * layout.segment_blocks, layout.classes.count)


cdef void measure_segment(
    Job* job, Work* work, Py_ssize_t segment, Stats* stats, Stats* spare
) noexcept nogil:
    cdef Py_ssize_t block, first = segment * job.layout.segment_blocks
    work.writing = job.layout.classes.count == 1
    for block in range(first, segment_end(&job.layout, segment)):
        enter_block(work, block)
        job.measure(job, work, stats if block == first else spare)
        if block != first:
            merge_group(job, work, stats, spare)


cdef void write_segment(Job* job, Work* work, Py_ssize_t segment) noexcept nogil:
    cdef Py_ssize_t block
    if job.layout.classes.count == 1:
        job.write(job, work)
        return
    work.writing = True
    for block in range(segment * job.layout.segment_blocks, segment_end(&job.layout, segment)):
        enter_block(work, block)
        job.write(job, work)


cdef void do_groups(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef Stats* stats = open_scratch(&job.layout, scratch)
    cdef Py_ssize_t group, segment, n = stats_per_group(&job.layout)
    if job.layout.retains:
        work.retained = <real*>(scratch + scratch_size(&job.layout))
    for group in range(start, stop):
        enter_group(work, group)
        measure_segment(job, work, 0, stats, stats + 2 * n)
        for segment in range(1, job.layout.segments):
            measure_segment(job, work, segment, stats + n, stats + 2 * n)
            merge_group(job, work, stats, stats + n)
        job.finish(job, work, stats, True)
        for segment in range(job.layout.segments if has(&job.layout, OUT) else 0):
            write_segment(job, work, segment)


cdef void enter_shared_group(Job* job, Work* work, Py_ssize_t group) noexcept nogil:
    enter_group(work, group)
    if job.layout.retains:
        work.retained = job.shared_blocks + group * in_reals(retained_bytes(&job.layout))


cdef void measure_segments(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef Stats* spare = open_scratch(&job.layout, scratch)
    cdef Py_ssize_t item, n = stats_per_group(&job.layout)
    for item in range(start, stop):
        enter_shared_group(job, work, item // job.layout.segments)
        measure_segment(job, work, item % job.layout.segments, job.shared + item * n, spare)


cdef void finish_segments(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    """Threads that share a row each merge its segments, in the order that `do_groups` does."""
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef Stats* stats = open_scratch(&job.layout, scratch)
    cdef Py_ssize_t item, segment, later, n = stats_per_group(&job.layout)
    for item in range(start, stop):
        segment = item % job.layout.segments
        if segment == 0 or item == start:
            enter_shared_group(job, work, item // job.layout.segments)
            memcpy(stats, job.shared + (item - segment) * n, n * sizeof(Stats))
            for later in range(item - segment + 1, item - segment + job.layout.segments):
                merge_group(job, work, stats, job.shared + later * n)
            job.finish(job, work, stats, segment == 0)
        if has(&job.layout, OUT):
            write_segment(job, work, segment)


cdef int run_job(Job* job) except -1:
    cdef Layout* layout = &job.layout
    cdef Py_ssize_t groups = layout.rows.count, items = groups * layout.segments
    cdef Py_ssize_t work = layout.size * sizeof(real)
    cdef int threads = threads_for(work) if layout.segments > 1 else 1
    if divides_well(groups, threads):
        return run(do_groups, job, groups, work, scratch_size(layout) + retained_bytes(layout))

    cdef Py_ssize_t n = items * stats_per_group(layout)
    cdef Workspace space = borrow(n * sizeof(Stats) + groups * retained_bytes(layout))
    job.shared = <Stats*>space.start
    job.shared_blocks = <real*>(job.shared + n)
    try:
        run(measure_segments, job, items, work, scratch_size(layout))
        run(finish_segments, job, items, work if has(layout, OUT) else 0, scratch_size(layout))
    finally:
        give_back(space)
    return 0
