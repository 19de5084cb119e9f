# Passes over a whole column, with a table for all its groups.

cdef inline Py_ssize_t group_span(const Job* job) noexcept nogil:
    return job.survey.high - job.survey.low + 1


include "segment_cells.pxi"


cdef void choose_part(Tile* tile, const Job* job, Py_ssize_t part) noexcept nogil:
    cdef int which, count = table_count(job.formula)
    tile.job = job
    choose_column(tile, job.column)
    for which in range(count):
        tile.tables[which] = job.tables + (part * count + which) * job.table_size
    if job.step != MAXIMA:
        tile.tables[PEAK] = job.tables
    if job.copies:
        tile.tables[REST] = &(<Cell*>job.tables).top


cdef void run_parts(void* data, Py_ssize_t first, Py_ssize_t last, char* scratch) noexcept nogil:
    """Take one step on parts of a column. Results only read the tables, so any part can go."""
    cdef const Job* job = <Job*>data
    cdef Py_ssize_t part, n, stop, parts = MOST_PARTS if job.step == RESULTS else job.parts
    cdef Tile tile
    cdef Py_ssize_t cell_count = job.copies * group_span(job)
    cdef bint in_cells = job.copies and job.step == SUMS
    cdef Cell* cells
    cdef Stream[STREAMS] ahead
    use_scratch(&tile, job, scratch)
    for part in range(first, last):
        choose_part(&tile, job, 0 if job.step == RESULTS else part)
        cells = <Cell*>job.tables + part * cell_count
        if in_cells:
            for n in range(cell_count):
                cells[n] = Cell(-largest(), 0, 0, 0)
        else:
            clear_tables(&tile, job.step, job.table_size)
        tile.start, stop = job.sheets.lines * part // parts, job.sheets.lines * (part + 1) // parts
        while tile.start < stop and not job.is_extreme:
            n = min(stop - tile.start, job.tile_lines)
            if job.survey.is_sorted and group_end(job.ids, tile.start, stop) >= tile.start + n:
                end_runs(&tile, 1, n)
                tile.by.low = job.survey.low - id_at(job.ids, tile.start)
            else:
                end_runs(&tile, 0, n)
                tile.by.ids = read_ids(job.ids, tile.start, n, tile.scratch.ids)
                tile.by.low, tile.by.ahead = job.survey.low, ahead
                aim(&tile, ahead, job.width)
            if not in_cells:
                take_step(&tile, job.step)
            elif not sum_into_cells(&tile, cells):
                (<Job*>data).is_extreme = True
            tile.start += n


cdef void merge_parts(void* data, Py_ssize_t first, Py_ssize_t last, char* scratch) noexcept nogil:
    """Fold some tiles of groups from each part's tables into the first part's, and finish them."""
    cdef const Job* job = <Job*>data
    cdef Py_ssize_t item, start, groups, part, i, count = table_count(job.formula)
    cdef Py_ssize_t apart = count * job.table_size, pitch = table_pitch(job)
    cdef int which
    cdef Tile tile
    cdef real* table
    cdef real* errors = NULL
    use_scratch(&tile, job, scratch)
    for item in range(first, last):
        start = item * (TILE // pitch)
        groups = min(group_span(job) - start, TILE // pitch)
        choose_part(&tile, job, 0)
        tile.by.pitch = pitch
        for i in range(count):
            tile.tables[i] += start * pitch
        which = PEAK if job.step == MAXIMA else REST
        while which < (REST if job.step == MAXIMA else count):
            table = tile.tables[which]
            if which != PEAK:
                errors = tile.tables[which + 1]
            for part in range(1, job.parts):
                for i in range(ceil_div(groups * pitch, LANES)):
                    fold(table, errors, i * LANES, load(table + part * apart + i * LANES))
            which += 2
        if job.step == SUMS:
            finish(&tile, job.survey.low + start, groups, NULL)


cdef int run_columns(Job* job) except -1:
    """Make the passes over each column. The parts depend on the sizes alone, and so do the bits."""
    cdef Py_ssize_t lines = job.sheets.lines, groups = group_span(job), pitch = table_pitch(job)
    cdef Py_ssize_t work = 3 * lines * job.width * sizeof(real), merging, size, column
    cdef int step
    job.parts, job.table_size = 1, whole_vectors(groups * pitch) + LANES
    while job.parts < MOST_PARTS and lines >= job.parts * max(
        max(4 * job.parts, pitch) * groups, 16384 // pitch
    ):
        job.parts *= 2
    if job.formula <= LOG_SUM_GRAD and job.width == 1 and not job.survey.is_sorted:
        # Among few groups, an update would often wait for the last one to the same cell.
        job.copies = AT_ONCE if groups <= min(128, lines // 256) else 1
    size = max(table_count(job.formula) * job.table_size, 4 * job.copies * groups)
    cdef cnp.ndarray tables = numpy.empty(job.parts * size * sizeof(real) + 64, numpy.uint8)
    job.tables = <real*>(tables.data + -<size_t>tables.data % 64)
    merging = 4 * job.parts * groups * pitch * sizeof(real)
    for column in range(job.sheets.count * job.blocks):
        job.column, step = column, SUMS if job.copies else first_step(job.formula)
        while step <= last_step(job.formula):
            job.step, job.is_extreme = <Step>step, False
            run(run_parts, job, MOST_PARTS if step == RESULTS else job.parts, work, sizeof(Scratch))
            if job.is_extreme:
                job.copies, step = 0, MAXIMA
                continue
            if step != RESULTS:
                run(
                    merge_cells if job.copies else merge_parts, job,
                    ceil_div(groups, TILE // pitch), merging, sizeof(Scratch),
                )
            step += 1
    return 0
