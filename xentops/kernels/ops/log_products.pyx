# Matrix products of exponentials: sum_k u[i, k] * v[k, j] * exp(a[i, k] + b[k, j] + c[i, j]),
# or without c, the logarithm of that sum.
#
# The rows of a and the columns of b are shifted by their maxima, exponentiated and multiplied. A
# factor too small for that is raised to a floor, so a sum is 0 only if it has no terms. A sum that
# is not far above what the floor may have added is computed again, term by term.

cimport numpy as cnp
from libc.math cimport INFINITY, NAN
from libc.stdlib cimport labs
from libc.string cimport memset

from xentops.runtime.threads cimport run
from xentops.kernels.simd.arithmetic cimport all_lanes, lesser, magnitude, with_sign_of
from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.dtypes cimport narrow, native_type, type_code, widen
from xentops.kernels.simd.exponentials cimport exp_of
from xentops.kernels.simd.logarithms cimport log_of
from xentops.kernels.simd.math cimport not_finite, rounding_error, strong_product, unlift, vexp
from xentops.kernels.simd.sums cimport Sum, accumulate, sum_of, total
from xentops.kernels.simd.vec cimport (
    LANES, Mask, Vec, by_precision, ceil_div, copy_reals, even_step, gather_transposed, in_reals,
    larger, load, load_first, load_some, real, select, store, store_some, whole_vectors,
)

cnp.import_array()

cdef enum:
    LIFT = 48  # factors are 2**LIFT times too large, which widens their range
    DEPTH = 128  # terms that are added in plain arithmetic
    KEPT_DEPTH = 512  # terms that are packed at once
    TILE = 192  # rows or columns
    MOST_AXES = 64

cdef enum:
    A, B, U, V, C, OUT

cdef struct Operand:
    char* data
    int code
    Py_ssize_t[MOST_AXES] batch_strides
    Py_ssize_t stride  # along a tile's rows for A, U, C and OUT; along its columns for B and V
    Py_ssize_t inner_stride  # along the terms; for C and OUT, along the columns

cdef struct Job:
    Operand[6] operands
    int batch_axes
    const cnp.npy_intp* shape
    Py_ssize_t matrices
    Py_ssize_t[2] sizes  # rows and columns
    Py_ssize_t[2] tile
    Py_ssize_t terms
    Py_ssize_t depth
    bint across  # the lanes are different matrices, not columns

# A tile's rows of a, or columns of b. Its arrays have a line of `pitch` values per term.
cdef struct Side:
    Py_ssize_t first
    Py_ssize_t count
    Py_ssize_t pitch
    Py_ssize_t loaded  # the first term in `logs` and `weights`, or -1
    bint is_packed
    bint is_weighted
    real* logs
    real* weights
    real* factors
    real* shifts
    real* scales  # the largest weights

cdef struct Tile:
    Side[2] sides
    Py_ssize_t members
    char* starts[6][16]
    real* sums  # these have a line of the columns' pitch per row
    real* errors
    real* offsets
    real* results
    real* peaks
    real* staged


cdef inline double floor_value() noexcept nogil:
    return unlift(<int>by_precision(62, 510))


cdef inline real* take(real** free, Py_ssize_t n) noexcept nogil:
    free[0] += whole_vectors(n)
    return free[0] - whole_vectors(n)


cdef inline Py_ssize_t pitch_of(const Job* job, Py_ssize_t count) noexcept nogil:
    return count * LANES if job.across else whole_vectors(count)


cdef size_t lay_out(const Job* job, Tile* tile, char* scratch) noexcept nogil:
    cdef real* free = <real*>scratch
    cdef Py_ssize_t n, pitch
    cdef Side* side
    for n in range(2):
        side, pitch = &tile.sides[n], pitch_of(job, job.tile[n])
        side.logs, side.factors = take(&free, pitch * job.depth), take(&free, pitch * job.depth)
        side.is_weighted = job.operands[U + n].data != NULL
        side.weights = take(&free, pitch * job.depth * side.is_weighted)
        side.shifts, side.scales = take(&free, pitch), take(&free, pitch)
        side.first = -1
    n = job.tile[0] * pitch
    tile.sums, tile.errors, tile.offsets = take(&free, n), take(&free, n), take(&free, n)
    tile.results, tile.peaks = take(&free, n), take(&free, n)
    tile.staged = take(&free, LANES * (whole_vectors(max(job.depth, job.tile[1])) + 1))
    return <char*>free - scratch


