# The softmax family over groups of lines that share an id. With m a group's maximum and S its sum
# of exp(z - m), the formulas are those of softmax.pyx, logsumexp.pyx and softmax_grad.pyx.
#
# Each takes up to three steps over a group's tiles: maxima, sums, results. Sorted ids are taken a
# *batch* of whole groups at a time, which is one tile unless a group is longer. For unsorted ids
# each step is a pass over a whole column, with one table for all groups; but where wide lines would
# make that table large, they are read in the ids' order.

import numpy

cimport numpy as cnp
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int16_t, int32_t, int64_t, int8_t, uint16_t, uint32_t, uint64_t, uint8_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

from xentops.runtime.threads cimport run
from xentops.kernels.rows.layout cimport INPUT, OUT, OUTPUT, X, Slot, begin_layout, bind, has
from xentops.kernels.rows.logits cimport BIAS, LOGIT_SLOTS, WHERE
from xentops.kernels.sequences.sheets cimport (
    Extent, Sheet, Sheets, cut_into_sheets, fill, move_sheet, sheet_of,
)
from xentops.kernels.simd.arrays cimport allocate_like, readable
from xentops.kernels.simd.math cimport (
    LIFT, exp_from, integer_unit, largest, lifted_exp_parts, log_of_sum, not_finite,
    strong_product, unlift, vexp, vexpm1,
)
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of, total
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, add_where, ceil_div, copy_reals, even_step,
    first_lanes, integer_below, integer_lanes, lane_int, lane_numbers, larger, load, max_each,
    permute, prefetch, real, select, store, subtract_bits, sum_each, whole_vectors,
)

cnp.import_array()

cdef enum:
    TILE = 2048  # values
    ROOM = TILE + 32  # with spare vectors
    SPAN = 4  # tiles in a thread's least share of sorted ids
    WIDEST = 128  # lanes
    MOST_PARTS = 16
    HUGE_GROUP = 1 << 18  # is worth sharing between threads

include "segment_ids.pxi"
include "segment_tables.pxi"

cdef enum:
    UPSTREAM = LOGIT_SLOTS  # per group for LOG_SUM_GRAD, and otherwise per line

cdef enum Formula:
    SOFTMAX, LOG_SOFTMAX, LOG_SUM, LOG_SUM_GRAD  # of logits
    SOFTMAX_GRAD, LOG_SOFTMAX_GRAD, TOTAL  # TOTAL gives each line the sum of its group

cdef enum Step:
    MAXIMA, SUMS, RESULTS

cdef enum:  # tables; `finish` leaves its value per group in REST
    PEAK, REST, REST_ERROR, TOP, TOP_ERROR, TABLES

cdef enum:  # a tile's buffers
    VALUES, SIDE, TERMS, SPREAD, SPARE, BUFFERS

cdef struct Job:
    Sheets sheets
    Formula formula
    real scale
    Ids ids
    Survey survey
    Py_ssize_t width  # lanes of a tile
    Py_ssize_t blocks  # tiles side by side
    Py_ssize_t tile_lines
    Py_ssize_t spans
    # For passes over a whole column. Each part of it has tables of its own, `table_size` apart.
    Py_ssize_t column
    Step step
    Py_ssize_t parts
    real* tables
    Py_ssize_t table_size
    Py_ssize_t copies  # of each part's cells, if the tables are those; else 0
    bint is_extreme

cdef struct Scratch:
    real buffers[BUFFERS][ROOM]
    real tables[TABLES][ROOM]
    int64_t ids[ROOM]
    lane_int numbers[ROOM + LANES]
    int32_t starts[ROOM]

cdef struct Tile:
    const Job* job
    Scratch* scratch
    Py_ssize_t sheet
    Py_ssize_t lane
    Py_ssize_t lanes
    Py_ssize_t start
    Grouping by
    bint retained  # the buffers are as the last step left them
    real* tables[TABLES]


