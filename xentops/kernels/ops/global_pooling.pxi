# Pooling with one window over each whole plane, on packed images of small planes. Such a result
# has no row to run vectors along, so LANES planes are folded at a time and then transposed.

cdef enum:
    MAX_GLOBAL_PIXELS = 1024  # larger planes need the general pass's compensated sums

cdef struct GlobalJob:
    Folding kind
    Py_ssize_t planes
    Py_ssize_t pixels
    real* images
    real* pooled
    int64_t* indices


cdef inline Vec fold_plane(Folding kind, const real* plane, Py_ssize_t pixels) noexcept nogil:
    cdef Py_ssize_t at, last = (pixels - 1) & -LANES
    cdef Vec folded = load_first(plane + last, pixels - last, Vec(0 if is_sum(kind) else -INFINITY))
    for at from 0 <= at < last by LANES:
        folded = folded + load(plane + at) if is_sum(kind) else max_or_nan(load(plane + at), folded)
    return folded


cdef inline Vec rank_maxima(const real* plane, Py_ssize_t pixels, real best) noexcept nogil:
    """Return lanes whose maximum is minus the first place of `best`, or the last place of NaN."""
    cdef Vec value, place, ranks = Vec(-INFINITY)
    cdef Py_ssize_t at
    for at from 0 <= at < pixels by LANES:
        value = load_first(plane + at, min(pixels - at, <Py_ssize_t>LANES), Vec(-INFINITY))
        place = lane_numbers() + <double>at
        ranks = select(value == Vec(best), larger(-place, ranks), ranks)
        ranks = select(value != value, place, ranks)
    return ranks


cdef inline void fold_planes(
    Folding kind, const GlobalJob* job, Py_ssize_t first, Py_ssize_t n
) noexcept nogil:
    cdef Vec[LANES] folded, nans
    cdef Vec nan, best
    cdef Py_ssize_t i, pixels = job.pixels
    cdef const real* planes = job.images + first * pixels
    for i in range(LANES):
        folded[i] = fold_plane(kind, planes + min(i, n - 1) * pixels, pixels)
        nans[i] = select(folded[i] != folded[i], folded[i], Vec(0.0))
    if is_sum(kind):
        store_some(job.pooled + first, n, sum_each(folded) / Vec(pixels))
        return
    nan = sum_each(nans)
    store_some(job.pooled + first, n, select(nan != nan, nan, max_each(folded)))
    if job.indices != NULL:
        for i in range(n):
            folded[i] = rank_maxima(planes + i * pixels, pixels, job.pooled[first + i])
        best = max_each(folded)
        for i in range(n):
            job.indices[first + i] = <int32_t>fabs((<real*>&best)[i])


cdef inline void share_planes(const GlobalJob* job, Py_ssize_t first, Py_ssize_t n) noexcept nogil:
    cdef Vec shares = load_some(job.pooled + first, n) / Vec(job.pixels), share
    cdef Py_ssize_t i, at, pixels = job.pixels, last = (pixels - 1) & -LANES
    cdef real* plane = job.images + first * pixels
    for i in range(n):
        share = Vec((<real*>&shares)[i])
        for at from 0 <= at < last by LANES:
            store(plane + at, share)
        if pixels >= LANES:
            store(plane + pixels - LANES, share)
        else:
            store_first(plane, pixels, share)
        plane += pixels


cdef void pool_whole_planes(
    void* data, Py_ssize_t start, Py_ssize_t stop, char* _scratch
) noexcept nogil:
    cdef GlobalJob* job = <GlobalJob*>data
    cdef Py_ssize_t item, n
    keep_subnormals()
    for item in range(start, stop):
        n = min(job.planes - item * LANES, <Py_ssize_t>LANES)
        if job.kind == FOLD_SHARES:
            share_planes(job, item * LANES, n)
        elif job.kind == FOLD_MEAN:
            fold_planes(FOLD_MEAN, job, item * LANES, n)
        else:
            fold_planes(FOLD_MAX, job, item * LANES, n)


cdef inline bint covers_axis(const Slide* slide) noexcept:
    return slide.kernel == slide.size and slide.padding == 0


cdef bint run_global_pooling(
    Folding kind, cnp.ndarray source, cnp.ndarray result, cnp.ndarray indices, const Slide* down,
    const Slide* across,
) except -1:
    """Do the job and return True, if it is of this kind."""
    cdef GlobalJob job
    if not (
        covers_axis(down) and covers_axis(across) and down.size * across.size <= MAX_GLOBAL_PIXELS
        and cnp.PyArray_IS_C_CONTIGUOUS(source) and type_code(source) == native_type()
    ):
        return False
    job.kind, job.pixels = kind, down.size * across.size
    job.planes = source.shape[0] * source.shape[1]
    job.images, job.pooled = <real*>source.data, <real*>result.data
    if kind == FOLD_SHARES:
        job.images, job.pooled = job.pooled, job.images
    job.indices = <int64_t*>NULL if indices is None else <int64_t*>indices.data
    run(
        pool_whole_planes, &job, ceil_div(job.planes, LANES),
        job.planes * job.pixels * sizeof(real) // 4, 0,
    )
    return True
