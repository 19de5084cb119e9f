# Run a row kernel: measure each block, merge the blocks' statistics, finish the rows, and write
# each block. A row that fits one tile is loaded once. A longer one's blocks are retained if the
# plan says so, and otherwise loaded again for writing.

# Target weights t against logits z with maximum m.
cdef struct Targets:
    Sum mass  # of t
    Sum gap  # of t * (m - z)

# What is known of one vector of rows. A kernel uses the fields that it needs.
cdef struct Stats:
    Vec max
    Sum top  # weight of the entries equal to the maximum
    Sum below  # exp(z - max) of the others, lifted; for linear kernels, their plain sum
    Vec picked  # z at the index label; for a weighted logsumexp, the largest |b|
    Targets labels
    Targets smoothing
    Sum inside  # entries that `where` keeps
    Vec argmax_high  # in two parts, since float32 counts only to 2**24
    Vec argmax_low

cdef struct Job:
    Plan plan
    # Fill in the statistics of the current tile.
    void (*measure)(Job*, Work*, Stats*) noexcept nogil
    # Add a later part of the same vector of rows.
    void (*merge)(Job*, Stats*, Stats*) noexcept nogil
    # Set the coefficients for `write`; with the flag, also store the results per row.
    void (*finish)(Job*, Work*, Stats*, bint) noexcept nogil
    # Store the current tile of OUT.
    void (*write)(Job*, Work*) noexcept nogil
    double scale
    double softcap  # 0 for none
    # When threads take rows apart: every segment's statistics, and every group's retained blocks.
    Stats* shared
    real* shared_blocks


cdef inline Py_ssize_t stats_per_group(const Plan* plan) noexcept nogil:
    return plan.group_rows // LANES


cdef inline Stats* open_scratch(const Plan* plan, char* scratch) noexcept nogil:
    """Scratch holds a Work, three groups' Stats, which are returned, and the tile buffers."""
    cdef Stats* stats = <Stats*>(scratch + sizeof(Work))
    if plan.keeps_subnormals:
        keep_subnormals()
    begin_work(<Work*>scratch, plan, <real*>(stats + 3 * stats_per_group(plan)))
    return stats


cdef inline size_t retained_bytes(const Plan* plan) noexcept nogil:
    """What one group takes."""
    return plan.classes.count * retained_size(plan) * sizeof(real)


cdef inline size_t scratch_size(const Plan* plan) noexcept nogil:
    return (
        sizeof(Work)
        + 3 * stats_per_group(plan) * sizeof(Stats)
        + BUFFERS * buffer_size(plan) * sizeof(real)
    )


cdef void merge_group(Job* job, const Work* work, Stats* stats, Stats* later) noexcept nogil:
    cdef Py_ssize_t g
    for g in range(work.row_vectors):
        job.merge(job, stats + g, later + g)


cdef inline Py_ssize_t segment_end(const Plan* plan, Py_ssize_t segment) noexcept nogil:
    return min((segment + 1) * plan.segment_blocks, plan.classes.count)


cdef void measure_segment(
    Job* job, Work* work, Py_ssize_t segment, Stats* stats, Stats* spare
) noexcept nogil:
    cdef Py_ssize_t block, first = segment * job.plan.segment_blocks
    work.writing = job.plan.classes.count == 1
    for block in range(first, segment_end(&job.plan, segment)):
        enter_block(work, block)
        job.measure(job, work, stats if block == first else spare)
        if block != first:
            merge_group(job, work, stats, spare)


cdef void write_segment(Job* job, Work* work, Py_ssize_t segment) noexcept nogil:
    cdef Py_ssize_t block
    if job.plan.classes.count == 1:
        job.write(job, work)
        return
    work.writing = True
    for block in range(segment * job.plan.segment_blocks, segment_end(&job.plan, segment)):
        enter_block(work, block)
        job.write(job, work)


cdef void do_groups(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef Stats* stats = open_scratch(&job.plan, scratch)
    cdef Py_ssize_t group, segment, n = stats_per_group(&job.plan)
    if job.plan.retains:
        work.retained = <real*>(scratch + scratch_size(&job.plan))
    for group in range(start, stop):
        enter_group(work, group)
        measure_segment(job, work, 0, stats, stats + 2 * n)
        for segment in range(1, job.plan.segments):
            measure_segment(job, work, segment, stats + n, stats + 2 * n)
            merge_group(job, work, stats, stats + n)
        job.finish(job, work, stats, True)
        for segment in range(job.plan.segments if has(&job.plan, OUT) else 0):
            write_segment(job, work, segment)


cdef void enter_shared_group(Job* job, Work* work, Py_ssize_t group) noexcept nogil:
    enter_group(work, group)
    if job.plan.retains:
        work.retained = job.shared_blocks + group * in_reals(retained_bytes(&job.plan))


cdef void measure_segments(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef Stats* spare = open_scratch(&job.plan, scratch)
    cdef Py_ssize_t item, n = stats_per_group(&job.plan)
    for item in range(start, stop):
        enter_shared_group(job, work, item // job.plan.segments)
        measure_segment(job, work, item % job.plan.segments, job.shared + item * n, spare)


cdef void finish_segments(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    """Threads that share a row each merge its segments, in the order that `do_groups` does."""
    cdef Job* job = <Job*>data
    cdef Work* work = <Work*>scratch
    cdef Stats* stats = open_scratch(&job.plan, scratch)
    cdef Py_ssize_t item, segment, later, n = stats_per_group(&job.plan)
    for item in range(start, stop):
        segment = item % job.plan.segments
        if segment == 0 or item == start:
            enter_shared_group(job, work, item // job.plan.segments)
            memcpy(stats, job.shared + (item - segment) * n, n * sizeof(Stats))
            for later in range(item - segment + 1, item - segment + job.plan.segments):
                merge_group(job, work, stats, job.shared + later * n)
            job.finish(job, work, stats, segment == 0)
        if has(&job.plan, OUT):
            write_segment(job, work, segment)


cdef int run_job(Job* job) except -1:
    """Run a job whose plan is finished."""
    cdef Plan* plan = &job.plan
    cdef Py_ssize_t groups = plan.rows.count, items = groups * plan.segments
    cdef Py_ssize_t work = plan.size * sizeof(real)
    cdef int threads = threads_for(work) if plan.segments > 1 else 1
    if divides_well(groups, threads):
        return run(do_groups, job, groups, work, scratch_size(plan) + retained_bytes(plan))

    cdef Py_ssize_t n = items * stats_per_group(plan)
    cdef Workspace space = borrow(n * sizeof(Stats) + groups * retained_bytes(plan))
    job.shared = <Stats*>space.start
    job.shared_blocks = <real*>(job.shared + n)
    try:
        run(measure_segments, job, items, work, scratch_size(plan))
        run(finish_segments, job, items, work if has(plan, OUT) else 0, scratch_size(plan))
    finally:
        give_back(space)
    return 0
