# Cut pooling into tiles, and run each tile's two passes.

cimport numpy as cnp
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, int64_t

from xentops.kernels.boxes.boxes cimport (
    Box, Boxes, Four, Runs, Strided, address, box_number, box_origin, claim, count_boxes,
    dense_pitches, is_native_from, read_box, runs_of, volume, write_box,
)
from xentops.kernels.boxes.planes cimport (
    MAX_INNER_PLANES, Batches, Planes, arrange_planes, batch_number, batches_of,
)
from xentops.kernels.boxes.pool_passes cimport (
    FOLD_ARGMAX, FOLD_MAX, FOLD_MEAN, FOLD_SHARES, TAP_GROUP, Folded, Folding, PoolLine, PoolTile,
    Stretch, fold_across, fold_down, is_sum, max_or_nan,
)
from xentops.kernels.boxes.windows cimport (
    Slide, Span, pixels_under, span_of, unpack_slides, windows_over,
)
from xentops.kernels.simd.arrays cimport new_in_order_of, readable
from xentops.kernels.simd.dtypes cimport native_type, type_code
from xentops.kernels.simd.vec cimport (
    LANES, Vec, ceil_div, even_step, in_reals, keep_subnormals, lane_int, lane_numbers, larger,
    load, load_first, load_some, max_each, real, select, store, store_first, store_some, sum_each,
)
from xentops.runtime.threads cimport CACHE_LINE, run

cnp.import_array()

include "global_pooling.pxi"

cdef enum:
    MAX_POOL_LINES = 512
    POOL_LINE_BYTES = 32768
    POOL_TILE_BYTES = 16384
    POOL_STAGE_BYTES = 131072
    POOL_FETCH_BYTES = 4194304  # smaller images tend to be in the cache

cdef struct PoolJob:
    Folding kind
    bint count_padding
    bint even_divisors
    bint fetch
    Slide down
    Slide across
    Batches source
    Batches result
    Batches indices
    Boxes tiles  # of the result's (columns, inner planes, planes, rows): Stretches change rarely
    Py_ssize_t stage_rows
    # Offsets into the scratch.
    Py_ssize_t stretches, lines, divisors, stage, values, rows, folded, best_rows, best_columns


cdef inline Span folded_span(
    const PoolJob* job, const Slide* slide, Py_ssize_t first, Py_ssize_t n
) noexcept nogil:
    """The source's rows or columns that n of the result's draw on."""
    if job.kind == FOLD_SHARES:
        return windows_over(slide, first, n)
    return pixels_under(slide, first, n)