cdef inline bint are_evenly_spaced(const Tile* tile, int slot) noexcept nogil:
    cdef Py_ssize_t i, apart = tile.starts[slot][1] - tile.starts[slot][0]
    cdef bint found = tile.members == LANES
    for i in range(2, LANES):
        found &= tile.starts[slot][i] - tile.starts[slot][i - 1] == apart
    return found


cdef inline void move_spaced(
    char* start, Py_ssize_t apart, real* lanes, bint writes
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(LANES):
        if writes:
            (<real*>(start + i * apart))[0] = lanes[i]
        else:
            lanes[i] = (<real*>(start + i * apart))[0]


cdef void move(
    const Job* job, Tile* tile, int slot, Py_ssize_t offset, Py_ssize_t count, Py_ssize_t stride,
    Py_ssize_t n_lines, Py_ssize_t line_stride, real* lines
) noexcept nogil:
    """Read lines of `count` values from an operand, or write them to the result."""
    cdef int code = job.operands[slot].code
    cdef Py_ssize_t pitch = pitch_of(job, count), line, i, item, items, at, apart
    cdef char* start = tile.starts[slot][0] + offset
    cdef bint is_native = code == native_type()
    cdef real* runs
    if not job.across and (slot == OUT or n_lines == 1 or labs(stride) <= labs(line_stride)):
        for line in range(n_lines):
            runs = <real*>(start + line * line_stride)
            if is_native and stride == sizeof(real) and slot == OUT:
                copy_reals(lines + line * pitch, runs, count)
            elif slot == OUT:
                narrow(lines + line * pitch, <char*>runs, code, stride, count)
            elif is_native and stride == sizeof(real):
                for i from 0 <= i < count by LANES:
                    items = min(count - i, <Py_ssize_t>LANES)
                    store(lines + line * pitch + i, load_some(runs + i, items))
            else:
                store(lines + (line + 1) * pitch - LANES, Vec(0.0))
                widen(<char*>runs, code, stride, lines + line * pitch, count)
        return
    if job.across and is_native and are_evenly_spaced(tile, slot):
        apart = tile.starts[slot][1] - tile.starts[slot][0]
        for line in range(n_lines):
            for i in range(count):
                at = line * line_stride + i * stride
                move_spaced(start + at, apart, lines + line * pitch + i * LANES, slot == OUT)
        return
    # A vector's lanes come from as many runs along the lines.
    cdef bint is_direct = is_native and not job.across and line_stride == sizeof(real)
    apart = in_reals(stride) if is_direct else whole_vectors(n_lines)
    for i from 0 <= i < pitch by LANES:
        items = tile.members if job.across else min(count - i, <Py_ssize_t>LANES)
        runs = <real*>(start + i * stride) if is_direct else tile.staged
        for item in range(0 if is_direct else items):
            if job.across:
                start = tile.starts[slot][item] + offset + i // LANES * stride
            else:
                start = tile.starts[slot][0] + offset + (i + item) * stride
            if slot == OUT:
                for line in range(n_lines):
                    runs[line] = lines[line * pitch + i + item]
                narrow(runs, start, code, line_stride, n_lines)
            else:
                widen(start, code, line_stride, runs + item * apart, n_lines)
        for at from 0 <= at < (0 if slot == OUT else n_lines) by LANES:
            line = min(n_lines - at, <Py_ssize_t>LANES)
            gather_transposed(runs + at, apart, items, lines + at * pitch + i, pitch, line)


cdef void load_terms(const Job* job, Tile* tile, int n, Py_ssize_t first) noexcept nogil:
    cdef Side* side = &tile.sides[n]
    cdef const Operand* x
    cdef int slot
    if side.loaded == first:
        return
    side.loaded, side.is_packed = first, False
    for slot in range(n, n + 1 + 2 * side.is_weighted, 2):
        x = &job.operands[slot]
        move(
            job, tile, slot, side.first * x.stride + first * x.inner_stride, side.count, x.stride,
            min(job.depth, job.terms - first), x.inner_stride,
            side.logs if slot == n else side.weights,
        )


cdef void measure(const Job* job, Tile* tile, int n) noexcept nogil:
    """Find the shifts and scales, which are +inf for NaN."""
    cdef Side* side = &tile.sides[n]
    cdef Py_ssize_t block, k, at, first
    cdef Vec top, scale, x, weight
    for at from 0 <= at < side.pitch by LANES:
        store(side.shifts + at, Vec(-INFINITY))
        store(side.scales + at, Vec(0.0 if side.is_weighted else 1.0))
    for block in range(ceil_div(job.terms, job.depth)):
        first = block * job.depth
        load_terms(job, tile, n, first)
        for at from 0 <= at < side.pitch by LANES:
            top, scale = load(side.shifts + at), load(side.scales + at)
            for k in range(min(job.depth, job.terms - first)):
                x = lesser(load(side.logs + k * side.pitch + at), Vec(INFINITY))
                if side.is_weighted:
                    weight = load(side.weights + k * side.pitch + at)
                    x = select(weight != 0.0, x, Vec(-INFINITY))
                    scale = larger(scale, lesser(magnitude(weight), Vec(INFINITY)))
                top = larger(top, x)
            store(side.shifts + at, top)
            store(side.scales + at, scale)


cdef void pack(Side* side, Py_ssize_t terms) noexcept nogil:
    cdef Py_ssize_t k, at
    cdef Vec x, factor, weight, shift, inverse
    cdef Mask present
    for at from 0 <= at < (0 if side.is_packed else side.pitch) by LANES:
        shift, inverse = load(side.shifts + at), Vec(1.0) / load(side.scales + at)
        for k in range(terms):
            x = load(side.logs + k * side.pitch + at)
            present, factor = x != -INFINITY, vexp(lesser(x - shift, Vec(0.0)), LIFT)
            if side.is_weighted:
                weight = load(side.weights + k * side.pitch + at)
                present, factor = present & (weight != 0.0), factor * (magnitude(weight) * inverse)
                factor = with_sign_of(larger(Vec(floor_value()), factor), weight)
            else:
                factor = larger(factor, Vec(floor_value()))
            store(side.factors + k * side.pitch + at, select(present, factor, Vec(0.0)))
    side.is_packed = True


cdef inline Vec of_row(bint across, const real* line, Py_ssize_t row) noexcept nogil:
    return load(line + row * LANES) if across else Vec(line[row])


cdef inline void add_term(Tile* tile, Py_ssize_t at, Vec term, bint is_first) noexcept nogil:
    cdef Sum s = sum_of(term)
    if not is_first:
        s.value = load(tile.sums + at) + term
        s.error = load(tile.errors + at) + rounding_error(load(tile.sums + at), term, s.value)
    store(tile.sums + at, s.value)
    store(tile.errors + at, s.error)


cdef inline Vec sum_at(const Tile* tile, Py_ssize_t at) noexcept nogil:
    cdef Sum s
    s.value, s.error = load(tile.sums + at), load(tile.errors + at)
    return total(s)


cdef inline void multiply_some(
    Tile* tile, bint across, Py_ssize_t first, Py_ssize_t stop, bint is_first, Py_ssize_t row,
    int rows, Py_ssize_t at, int n
) noexcept nogil:
    cdef Py_ssize_t _, pitch = tile.sides[1].pitch
    cdef const real* left = tile.sides[0].factors + first * tile.sides[0].pitch
    cdef const real* right = tile.sides[1].factors + first * pitch + at
    cdef Vec[12] found
    cdef Vec x
    cdef int i, j
    for j in range(rows * n):
        found[j] = Vec(0.0)
    for _ in range(first, stop):
        for i in range(rows):
            x = of_row(across, left, row + i)
            for j in range(n):
                found[i * n + j] = found[i * n + j] + x * load(right + j * LANES)
        left, right = left + tile.sides[0].pitch, right + pitch
    for i in range(rows):
        for j in range(n):
            add_term(tile, (row + i) * pitch + at + j * LANES, found[i * n + j], is_first)


cdef inline void multiply_columns(
    Tile* tile, bint across, Py_ssize_t first, Py_ssize_t stop, bint is_first, Py_ssize_t at, int n
) noexcept nogil:
    cdef Py_ssize_t row = 0, rows = tile.sides[0].count
    while not across and rows - row >= 4:
        multiply_some(tile, across, first, stop, is_first, row, 4, at, n)
        row += 4
    for row in range(row, rows):
        multiply_some(tile, across, first, stop, is_first, row, 1, at, n)


cdef inline void multiply(Tile* tile, bint across, Py_ssize_t terms, bint is_first) noexcept nogil:
    cdef Py_ssize_t block, first, stop, at, pitch = tile.sides[1].pitch
    for block in range(max(ceil_div(terms, DEPTH), 1)):
        first, stop, at = block * DEPTH, min((block + 1) * DEPTH, terms), 0
        while pitch - at >= 3 * LANES:
            multiply_columns(tile, across, first, stop, is_first and not block, at, 3)
            at += 3 * LANES
        if pitch - at == 2 * LANES:
            multiply_columns(tile, across, first, stop, is_first and not block, at, 2)
        elif pitch - at == LANES:
            multiply_columns(tile, across, first, stop, is_first and not block, at, 1)


cdef inline Vec exp_of_three(Vec a, Vec b, Vec c) noexcept nogil:
    """exp(a + b + c), also where they cancel; 0 if any is -inf."""
    cdef Vec ab = a + b, lost = rounding_error(a, b, ab)
    cdef Vec x = (ab + c) + select(not_finite(lost), Vec(0.0), lost)
    return select((a == -INFINITY) | (b == -INFINITY) | (c == -INFINITY), Vec(0.0), exp_of(x))


cdef bint finish(const Job* job, Tile* tile) noexcept nogil:
    """Write the results, and set `peaks` to NaN where they stand. Tell whether all do."""
    cdef Side* left = &tile.sides[0]
    cdef Side* right = &tile.sides[1]
    cdef Py_ssize_t row, j, at
    cdef Vec found, shift, other, scale, result
    cdef Mask stands
    cdef bint all_stand = True, is_log = job.operands[C].data == NULL
    cdef double least = job.terms * floor_value() / unlift(LIFT + <int>by_precision(24, 53))
    for row in range(left.count):
        shift = of_row(job.across, left.shifts, row)
        for j from 0 <= j < right.pitch by LANES:
            at, other = row * right.pitch + j, load(right.shifts + j)
            found = sum_at(tile, at)
            scale = of_row(job.across, left.scales, row) * load(right.scales + j)
            result = found * unlift(2 * LIFT) * scale
            stands = (magnitude(found) > least) & (magnitude(result) > by_precision(1e-37, 1e-307))
            if is_log:
                stands = stands & (magnitude(result) < INFINITY)
                result = (shift + other) + log_of(select(stands, result, Vec(1.0)))
                result = select(found == 0.0, Vec(-INFINITY), result)
            else:
                result = result * exp_of_three(shift, other, load(tile.offsets + at))
                result = select(found == 0.0, Vec(0.0), result)
                stands = (stands | (load(tile.offsets + at) == -INFINITY)) & ~not_finite(result)
            stands = (stands | (found == 0.0)) & (larger(larger(shift, other), scale) < INFINITY)
            store(tile.results + at, result)
            store(tile.peaks + at, select(stands, Vec(NAN), Vec(-INFINITY)))
            all_stand &= all_lanes(stands)
    return all_stand


cdef inline Vec weight_of(
    const Tile* tile, bint across, Py_ssize_t k, Py_ssize_t row, Py_ssize_t j
) noexcept nogil:
    cdef const Side* left = &tile.sides[0]
    cdef const Side* right = &tile.sides[1]
    cdef Vec weight = load(right.weights + k * right.pitch + j) if right.is_weighted else Vec(1.0)
    if left.is_weighted:
        return strong_product(weight, of_row(across, left.weights + k * left.pitch, row))
    return weight


cdef enum Pass:
    PEAKS, SHIFTED, WHOLE


cdef inline void redo_terms(
    Tile* tile, bint across, Pass kind, bint is_weighted, Py_ssize_t terms, bint is_first
) noexcept nogil:
    cdef const Side* left = &tile.sides[0]
    cdef const Side* right = &tile.sides[1]
    cdef Py_ssize_t row, j, k, at
    cdef Vec peak, a, b, x, weight = Vec(1.0)
    cdef Sum found
    for row in range(left.count):
        for j from 0 <= j < right.pitch by LANES:
            at = row * right.pitch + j
            peak, found = load(tile.peaks + at), sum_of(Vec(0.0))
            if all_lanes(peak != peak):
                continue
            if kind == SHIFTED:
                peak = select(not_finite(peak), Vec(0.0), peak)
            for k in range(terms):
                a = of_row(across, left.logs + k * left.pitch, row)
                b = load(right.logs + k * right.pitch + j)
                if is_weighted:
                    weight = weight_of(tile, across, k, row, j)
                if kind == PEAKS:
                    x = select(weight != 0.0, lesser(a + b, Vec(INFINITY)), Vec(-INFINITY))
                    peak = larger(x, peak)
                elif kind == SHIFTED:  # +inf and NaN pass as they would in NumPy
                    x = vexp(lesser((a + b) - peak, Vec(0.0)), 0)
                    accumulate(&found, weight * select(a + b < INFINITY, x, a + b))
                else:
                    x = exp_of_three(a, b, load(tile.offsets + at))
                    accumulate(&found, strong_product(weight, x))
            if kind == PEAKS:
                store(tile.peaks + at, peak)
            else:
                add_term(tile, at, total(found), is_first)


cdef void redo(const Job* job, Tile* tile) noexcept nogil:
    cdef bint is_log = job.operands[C].data == NULL
    cdef bint is_weighted = tile.sides[0].is_weighted or tile.sides[1].is_weighted
    cdef Py_ssize_t block, terms, at
    cdef int turn
    cdef Vec peak, result
    for turn in range(1 + is_log):
        for block in range(ceil_div(job.terms, job.depth)):
            load_terms(job, tile, 0, block * job.depth)
            load_terms(job, tile, 1, block * job.depth)
            terms = min(job.depth, job.terms - block * job.depth)
            if not is_log:
                redo_terms(tile, job.across, WHOLE, True, terms, not block)
            elif is_weighted:
                redo_terms(tile, job.across, SHIFTED if turn else PEAKS, True, terms, not block)
            elif turn:
                redo_terms(tile, job.across, SHIFTED, False, terms, not block)
            else:
                redo_terms(tile, job.across, PEAKS, False, terms, not block)
    for at from 0 <= at < tile.sides[0].count * tile.sides[1].pitch by LANES:
        peak, result = load(tile.peaks + at), sum_at(tile, at)
        if is_log:
            result = select(not_finite(peak), Vec(0.0), peak) + log_of(result)
        store(tile.results + at, select(peak != peak, load(tile.results + at), result))


cdef void find_matrices(const Job* job, Tile* tile, Py_ssize_t group) noexcept nogil:
    """Point the tile at its matrices. A side that they share with the last ones stays packed."""
    cdef Py_ssize_t first = group * LANES if job.across else group, member, rest, dim
    cdef int slot
    cdef char* start
    tile.members = min(job.matrices - first, <Py_ssize_t>LANES) if job.across else 1
    for slot in range(6):
        for member in range(tile.members if job.operands[slot].data != NULL else 0):
            start, rest = job.operands[slot].data, first + member
            for dim in range(job.batch_axes - 1, 0, -1):
                start += rest % job.shape[dim] * job.operands[slot].batch_strides[dim]
                rest //= job.shape[dim]
            start += rest * job.operands[slot].batch_strides[0]
            if slot < C and start != tile.starts[slot][member]:
                tile.sides[slot % 2].first = -1
            tile.starts[slot][member] = start


cdef void multiply_tiles(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch
) noexcept nogil:
    cdef const Job* job = <Job*>data
    cdef Tile tile
    cdef Py_ssize_t down = ceil_div(job.sizes[0], job.tile[0])
    cdef Py_ssize_t tiles = down * ceil_div(job.sizes[1], job.tile[1]), item, first, block, terms
    cdef Side* side
    cdef const Operand* x
    cdef int n, slot
    memset(&tile, 0, sizeof(Tile))
    lay_out(job, &tile, scratch)
    for item in range(start, stop):
        find_matrices(job, &tile, item // tiles)
        for n in range(2):
            side = &tile.sides[n]
            first = (item % tiles // down if n else item % down) * job.tile[n]
            if side.first != first:
                side.first, side.count = first, min(job.tile[n], job.sizes[n] - first)
                side.pitch, side.loaded = pitch_of(job, side.count), -1
                measure(job, &tile, n)
        for block in range(max(ceil_div(job.terms, job.depth), 1)):
            terms = min(job.depth, job.terms - block * job.depth)
            for n in range(2):
                load_terms(job, &tile, n, block * job.depth)
                pack(&tile.sides[n], terms)
            if job.across:
                multiply(&tile, True, terms, not block)
            else:
                multiply(&tile, False, terms, not block)
        for slot in range(C, OUT + 1):
            x = &job.operands[slot]
            if slot == OUT and not finish(job, &tile):
                redo(job, &tile)
            if x.data != NULL:
                move(
                    job, &tile, slot,
                    tile.sides[0].first * x.stride + tile.sides[1].first * x.inner_stride,
                    tile.sides[1].count, x.inner_stride, tile.sides[0].count, x.stride,
                    tile.results if slot == OUT else tile.offsets,
                )


def multiply_exponentials(a, b, u, v, c, cnp.ndarray out, Py_ssize_t terms):
    """Fill `out`, of shape (..., M, N). The others have at least two axes and broadcast to their
    shapes in the formula; u, v and c may be None."""
    cdef Job job
    cdef Tile sizing
    cdef Operand* x
    cdef cnp.ndarray array
    cdef int slot, dim, own, ndim = out.ndim
    cdef Py_ssize_t[2] strides
    cdef Py_ssize_t rows = out.shape[ndim - 2], columns = out.shape[ndim - 1]
    if cnp.PyArray_SIZE(out) == 0:
        return
    job.batch_axes, job.shape, job.terms = ndim - 2, out.shape, terms
    job.matrices = cnp.PyArray_SIZE(out) // (rows * columns)
    job.across = 2 * max(rows, columns) <= LANES and job.matrices >= 2 * max(rows, columns)
    # The lanes go along the side that fills them better.
    cdef bint flips = 2 * rows * whole_vectors(columns) > 3 * columns * whole_vectors(rows)
    flips &= not job.across
    arrays = [b, a, v, u, c, out] if flips else [a, b, u, v, c, out]
    for slot in range(6):
        x, array = &job.operands[slot], readable(arrays[slot])
        arrays[slot], x.data, x.batch_strides[0] = array, <char*>NULL, 0
        if array is None:
            continue
        x.data, x.code = array.data, type_code(array)
        for dim in range(ndim):
            own = dim - ndim + array.ndim
            strides[0] = 0 if own < 0 or array.shape[own] == 1 else array.strides[own]
            if dim < ndim - 2:
                x.batch_strides[dim] = strides[0]
            elif (dim == ndim - 1) == (flips != (slot == B or slot == V)):
                x.stride = strides[0]
            else:
                x.inner_stride = strides[0]
    job.sizes[<int>flips], job.sizes[1 - flips] = rows, columns
    job.depth = even_step(terms, DEPTH if job.across else KEPT_DEPTH)
    for dim in range(2):
        job.tile[dim] = min(whole_vectors(even_step(job.sizes[dim], TILE)), job.sizes[dim])
    cdef Py_ssize_t work = (rows + columns) * terms + rows * columns * (2 + terms // 16)
    run(
        multiply_tiles, &job,
        ceil_div(job.matrices, LANES if job.across else 1)
        * ceil_div(job.sizes[0], job.tile[0]) * ceil_div(job.sizes[1], job.tile[1]),
        job.matrices * work * sizeof(real) * (3 if job.across else 1),
        lay_out(&job, &sizing, NULL),
    )


include "flows.pxi"
