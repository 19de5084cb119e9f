# logcumsumexp and its derivatives. With m[i] the running maximum, 1 + B[i] the sum of
# exp(x[j] - m[i]) over j <= i, and p[i, j] = exp(x[j] - m[i]) / (1 + B[i]):
#
#     LOG_SUM  m[i] + log1p(B[i])
#     MEAN     the sum of p[i, j] * w[j] over j <= i, which is the derivative along w
#     GRADIENT the sum of p[i, j] * w[i] over i >= j
#
# Each lane follows a sequence of its own. Long sequences are cut into pieces, which take the place
# of sequences once earlier passes have found what each piece starts from.

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdlib cimport llabs

from xentops.runtime.threads cimport Workspace, borrow, give_back, run
from xentops.kernels.rows.layout cimport (
    DRIVER_SLOTS, INPUT, OUT, OUTPUT, X, Side, Slot, begin_layout, bind,
)
from xentops.kernels.sequences.sheets cimport (
    Extent, Sheet, Sheets, cut_into_sheets, fill, move_sheet, sheet_of,
)
from xentops.kernels.simd.arrays cimport allocate_like, readable
from xentops.kernels.simd.dtypes cimport native_type
from xentops.kernels.simd.math cimport (
    Exp, absolute, exp_from, exp_parts, log_of_sum, strong_product,
)
from xentops.kernels.simd.sums cimport Sum, sum_of
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, ceil_div, even_step, in_reals, larger, load, real, select, store,
    store_first, whole_vectors,
)

cnp.import_array()

cdef enum:
    WEIGHTS = DRIVER_SLOTS

cdef enum Formula:
    LOG_SUM, MEAN, GRADIENT

cdef enum Pass:
    OWN_SUMS, WEIGHTED_SUMS, RESULTS

cdef enum:  # what a piece starts from, and then a tile's other buffers
    PEAK, BELOW, WEIGHTED, CARRIED
    VALUES = CARRIED
    SUMS, TERMS, KEEPS, SLOPES, BUFFERS

cdef enum:
    TILE = 2048  # values, where the pieces are short enough
    SHORTEST_PIECE = 48
    LONGEST_PIECE = 496
    LONGEST_WHOLE = 2048

cdef struct Scan:
    Sheets sheets
    Formula formula
    Pass stage
    bint reverse
    bint by_pieces  # the lanes are pieces of one sequence
    Py_ssize_t piece
    Py_ssize_t pieces
    Py_ssize_t width  # of a tile, in lanes
    Py_ssize_t blocks  # tiles side by side
    Py_ssize_t interleaved  # sheets that share cache lines, and so are taken in turn
    real* carried[CARRIED]  # per sequence, pieces + 1 values

cdef struct Tile:
    const Scan* scan
    Py_ssize_t sheet
    Py_ssize_t lane
    Py_ssize_t piece
    Extent extent
    real* buffers[BUFFERS]

# A sum s that is measured from a new maximum becomes s * keep + s * slope. Adding a small change
# costs an error in proportion to it, where a product would cost a rounding each time.
cdef struct Decay:
    Vec keep
    Vec slope

cdef struct Step:
    Decay decay
    Vec ratio  # of the smaller exponential to the larger
    Vec share  # exp(x - the new maximum)


cdef inline Step step_to(Vec peak, Vec x) noexcept nogil:
    cdef Step step
    cdef Vec gap = select(x == peak, Vec(0.0), -absolute(x - peak))
    cdef Exp e = exp_parts(gap, 0)
    cdef Mask rises = x > peak, far = gap < -0.5
    step.ratio = exp_from(e)
    step.share = select(rises, Vec(1.0), step.ratio)
    step.decay.keep = select(rises & far, step.ratio, Vec(1.0))
    step.decay.slope = select(rises & ~far, e.slope * e.r * e.power + (e.power - 1.0), Vec(0.0))
    return step