cdef inline Py_ssize_t widest_span(
    const PoolJob* job, const Slide* slide, Py_ssize_t n
) noexcept nogil:
    if job.kind == FOLD_SHARES:
        return min(slide.count, (n + slide.kernel - 2) // slide.stride + 1)
    return min(slide.size, (n - 1) * slide.stride + slide.kernel)


cdef inline real window_divisor(
    const PoolJob* job, const Slide* slide, Py_ssize_t window
) noexcept nogil:
    if job.count_padding:
        return min(slide.kernel, slide.size + 2 * slide.padding - window * slide.stride)
    return pixels_under(slide, window, 1).count


cdef inline bint has_even_divisors(const PoolJob* job, const Slide* slide) noexcept nogil:
    return (
        window_divisor(job, slide, 0) == slide.kernel == window_divisor(job, slide, slide.count - 1)
    )


cdef inline Py_ssize_t pixels_per_stretch(const PoolJob* job, Py_ssize_t inner) noexcept nogil:
    cdef Py_ssize_t apart = 1 if job.kind == FOLD_SHARES else job.across.stride
    return 1 if inner >= LANES else (LANES - inner) // (apart * inner) + 1


cdef void list_stretches(const PoolJob* job, PoolTile* tile) noexcept nogil:
    cdef Py_ssize_t first = tile.result.start[2], count = tile.result.size[2]
    cdef Py_ssize_t inner = tile.result.size[3], per = pixels_per_stretch(job, inner)
    cdef Py_ssize_t lanes = min(inner, <Py_ssize_t>LANES), pixel, lane, start = 0, column
    cdef Stretch* stretch = tile.stretches
    cdef Span span
    cdef real divisor = 1
    tile.n_stretches = ceil_div(count, per)
    while start < count:
        stretch.order = stretch.counts = stretch.columns = Vec(0.0)
        stretch.divisors = Vec(1.0)
        stretch.target, stretch.n = start * inner, min(per, count - start) * inner
        stretch.taps = 0
        for pixel in range(min(per, count - start)):
            span = folded_span(job, &job.across, first + start + pixel, 1)
            column = span.first - tile.source.start[2]
            if pixel == 0:
                stretch.source = column * inner
            if job.kind == FOLD_MEAN:
                divisor = window_divisor(job, &job.across, first + start + pixel)
            stretch.taps = max(stretch.taps, span.count)
            for lane in range(pixel * inner, pixel * inner + lanes):
                (<lane_int*>&stretch.order)[lane] = (column - pixel) * inner - stretch.source + lane
                (<lane_int*>&stretch.counts)[lane] = span.count
                (<lane_int*>&stretch.columns)[lane] = column
                (<real*>&stretch.divisors)[lane] = divisor
        start += per
        stretch += 1
    if job.kind != FOLD_SHARES:
        return
    for pixel in range(tile.source.size[2]):
        divisor = window_divisor(job, &job.across, tile.source.start[2] + pixel)
        for lane in range(inner):
            tile.divisors[pixel * inner + lane] = divisor


cdef void list_lines(const PoolJob* job, PoolTile* tile) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(tile.result.size[1]):
        tile.lines[row].rows = folded_span(job, &job.down, tile.result.start[1] + row, 1)
        tile.lines[row].rows.first -= tile.source.start[1]
        if job.kind == FOLD_MEAN:
            tile.lines[row].divisor = window_divisor(job, &job.down, tile.result.start[1] + row)


cdef void divide_shares(
    const PoolJob* job, const PoolTile* tile, const Box* box, const real* dy, real* shares
) noexcept nogil:
    cdef Py_ssize_t _plane, row, at, n, width = tile.width, height = box.size[1]
    cdef Py_ssize_t planes = box.size[0]
    cdef const real* across = tile.divisors
    cdef real down
    if job.even_divisors:
        down = window_divisor(job, &job.down, 0) * window_divisor(job, &job.across, 0)
        for at in range(planes * height * width):
            shares[at] = dy[at] / down
        return
    for _plane in range(planes):
        for row in range(height):
            down = window_divisor(job, &job.down, box.start[1] + row)
            for at from 0 <= at < width by LANES:
                n = min(width - at, <Py_ssize_t>LANES)
                store_some(
                    shares + at, n,
                    load_some(dy + at, n) / (Vec(down) * load_first(across + at, n, Vec(1.0))),
                )
            dy += width
            shares += width


cdef inline void fold_tile(
    Folding kind, const PoolJob* job, PoolTile* tile, const Strided* source, real* stage, Folded to
) noexcept nogil:
    cdef bint direct = kind != FOLD_SHARES and is_native_from(source, &tile.source, 2)
    cdef Py_ssize_t height = tile.source.size[1], width = tile.result.size[2] * tile.result.size[3]
    cdef Span held = span_of(0, 0)
    cdef Box box = tile.source
    cdef Four pitches
    cdef Folded lines = to
    cdef const real* values
    lines.values = tile.values
    while True:
        held.count = height if direct else min(height - held.first, job.stage_rows)
        box.start[1], box.size[1] = tile.source.start[1] + held.first, held.count
        dense_pitches(box.size, pitches)
        values = <real*>box_origin(source, &box)
        if direct:
            pitches[0], pitches[1] = in_reals(source.strides[0]), in_reals(source.strides[1])
        elif not is_native_from(source, &box, 0):
            read_box(source, &box, stage, pitches)
            values = stage
        if kind == FOLD_SHARES:
            divide_shares(job, tile, &box, values, stage)
            fold_across(kind, tile, stage, held.count, lines)
            pitches[0], pitches[1] = held.count * width, width
            fold_down(kind, tile, lines.values, pitches, held, width, to.values)
        else:
            fold_down(kind, tile, values, pitches, held, tile.width, lines.values)
        held.first += held.count
        if held.first == height:
            break
    if kind != FOLD_SHARES:
        fold_across(kind, tile, lines.values, tile.result.size[1], to)


cdef void aim_fetches(const PoolJob* job, PoolTile* tile, const Strided* source) noexcept nogil:
    """Have the pass across, which reads no memory, fetch what follows the tile's source."""
    cdef Box* box = &tile.source
    cdef Py_ssize_t rows, row_bytes = tile.width * sizeof(real)
    cdef Py_ssize_t vectors = tile.result.size[1] * tile.n_stretches * ceil_div(box.size[3], LANES)
    tile.ahead, tile.fetches = box_origin(source, box) + volume(box.size) * sizeof(real), 0
    if job.fetch and is_native_from(source, box, 0) and box.size[2] == job.across.size:
        rows = min(box.size[1], tile.result.size[1] * job.down.stride)
        tile.fetches = min(ceil_div(rows * row_bytes, CACHE_LINE * vectors), 8)


cdef void write_indices(
    const PoolJob* job, const PoolTile* tile, const Strided* indices, Folded folded
) noexcept nogil:
    cdef Four pitches
    dense_pitches(tile.result.size, pitches)
    cdef Runs runs = runs_of(indices, &tile.result, pitches)
    cdef Py_ssize_t i, j, k, at, n = runs.size[3], step = runs.strides[3] // 8
    cdef int64_t width = job.across.size
    cdef int64_t corner = tile.source.start[1] * width + tile.source.start[2]
    cdef const lane_int* rows = <lane_int*>folded.rows
    cdef const lane_int* columns = <lane_int*>folded.columns
    cdef int64_t* to
    for i in range(runs.size[0]):
        for j in range(runs.size[1]):
            for k in range(runs.size[2]):
                to = <int64_t*>address(runs.data, runs.strides, i, j, k)
                if step == 1:  # a loop of its own, which the compiler vectorises
                    for at in range(n):
                        to[at] = corner + rows[at] * width + columns[at]
                else:
                    for at in range(n):
                        to[at * step] = corner + rows[at] * width + columns[at]
                rows += n
                columns += n


cdef inline void pool_tile(
    Folding kind, const PoolJob* job, PoolTile* tile, Py_ssize_t batch, char* scratch
) noexcept nogil:
    cdef Strided source = batch_number(&job.source, batch), view = batch_number(&job.result, batch)
    cdef bint direct = is_native_from(&view, &tile.result, 0)
    cdef Folded to
    cdef Four pitches
    to.values = <real*>(box_origin(&view, &tile.result) if direct else scratch + job.folded)
    to.rows, to.columns = <real*>(scratch + job.best_rows), <real*>(scratch + job.best_columns)
    aim_fetches(job, tile, &source)
    fold_tile(kind, job, tile, &source, <real*>(scratch + job.stage), to)
    if not direct:
        dense_pitches(tile.result.size, pitches)
        write_box(&view, &tile.result, to.values, pitches)
    if kind == FOLD_ARGMAX:
        view = batch_number(&job.indices, batch)
        write_indices(job, tile, &view, to)


cdef void enter_pool_tile(const PoolJob* job, PoolTile* tile, Py_ssize_t number) noexcept nogil:
    cdef Box box = box_number(&job.tiles, number), last = tile.result
    cdef Span span
    cdef int dim
    for dim in range(4):
        tile.result.start[dim], tile.result.size[dim] = box.start[dim ^ 2], box.size[dim ^ 2]
    tile.source = tile.result
    for dim in range(1, 3):
        span = folded_span(
            job, &job.down if dim == 1 else &job.across, box.start[dim ^ 2], box.size[dim ^ 2]
        )
        tile.source.start[dim], tile.source.size[dim] = span.first, span.count
    tile.width = tile.source.size[2] * tile.source.size[3]
    if tile.result.start[1] != last.start[1]:
        list_lines(job, tile)
    if tile.result.start[2] != last.start[2] or tile.result.size[3] != last.size[3]:
        list_stretches(job, tile)


cdef void pool_tiles(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef PoolJob* job = <PoolJob*>data
    cdef Py_ssize_t item, per_batch = count_boxes(&job.tiles)
    cdef PoolTile tile
    keep_subnormals()
    tile.stretches = <Stretch*>(scratch + job.stretches)
    tile.lines, tile.divisors = <PoolLine*>(scratch + job.lines), <real*>(scratch + job.divisors)
    tile.values, tile.rows = <real*>(scratch + job.values), <real*>(scratch + job.rows)
    tile.result.start[1] = tile.result.start[2] = -1
    for item in range(start, stop):
        enter_pool_tile(job, &tile, item % per_batch)
        if job.kind == FOLD_MAX:
            pool_tile(FOLD_MAX, job, &tile, item // per_batch, scratch)
        elif job.kind == FOLD_ARGMAX:
            pool_tile(FOLD_ARGMAX, job, &tile, item // per_batch, scratch)
        elif job.kind == FOLD_MEAN:
            pool_tile(FOLD_MEAN, job, &tile, item // per_batch, scratch)
        else:
            pool_tile(FOLD_SHARES, job, &tile, item // per_batch, scratch)


cdef Py_ssize_t fitting_step(
    const PoolJob* job, const Slide* slide, Py_ssize_t count, Py_ssize_t most, Py_ssize_t reach
) noexcept nogil:
    """Take up to `most` results at a time, and few enough to draw on `reach` of the source."""
    if widest_span(job, slide, count) > reach:
        if job.kind == FOLD_SHARES:
            most = min(most, reach * slide.stride - slide.kernel + 1)
        else:
            most = min(most, (reach - slide.kernel) // slide.stride + 1)
    return even_step(count, most)


cdef Py_ssize_t choose_pool_tiles(
    PoolJob* job, const Planes* planes, Py_ssize_t height, Py_ssize_t width
) noexcept nogil:
    """Choose the tiles for a result of this height and width, and return the scratch's size."""
    cdef Py_ssize_t inner = even_step(planes.inner, MAX_INNER_PLANES)
    cdef Py_ssize_t pixels = max(
        in_reals(POOL_LINE_BYTES) // inner, 2 * widest_span(job, &job.across, 1)
    )
    cdef Py_ssize_t columns = fitting_step(job, &job.across, width, pixels, pixels)
    cdef Py_ssize_t line = max(widest_span(job, &job.across, columns), columns) * inner
    cdef Py_ssize_t lines = min(in_reals(POOL_TILE_BYTES) // line, <Py_ssize_t>MAX_POOL_LINES)
    if job.kind == FOLD_SHARES:  # neighbouring tiles repeat the pass across the rows they share
        lines = max(lines, 8 * min(job.down.stride, 2))
    cdef Py_ssize_t stage_rows = max(in_reals(POOL_STAGE_BYTES) // line, <Py_ssize_t>TAP_GROUP)
    cdef Py_ssize_t rows = fitting_step(job, &job.down, height, lines, stage_rows)
    cdef Py_ssize_t reach = widest_span(job, &job.down, rows), count = 1
    if rows == height:
        count = even_step(planes.count, min(lines // rows, stage_rows // reach))
    job.stage_rows = reach if reach <= stage_rows else stage_rows & -TAP_GROUP
    job.tiles.shape = [width, planes.inner, planes.count, height]
    job.tiles.step = [columns, inner, count, rows]

    cdef Py_ssize_t used = 0, line_bytes = line * sizeof(real)
    cdef Py_ssize_t result_bytes = volume(job.tiles.step) * sizeof(real)
    job.stretches = claim(
        &used, ceil_div(columns, pixels_per_stretch(job, inner)) * sizeof(Stretch)
    )
    job.lines = claim(&used, rows * sizeof(PoolLine))
    job.divisors = claim(&used, line_bytes * (job.kind == FOLD_SHARES))
    job.values = claim(
        &used, count * (job.stage_rows if job.kind == FOLD_SHARES else rows) * line_bytes
    )
    job.rows = claim(&used, count * rows * line_bytes)
    job.folded = claim(&used, result_bytes)
    job.best_rows = claim(&used, result_bytes * (job.kind == FOLD_ARGMAX))
    job.best_columns = claim(&used, result_bytes * (job.kind == FOLD_ARGMAX))
    job.stage = claim(&used, count * job.stage_rows * line_bytes)
    return used


cdef int run_pooling(
    Folding kind, cnp.ndarray source, cnp.ndarray result, cnp.ndarray indices, bytes geometry,
    bint count_padding,
) except -1:
    cdef PoolJob job
    cdef Py_ssize_t size = max(cnp.PyArray_SIZE(source), cnp.PyArray_SIZE(result))
    if size == 0:
        return 0
    job.kind, job.count_padding = kind, count_padding
    unpack_slides(geometry, &job.down, &job.across)
    if run_global_pooling(kind, source, result, indices, &job.down, &job.across):
        return 0
    if job.across.size == job.across.count == 1 < job.down.size:  # a column is quicker as a row
        job.down, job.across = job.across, job.down
        source, result = source.swapaxes(2, 3), result.swapaxes(2, 3)
        indices = None if indices is None else indices.swapaxes(2, 3)
    job.even_divisors = has_even_divisors(&job, &job.down) and has_even_divisors(&job, &job.across)
    job.fetch = kind != FOLD_SHARES and size >= in_reals(POOL_FETCH_BYTES)
    cdef Planes planes = arrange_planes(source, result, indices)
    job.source, job.result = batches_of(source, &planes), batches_of(result, &planes)
    if indices is not None:
        job.indices = batches_of(indices, &planes)
    cdef Py_ssize_t scratch = choose_pool_tiles(&job, &planes, result.shape[2], result.shape[3])
    return run(
        pool_tiles, &job, planes.batches * count_boxes(&job.tiles), size * sizeof(real), scratch
    )


def max_pool(cnp.ndarray x, tuple shape, cnp.dtype dtype, bytes geometry, cnp.dtype index_dtype):
    """Return the maxima, and their int64 indices if that dtype is given."""
    x = readable(x)
    cdef cnp.ndarray result = new_in_order_of(x, shape, dtype)
    if index_dtype is None:
        run_pooling(FOLD_MAX, x, result, None, geometry, False)
        return result
    cdef cnp.ndarray indices = new_in_order_of(x, shape, index_dtype)
    run_pooling(FOLD_ARGMAX, x, result, indices, geometry, False)
    return result, indices


def avg_pool(
    cnp.ndarray x, tuple shape, cnp.dtype dtype, bytes geometry, bint count_padding, bint backward
):
    """Return the means of images, or spread a gradient for the means back over the images."""
    x = readable(x)
    cdef cnp.ndarray result = new_in_order_of(x, shape, dtype)
    run_pooling(FOLD_SHARES if backward else FOLD_MEAN, x, result, None, geometry, count_padding)
    return result
