# One pass in place of the two for maxima and sums, for unsorted ids while z is moderate. exp(z)
# then needs no shift, and keeping each group's largest apart keeps the winner's digits.

from xentops.kernels.simd.math cimport absolute
from xentops.kernels.simd.vec cimport any_lane, by_precision


cdef struct Cell:
    real peak
    real top  # exp(peak), and in the end the group's value from `finish`
    real rest
    real error

cdef enum:
    AHEAD = 32


cdef inline void take(Cell* cell, real z, real e) noexcept nogil:
    cdef Cell own = cell[0]
    add_exactly(&own.rest, &own.error, <real>min(own.top, e))
    own.peak, own.top = max(own.peak, z), max(own.top, e)
    cell[0] = own


cdef bint sum_into_cells(const Tile* tile, Cell* cells) noexcept nogil:
    """Take in a tile, or return False if it is not moderate."""
    cdef const int64_t* ids = tile.by.ids
    cdef const real* z = tile.scratch.buffers[VALUES]
    cdef real* e = tile.scratch.buffers[TERMS]
    cdef Py_ssize_t i, j, lines = tile.by.lines, low = tile.by.low
    cdef Py_ssize_t apart = group_span(tile.job) * (tile.job.copies > 1)
    cdef bint is_large = group_span(tile.job) * sizeof(Cell) > 1 << 19
    cdef Stream x = next_of(tile, X, True, LANES)
    cdef Cell* targets[AT_ONCE]
    cdef Vec own
    cdef Mask extreme = first_lanes(0)
    load_tile(tile)
    for i in range(vectors_of(tile)):
        prefetch(x.at + i * x.pace)
        own = select(first_lanes(min(lines - i * LANES, LANES)), load(z + i * LANES), Vec(0.0))
        extreme = extreme | (~(absolute(own) < by_precision(64, 680)) & (own != -INFINITY))
        store(e + i * LANES, vexp(own, 0))
    if any_lane(extreme):
        return False
    for i in range(lines // AT_ONCE):
        prefetch(ids + TILE)
        for j in range(AT_ONCE):
            targets[j] = cells + (ids[j] - low) + j * apart
        if is_large and i * AT_ONCE + AHEAD + AT_ONCE <= lines:
            for j in range(AT_ONCE):
                prefetch(cells + (ids[AHEAD + j] - low))
        for j in range(AT_ONCE):
            take(targets[j], z[j], e[j])
        ids, z, e = ids + AT_ONCE, z + AT_ONCE, e + AT_ONCE
    for j in range(lines % AT_ONCE):
        take(cells + (ids[j] - low), z[j], e[j])
    return True


cdef void merge_cells(void* data, Py_ssize_t first, Py_ssize_t last, char* scratch) noexcept nogil:
    """Take some tiles of groups from all parts and copies into the first, and finish them."""
    cdef const Job* job = <Job*>data
    cdef Py_ssize_t i, n, start, other, groups = group_span(job)
    cdef Vec top, rest
    cdef Cell* cells
    cdef Cell cell
    cdef Tile tile
    use_scratch(&tile, job, scratch)
    choose_column(&tile, job.column)
    cdef real* peaks = tile.tables[PEAK]
    cdef real* tops = tile.tables[TOP]
    cdef real* rests = tile.tables[REST]
    for start in range(first, last):
        cells, n = <Cell*>job.tables + start * TILE, min(groups - start * TILE, <Py_ssize_t>TILE)
        for other in range(1, job.parts * job.copies):
            for i in range(n):
                cell = cells[other * groups + i]
                take(cells + i, cell.peak, cell.top)
                add_exactly(&cells[i].rest, &cells[i].error, cell.rest)
        for i in range(n):
            peaks[i], tops[i], rests[i] = cells[i].peak, cells[i].top, cells[i].rest
        for i in range(ceil_div(n, LANES)):
            top = load(tops + i * LANES)
            rest = select(top > 0.0, load(rests + i * LANES) / top, top)
            top = select(top > 0.0, Vec(1.0), top)
            rest = rest if table_count(job.formula) == TABLES else rest + top
            store(tops + i * LANES, top)
            store(rests + i * LANES, rest * (1 / unlift(LIFT)))
        finish(&tile, job.survey.low + start * TILE, n, NULL)
        for i in range(n if job.formula != LOG_SUM else 0):
            cells[i].top = rests[i]