cdef inline void decay_and_add(Sum* s, Decay decay, Vec term) noexcept nogil:
    """Kahan's sum, whose `value` is right at every step."""
    cdef Vec kept = s.value * decay.keep
    cdef Vec change = s.error * decay.keep + (s.value * decay.slope + term)
    s.value = kept + change
    s.error = change - (s.value - kept)


cdef inline void climb(const Tile* tile, Py_ssize_t lane, bint weighted) noexcept nogil:
    """Find B along a vector of lanes. x gives way to m or, if `weighted`, to its share."""
    cdef Tile own = tile[0]
    cdef Vec x, peak = load(own.buffers[PEAK] + lane)
    cdef Sum below = sum_of(load(own.buffers[BELOW] + lane))
    cdef Step step
    cdef Py_ssize_t line, at
    for line in range(own.extent.lines):
        at = line * own.extent.pitch + lane
        x = load(own.buffers[VALUES] + at)
        step = step_to(peak, x)
        peak = larger(x, peak)
        decay_and_add(&below, step.decay, step.ratio)
        store(own.buffers[SUMS] + at, below.value)
        store(
            own.buffers[VALUES] + at,
            select(x != -INFINITY, step.share, Vec(0.0)) if weighted else peak,
        )
        if weighted:
            store(own.buffers[KEEPS] + at, step.decay.keep)
            store(own.buffers[SLOPES] + at, step.decay.slope)
    store(own.buffers[PEAK] + lane, peak)
    store(own.buffers[BELOW] + lane, below.value)


cdef inline void weigh(const Tile* tile, Py_ssize_t lane, bint backward) noexcept nogil:
    """After `climb`, replace the shares by the MEAN or, going backward, the GRADIENT."""
    cdef Tile own = tile[0]
    cdef Sum s = sum_of(load(own.buffers[WEIGHTED] + lane))
    cdef Decay decay, later = Decay(Vec(1.0), Vec(0.0))
    cdef Vec share, inverse, w
    cdef Py_ssize_t line, at
    for line in range(own.extent.lines):
        at = (own.extent.lines - 1 - line if backward else line) * own.extent.pitch + lane
        decay = Decay(load(own.buffers[KEEPS] + at), load(own.buffers[SLOPES] + at))
        share, w = load(own.buffers[VALUES] + at), load(own.buffers[TERMS] + at)
        inverse = Vec(1.0) / (load(own.buffers[SUMS] + at) + 1.0)
        decay_and_add(
            &s, later if backward else decay, strong_product(w, inverse if backward else share)
        )
        store(own.buffers[VALUES] + at, strong_product(s.value, share if backward else inverse))
        later = decay
    if backward:
        decay_and_add(&s, later, Vec(0.0))
    store(own.buffers[WEIGHTED] + lane, s.value)


cdef void move_operand(const Tile* tile, Slot slot, int buffer) noexcept nogil:
    cdef const Scan* scan = tile.scan
    cdef Py_ssize_t line = tile.piece * scan.piece
    line = scan.sheets.lines - 1 - line if scan.reverse else line
    cdef Sheet sheet = sheet_of(&scan.sheets, slot, tile.sheet, line, tile.lane)
    sheet.line_stride *= -1 if scan.reverse else 1
    if scan.by_pieces:
        sheet.lane_stride = sheet.line_stride * scan.piece
    move_sheet(sheet, tile.extent, tile.buffers[buffer], slot != OUT)


cdef void move_carried(const Tile* tile, int which, bint inward) noexcept nogil:
    cdef const Scan* scan = tile.scan
    cdef Py_ssize_t first = (tile.sheet * scan.sheets.lanes + tile.lane) * (scan.pieces + 1)
    cdef Py_ssize_t stride = sizeof(real) * (1 if scan.by_pieces else scan.pieces + 1)
    cdef char* data = <char*>(scan.carried[which] + first + tile.piece)
    cdef Sheet sheet = Sheet(data, native_type(), stride, 0)
    move_sheet(sheet, Extent(tile.extent.lanes, 1, 1, NULL), tile.buffers[which], inward)