cdef inline int table_count(Formula formula) noexcept nogil:
    """Logarithms count the entries equal to m apart from the rest, for the winner's digits."""
    return TABLES if formula == LOG_SOFTMAX or formula == LOG_SUM else TOP


cdef inline Py_ssize_t table_pitch(const Job* job) noexcept nogil:
    """Lines that shared a vector would wait for each other's updates."""
    return 1 if job.width == 1 else whole_vectors(job.width)


cdef inline Py_ssize_t vectors_of(const Tile* tile) noexcept nogil:
    return ceil_div(tile.by.lines * tile.by.pitch, LANES)


cdef void move_lines(
    const Tile* tile, Slot slot, Py_ssize_t first, Py_ssize_t n, const int64_t* order, real* buffer
) noexcept nogil:
    if order != NULL:
        order, first = order + first, 0
    cdef Sheet sheet = sheet_of(&tile.job.sheets, slot, tile.sheet, first, tile.lane)
    cdef Py_ssize_t i, pitch = tile.by.pitch
    cdef Py_ssize_t together = n if sheet.line_stride == tile.lanes * sheet.lane_stride else 1
    if pitch == 1 or pitch > tile.lanes or order != NULL or (together < n and pitch % LANES == 0):
        move_sheet(sheet, Extent(n, tile.lanes, pitch, order), buffer, slot != OUT)
        return
    # Lines without padding move as one run where they adjoin, and otherwise as a run each.
    cdef Sheet flat = Sheet(sheet.data, sheet.code, sheet.lane_stride, 0)
    for i in range(n // together):
        flat.data = sheet.data + i * sheet.line_stride
        move_sheet(flat, Extent(together * pitch, 1, 1, NULL), buffer + i * pitch, slot != OUT)


cdef real* move_tile(const Tile* tile, Slot slot, int which) noexcept nogil:
    cdef real* buffer = tile.scratch.buffers[which]
    move_lines(tile, slot, tile.start, tile.by.lines, tile.job.ids.order, buffer)
    return buffer


cdef void mask(const Tile* tile, real* values, double absent) noexcept nogil:
    cdef const real* keep = tile.scratch.buffers[SIDE]
    cdef Py_ssize_t i, at
    for i in range(vectors_of(tile) * has(&tile.job.sheets.layout, WHERE)):
        at = i * LANES
        store(values + at, select(load(keep + at) != 0.0, load(values + at), Vec(absent)))


cdef void load_tile(const Tile* tile) noexcept nogil:
    """Put z or y in VALUES, and `where` or dy in SIDE."""
    cdef const Job* job = tile.job
    cdef real* z = move_tile(tile, X, VALUES)
    cdef const real* bias
    cdef Py_ssize_t i
    cdef Vec scale = Vec(job.scale)
    if job.formula == SOFTMAX_GRAD or job.formula == LOG_SOFTMAX_GRAD:
        move_tile(tile, UPSTREAM, SIDE)
    if has(&job.sheets.layout, BIAS):
        bias = move_tile(tile, BIAS, SIDE)
        for i in range(vectors_of(tile)):
            store(z + i * LANES, load(z + i * LANES) * scale + load(bias + i * LANES))
    elif job.scale != 1:
        for i in range(vectors_of(tile)):
            store(z + i * LANES, load(z + i * LANES) * scale)
    if has(&job.sheets.layout, WHERE):
        move_tile(tile, WHERE, SIDE)
        mask(tile, z, -INFINITY)


cdef Stream next_of(const Tile* tile, Slot slot, bint wanted, Py_ssize_t step) noexcept nogil:
    """Advance by `step` values at a time."""
    cdef const Job* job = tile.job
    if not wanted or job.ids.order != NULL:
        return Stream(<const char*>tile, 0)
    cdef Py_ssize_t line = tile.start + tile.by.lines
    cdef Sheet sheet = sheet_of(&job.sheets, slot, tile.sheet, line, tile.lane)
    return Stream(sheet.data, sheet.line_stride * step // tile.by.pitch)


cdef void aim(const Tile* tile, Stream* streams, Py_ssize_t step) noexcept nogil:
    cdef const Job* job = tile.job
    cdef Py_ssize_t pace = job.ids.stride * step // tile.by.pitch
    cdef const char* ids = job.ids.data + (tile.start + tile.by.lines) * job.ids.stride
    streams[0] = Stream(ids, 0 if tile.by.runs == 1 else pace)  # a long group's are not read
    streams[1] = next_of(tile, X, True, step)
    streams[2] = next_of(tile, UPSTREAM, SOFTMAX_GRAD <= job.formula <= LOG_SOFTMAX_GRAD, step)
    streams[3] = next_of(tile, OUT, job.step == RESULTS and job.formula != LOG_SUM, step)


cdef inline void find_terms(const Tile* tile, Formula formula) noexcept nogil:
    """Put what is summed in TERMS. For logarithms z gives way to z - m, and SPREAD marks the m."""
    cdef Scratch* own = tile.scratch
    cdef Vec z, peak, term
    cdef Py_ssize_t i, at
    cdef Stream[STREAMS] ahead
    # Single scattered values fetch ahead in their scalar loops, which are slower than this one.
    cdef bint fetches = tile.by.runs or tile.by.pitch > 1
    if fetches:
        aim(tile, ahead, LANES)
    if formula <= LOG_SUM_GRAD:
        spread(tile.by, tile.tables[PEAK], own.buffers[SPREAD])
    for i in range(vectors_of(tile)):
        if fetches:
            fetch(ahead, i)
            if LANES > 8:
                prefetch(ahead[0].at + i * ahead[0].pace + ahead[0].pace // 2)
        at = i * LANES
        term = z = load(own.buffers[VALUES] + at)
        if formula <= LOG_SUM_GRAD:
            peak = load(own.buffers[SPREAD] + at)
            term = exp_from(lifted_exp_parts(z - peak))
        if formula == LOG_SOFTMAX:
            term = select(z != peak, term, Vec(0.0))
            store(own.buffers[VALUES] + at, z - peak)
            store(own.buffers[SPREAD] + at, select(z != peak, Vec(0.0), Vec(1.0)))
        elif formula == SOFTMAX_GRAD:
            term = strong_product(z, load(own.buffers[SIDE] + at))
        elif formula == LOG_SOFTMAX_GRAD:
            term = select(z != -INFINITY, load(own.buffers[SIDE] + at), Vec(0.0))
        store(own.buffers[TERMS] + at, term)


cdef inline void find_results(const Tile* tile, Formula formula) noexcept nogil:
    """Replace each line's value of its group, in SPREAD, by its result."""
    cdef Scratch* own = tile.scratch
    cdef Vec y, dy, group, result
    cdef Mask near
    cdef Py_ssize_t i, at
    if not tile.retained and formula == LOG_SOFTMAX:
        spread(tile.by, tile.tables[PEAK], own.buffers[TERMS])
    elif not tile.retained and formula <= LOG_SUM_GRAD:
        find_terms(tile, SOFTMAX)
    spread(tile.by, tile.tables[REST], own.buffers[SPREAD])
    cdef bint retained = tile.retained
    for i in range(0 if formula == TOTAL else vectors_of(tile)):
        at = i * LANES
        y, dy = load(own.buffers[VALUES] + at), load(own.buffers[SIDE] + at)
        group = load(own.buffers[SPREAD] + at)
        if formula == SOFTMAX:
            result = load(own.buffers[TERMS] + at) * group
        elif formula == LOG_SOFTMAX:
            result = (y if retained else y - load(own.buffers[TERMS] + at)) - group
        elif formula == LOG_SUM_GRAD:
            result = strong_product(load(own.buffers[TERMS] + at) * unlift(LIFT), group)
        elif formula == SOFTMAX_GRAD:
            result = strong_product(y, dy - group)
        else:  # near y = 0, expm1 keeps a confident winner's digits
            near = y > -0.5
            result = strong_product(group, select(near, vexpm1(y), vexp(y, 0)))
            result = select(y != -INFINITY, select(near, dy - group, dy) - result, Vec(0.0))
        store(own.buffers[SPREAD] + at, result)


cdef inline void take_step_of(const Tile* tile, Step step, Formula formula) noexcept nogil:
    cdef Scratch* own = tile.scratch
    if step == SUMS:
        find_terms(tile, formula)
        reduce_sums(tile.by, own.buffers[TERMS], tile.tables[REST], tile.tables[REST_ERROR])
        if formula == LOG_SOFTMAX:
            reduce_sums(tile.by, own.buffers[SPREAD], tile.tables[TOP], tile.tables[TOP_ERROR])
    else:
        find_results(tile, formula)
        mask(tile, own.buffers[SPREAD], -INFINITY if formula == LOG_SOFTMAX else 0)
        move_tile(tile, OUT, SPREAD)


cdef void take_step(const Tile* tile, Step step) noexcept nogil:
    """Each formula gets loops of its own."""
    cdef Formula formula = tile.job.formula
    if not tile.retained:
        load_tile(tile)
    if step == MAXIMA:
        reduce_maxima(tile.by, tile.scratch.buffers[VALUES], tile.tables[PEAK])
    elif formula == SOFTMAX:
        take_step_of(tile, step, SOFTMAX)
    elif formula == LOG_SOFTMAX or formula == LOG_SUM:
        take_step_of(tile, step, LOG_SOFTMAX)
    elif formula == LOG_SUM_GRAD:
        take_step_of(tile, step, LOG_SUM_GRAD)
    elif formula == SOFTMAX_GRAD:
        take_step_of(tile, step, SOFTMAX_GRAD)
    elif formula == LOG_SOFTMAX_GRAD:
        take_step_of(tile, step, LOG_SOFTMAX_GRAD)
    else:
        take_step_of(tile, step, TOTAL)


cdef void clear_tables(const Tile* tile, Step step, Py_ssize_t n) noexcept nogil:
    """m is never below the lowest finite number, so a group of -inf sums to 0."""
    cdef int which
    if step == MAXIMA:
        fill(tile.tables[PEAK], n, Vec(-largest()))
    for which in range(REST, table_count(tile.job.formula) if step == SUMS else 0):
        fill(tile.tables[which], n, Vec(0.0))


cdef void finish(
    const Tile* tile, int64_t first, Py_ssize_t groups, const int64_t* ids
) noexcept nogil:
    """Turn the sums of groups into one value each. Their ids are given, or count from `first`."""
    cdef Formula formula = tile.job.formula
    cdef real* rests = tile.tables[REST]
    cdef real* upstream = tile.scratch.buffers[SPARE]
    cdef Vec rest, peak
    cdef Py_ssize_t i, at
    if formula == LOG_SUM_GRAD:
        move_lines(tile, UPSTREAM, first, groups, ids, upstream)
    for i in range(ceil_div(groups * tile.by.pitch, LANES) if formula <= LOG_SUM_GRAD else 0):
        at = i * LANES
        rest, peak = load(rests + at), load(tile.tables[PEAK] + at)
        if formula == SOFTMAX:
            rest = Vec(1.0) / rest
        elif formula == LOG_SUM_GRAD:
            rest = select(rest != 0.0, Vec(1 / unlift(LIFT)) / rest, rest)
            rest = strong_product(load(upstream + at), rest)
        else:  # probabilities are undefined beside +inf
            rest = log_of_sum(load(tile.tables[TOP] + at), rest * unlift(LIFT))
            rest = rest + (peak if formula == LOG_SUM else peak - peak)
        store(rests + at, rest)
    if formula == LOG_SUM:
        move_lines(tile, OUT, first, groups, ids, rests)


cdef inline Step first_step(Formula formula) noexcept nogil:
    return MAXIMA if formula <= LOG_SUM_GRAD else SUMS


cdef inline Step last_step(Formula formula) noexcept nogil:
    return SUMS if formula == LOG_SUM else RESULTS


cdef void use_scratch(Tile* tile, const Job* job, char* scratch) noexcept nogil:
    cdef int which
    tile.job, tile.scratch, tile.retained = job, <Scratch*>scratch, False
    tile.by.low, tile.by.step = 0, 4 if job.copies else table_pitch(job)
    tile.by.numbers = NULL
    for which in range(TABLES):
        tile.tables[which] = tile.scratch.tables[which]


cdef void choose_column(Tile* tile, Py_ssize_t column) noexcept nogil:
    cdef const Job* job = tile.job
    tile.sheet, tile.lane = column // job.blocks, column % job.blocks * job.width
    tile.lanes = min(job.width, job.sheets.lanes - tile.lane)
    tile.by.pitch = min(job.width, whole_vectors(tile.lanes))


cdef void end_runs(Tile* tile, Py_ssize_t runs, Py_ssize_t lines) noexcept nogil:
    cdef int i
    tile.by.runs, tile.by.lines, tile.by.starts = runs, lines, tile.scratch.starts
    tile.by.spare = tile.scratch.buffers[SPARE]
    for i in range(LANES + 1):
        tile.scratch.starts[runs + i] = lines
    tile.scratch.starts[0] = 0


cdef void run_batch(Tile* tile, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Take all steps on whole groups, whose runs are known unless there is only one."""
    cdef const Job* job = tile.job
    cdef Py_ssize_t i, groups = tile.by.runs
    cdef int64_t first = id_at(job.ids, start)
    cdef bint has_gaps = <uint64_t>id_at(job.ids, stop - 1) - <uint64_t>first >= <uint64_t>groups
    cdef int step
    tile.retained = False
    for step in range(first_step(job.formula), last_step(job.formula) + 1):
        if tile.by.numbers == NULL or tile.by.pitch > 1:
            clear_tables(tile, <Step>step, groups * tile.by.pitch)
        tile.start = start
        while tile.start < stop:
            end_runs(tile, groups, min(stop - tile.start, job.tile_lines))
            take_step(tile, <Step>step)
            tile.start += job.tile_lines
        tile.retained = stop - start <= job.tile_lines
        if step == SUMS and has_gaps and LOG_SUM <= job.formula <= LOG_SUM_GRAD:
            for i in range(groups):
                tile.scratch.ids[i] = id_at(job.ids, start + tile.by.starts[i])
            finish(tile, 0, groups, tile.scratch.ids)
        elif step == SUMS:
            finish(tile, first, groups, NULL)


cdef void run_spans(void* data, Py_ssize_t first, Py_ssize_t last, char* scratch) noexcept nogil:
    """Do the groups that start in some spans of sorted ids. Narrow columns share their runs."""
    cdef const Job* job = <Job*>data
    cdef Py_ssize_t item, start, stop, end, n, column, lines = job.sheets.lines
    cdef Py_ssize_t columns = job.sheets.count * job.blocks
    cdef Py_ssize_t together = columns if shares_runs(job) else 1
    cdef Py_ssize_t span = SPAN * job.tile_lines, apart = columns // together
    cdef const int64_t* ids
    cdef Tile tile
    use_scratch(&tile, job, scratch)
    for item in range(first, last):
        start = item // apart * span
        stop = min(start + span, lines)
        start = group_end(job.ids, start - 1, stop) if start else 0
        while start < stop:
            n = min(job.tile_lines, stop - start)
            ids = read_ids(job.ids, start, n, tile.scratch.ids)
            find_runs(&tile.by, ids, n, tile.scratch.starts, tile.scratch.numbers + LANES)
            end = group_end(job.ids, start + n - 1, lines)
            if end > start + n and tile.by.runs > 1:  # the last run is for later
                tile.by.runs -= 1
                end = start + tile.scratch.starts[tile.by.runs]
            for column in range(together):
                choose_column(&tile, item % apart + column)
                run_batch(&tile, start, end)
            start = end


cdef inline bint shares_runs(const Job* job) noexcept nogil:
    return job.width == 1 and job.sheets.count * job.blocks <= LANES


include "segment_columns.pxi"


def segments(
    cnp.ndarray x, cnp.ndarray ids, cnp.ndarray bias, cnp.ndarray where, cnp.ndarray upstream,
    cnp.ndarray out, cnp.dtype dtype, double scale, int formula, count=None,
):
    """Return a Formula over groups along x's first axis, in `out` or a new array.

    LOG_SUM and its gradient have `count` groups, by default as many as the ids need. If an id is
    outside them, the result is None.
    """
    cdef Job job
    cdef cnp.ndarray order
    cdef bint numbers_matter = formula == LOG_SUM or formula == LOG_SUM_GRAD
    x, ids, bias, where = readable(x), readable(ids), readable(bias), readable(where)
    upstream, job.survey = readable(upstream), survey_of(ids)
    if numbers_matter:
        count = <object>job.survey.high + 1 if count is None else count
        if job.survey.low < 0 or job.survey.high >= count:
            return None
    if formula == LOG_SUM:
        out = numpy.empty((count, *(<object>x).shape[1:]), dtype)
        out.fill(-INFINITY)
    elif out is None:
        out = allocate_like(x, dtype)
    if cnp.PyArray_SIZE(x) == 0:
        return out
    begin_layout(&job.sheets.layout, x, 1)
    bind(&job.sheets.layout, BIAS, bias, INPUT)
    bind(&job.sheets.layout, WHERE, where, INPUT)
    bind(&job.sheets.layout, UPSTREAM, upstream, INPUT)
    bind(&job.sheets.layout, OUT, out, OUTPUT)
    cut_into_sheets(&job.sheets, 0)
    job.formula, job.scale, job.copies = <Formula>formula, scale, 0

    cdef Py_ssize_t lines = job.sheets.lines, lanes = job.sheets.lanes
    cdef Sheet sheet = sheet_of(&job.sheets, X, 0, 0, 0)
    cdef bint wide = lanes > max(LANES // 4, 2) and (
        lines < LANES or llabs(sheet.lane_stride) <= llabs(sheet.line_stride)
    )
    cdef bint sparse = <uint64_t>job.survey.high - <uint64_t>job.survey.low > <uint64_t>(2 * lines)
    if sparse and not (job.survey.is_sorted or numbers_matter):
        ids, sparse = numbered(ids, &job.survey), False
    job.ids = ids_in(ids)
    job.width = whole_vectors(even_step(lanes, WIDEST)) if wide else 1
    if wide and lanes <= WIDEST and not (sparse or job.survey.is_sorted):
        if group_span(&job) * job.width <= lines:  # tables of whole lines are small enough
            job.width, wide = lanes, False
    job.blocks, job.tile_lines = ceil_div(lanes, job.width), TILE // job.width
    if not (wide or sparse) and (
        not job.survey.is_sorted or job.survey.high - job.survey.low < lines // HUGE_GROUP
    ):
        run_columns(&job)
        return out
    if not job.survey.is_sorted:
        order = ids.argsort(kind="stable") if sparse else counting_order(ids, job.survey)
        job.ids.order = <int64_t*>order.data
    job.spans, job.step = ceil_div(lines, SPAN * job.tile_lines), RESULTS
    run(
        run_spans, &job, job.spans * (1 if shares_runs(&job) else job.sheets.count * job.blocks),
        2 * cnp.PyArray_SIZE(x) * sizeof(real), sizeof(Scratch),
    )
    return out