cdef void locate(Tile* tile, Py_ssize_t item) noexcept nogil:
    cdef const Scan* scan = tile.scan
    cdef Py_ssize_t turn = item // scan.interleaved
    cdef Py_ssize_t block = turn % scan.blocks, rest = turn // scan.blocks
    cdef Py_ssize_t whole = scan.sheets.lines // scan.piece
    if scan.by_pieces:  # a last, shorter piece has a tile to itself
        tile.sheet, tile.lane = rest // scan.sheets.lanes, rest % scan.sheets.lanes
        tile.piece = min(block * scan.width, whole)
        tile.extent.lanes = max(min(scan.width, whole - tile.piece), 1)
    else:
        tile.sheet, tile.piece = rest // scan.pieces, rest % scan.pieces
        tile.lane = block * scan.width
        tile.extent.lanes = min(scan.width, scan.sheets.lanes - tile.lane)
    tile.sheet = tile.sheet * scan.interleaved + item % scan.interleaved
    tile.extent.lines = min(scan.piece, scan.sheets.lines - tile.piece * scan.piece)
    tile.extent.pitch = whole_vectors(tile.extent.lanes)
    tile.extent.order = NULL


cdef void scan_tiles(void* job, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef const Scan* scan = <Scan*>job
    cdef bint weighted = scan.formula != LOG_SUM and scan.stage != OWN_SUMS
    cdef Tile tile
    cdef Py_ssize_t item, i
    cdef real* values
    cdef real* sums
    cdef int which
    tile.scan, tile.buffers[0] = scan, <real*>scratch
    for which in range(1, BUFFERS):
        i = scan.width * (1 if which <= VALUES else scan.piece) + LANES
        tile.buffers[which] = tile.buffers[which - 1] + i
    values, sums = tile.buffers[VALUES], tile.buffers[SUMS]
    for item in range(start, stop):
        locate(&tile, item)
        for which in range(CARRIED if weighted else WEIGHTED):
            if scan.pieces > 1 and <int>scan.stage > (which == WEIGHTED):
                move_carried(&tile, which, True)
            else:
                fill(tile.buffers[which], tile.extent.lanes, Vec(-INFINITY if which == PEAK else 0))
        move_operand(&tile, X, VALUES)
        if weighted:
            move_operand(&tile, WEIGHTS, TERMS)
        for i in range(tile.extent.pitch // LANES):
            if not weighted:
                climb(&tile, i * LANES, False)
                continue
            climb(&tile, i * LANES, True)
            if scan.formula == GRADIENT:
                weigh(&tile, i * LANES, True)
            else:
                weigh(&tile, i * LANES, False)
        if scan.stage != RESULTS:
            for which in range(WEIGHTED if weighted else PEAK, CARRIED if weighted else WEIGHTED):
                move_carried(&tile, which, False)
            continue
        for i in range(0 if weighted else tile.extent.lines * tile.extent.pitch // LANES):
            store(
                values + i * LANES,
                load(values + i * LANES) + log_of_sum(Vec(1.0), load(sums + i * LANES)),
            )
        move_operand(&tile, OUT, VALUES)


cdef void link_pieces(void* job, Py_ssize_t start, Py_ssize_t stop, char* _scratch) noexcept nogil:
    """Replace each piece's own sums by those of all the pieces that come before it."""
    cdef const Scan* scan = <Scan*>job
    cdef Py_ssize_t sequence, first, i, at
    cdef real* peaks = scan.carried[PEAK]
    cdef real* sums = scan.carried[BELOW if scan.stage == OWN_SUMS else WEIGHTED]
    cdef bint backward = scan.stage == WEIGHTED_SUMS and scan.formula == GRADIENT
    cdef real peak, own_peak
    cdef Vec own
    cdef Step step
    cdef Sum s
    for sequence in range(start, stop):
        first, peak, s = sequence * (scan.pieces + 1), -INFINITY, sum_of(Vec(0.0))
        for i in range(scan.pieces):
            at = first + (scan.pieces - 1 - i if backward else i)
            own = Vec(sums[at])
            store_first(sums + at, 1, s.value)
            if scan.stage == OWN_SUMS:
                own_peak, peaks[at] = peaks[at], peak
                step, peak = step_to(Vec(peak), Vec(own_peak)), max(peak, own_peak)
                own = step.ratio + own * step.share
            else:
                step = step_to(Vec(peaks[at]), Vec(peaks[at + 1]))
            decay_and_add(&s, step.decay, own)
        if scan.stage == OWN_SUMS:
            peaks[first + scan.pieces] = peak


cdef Py_ssize_t cut_into_pieces(Scan* scan) noexcept:
    """Choose the tiles from the shape and layout alone, and return their number."""
    cdef Py_ssize_t lines = scan.sheets.lines, lanes = scan.sheets.lanes
    cdef Sheet x = sheet_of(&scan.sheets, X, 0, 0, 0)
    cdef bint across = lanes > 1 and llabs(x.lane_stride) < llabs(x.line_stride)
    cdef const Side* others = &scan.sheets.layout.rows
    cdef int innermost = others.dims[others.ndim - 1] if others.ndim else scan.sheets.lane_axis
    scan.interleaved = 1
    if innermost != scan.sheets.lane_axis:
        scan.interleaved = scan.sheets.layout.shape[innermost]
    scan.by_pieces = 2 * lanes < LANES + 1 and lines >= 3 * lanes * SHORTEST_PIECE
    if scan.by_pieces:
        scan.piece = min(max(lines // LANES, <Py_ssize_t>SHORTEST_PIECE), <Py_ssize_t>LONGEST_PIECE)
        lanes = lines // scan.piece
    else:
        scan.piece = lines if lines <= LONGEST_WHOLE else even_step(lines, LONGEST_PIECE)
    scan.pieces = ceil_div(lines, scan.piece)
    # Lanes that lie side by side are read a few cache lines at a time.
    across &= not scan.by_pieces
    scan.width = max(TILE // scan.piece, in_reals(256) if across else 1)
    scan.width = whole_vectors(min(scan.width, lanes))
    scan.blocks = ceil_div(lanes, scan.width) + (scan.by_pieces and scan.pieces > lanes)
    return scan.sheets.count * scan.blocks * (scan.sheets.lanes if scan.by_pieces else scan.pieces)


def prefixes(
    cnp.ndarray x, cnp.ndarray weights, cnp.dtype dtype, int axis, bint reverse, int formula
):
    """Return formula 0, 1 or 2 of those above, along `axis` of x. Only the first has no weights."""
    cdef cnp.ndarray out = allocate_like(x, dtype)
    cdef Scan scan
    cdef Workspace space
    cdef int which
    if cnp.PyArray_SIZE(x) == 0:
        return out
    x, weights = readable(x), readable(weights)
    begin_layout(&scan.sheets.layout, x, 1ULL << axis)
    bind(&scan.sheets.layout, WEIGHTS, weights, INPUT)
    bind(&scan.sheets.layout, OUT, out, OUTPUT)
    cut_into_sheets(&scan.sheets, axis)
    scan.formula, scan.reverse = <Formula>formula, reverse
    cdef Py_ssize_t tiles = cut_into_pieces(&scan)
    cdef Py_ssize_t sequences = scan.sheets.count * scan.sheets.lanes
    cdef Py_ssize_t work = 2 * sizeof(real) * cnp.PyArray_SIZE(x)
    cdef Py_ssize_t carried = sequences * (scan.pieces + 1) * (scan.pieces > 1)
    cdef size_t scratch = BUFFERS * (scan.piece * scan.width + LANES) * sizeof(real)
    space = borrow(CARRIED * carried * sizeof(real))
    try:
        for which in range(CARRIED):
            scan.carried[which] = <real*>space.start + which * carried
        for which in range((1 if formula == LOG_SUM else 2) * (scan.pieces > 1)):
            scan.stage = <Pass>which
            run(scan_tiles, &scan, tiles, work, scratch)
            run(link_pieces, &scan, sequences, 64 * carried, 0)
        scan.stage = RESULTS
        run(scan_tiles, &scan, tiles, work, scratch)
    finally:
        give_back(space)
    return out
