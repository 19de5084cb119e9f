# Sums and maxima over the paths of a chain. Only the float64 build has them, for every dtype: its
# range keeps most steps plain, and its digits last for any number of steps.

cimport numpy as cnp
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t, uint16_t
from libc.string cimport memcpy, memset

from xentops.runtime.threads cimport CACHE_LINE, Workspace, borrow, give_back, run
from xentops.kernels.simd.arithmetic cimport all_lanes, and_bits, lesser, magnitude
from xentops.kernels.simd.arrays cimport readable
from xentops.kernels.simd.dtypes cimport type_code, widen
from xentops.kernels.simd.logarithms cimport log_of
from xentops.kernels.simd.math cimport (
    add_ln2_times, exponent_bias, integer_unit, not_finite, rounding_error, strong_product, vexp,
)
from xentops.kernels.simd.sums cimport Sum, sum_of, total
from xentops.kernels.simd.vec cimport (
    FRACTION_BITS, LANES, Mask, Vec, add_bits, ceil_div, copy_reals, integer_lanes, lane_int,
    lane_numbers, larger, load, load_first, permute, real, select, shift_bits, store,
    subtract_bits, sum_each, transpose_exactly, whole_vectors,
)

cdef extern from "stdlib.h" nogil:
    void* aligned_alloc(size_t alignment, size_t size)
    void release "free" (void*)

cnp.import_array()

include "chain_lines.pxi"

cdef enum:
    MOST_ACROSS = 28  # states, beyond which the pairs of a whole group leave the cache
    BLOCK_VALUES = 2048
    LEAST_BLOCK = 128  # steps, so that short sequences need no second forward pass
    MOST_PARTS = 64
    MOST_BORROWED = 8 << 20  # bytes; borrowed memory is kept after the call

cdef enum Result:
    SCORE, MESSAGES, MARGINALS, PATH

cdef struct Job:
    Model model
    Result result
    Py_ssize_t sequences
    Py_ssize_t steps
    Py_ssize_t members  # of a group
    Py_ssize_t block  # steps
    Py_ssize_t parts  # runs of groups, each with its own sum of pairs
    const char* emissions
    int code
    int batch_axes
    const cnp.npy_intp* shape
    const cnp.npy_intp* strides
    const real* initial
    Py_ssize_t initial_pitch
    const int64_t* lengths
    const real* upstream
    const real* following
    Py_ssize_t itemsize  # of the next three
    char* scores
    char* states
    char* pairs
    real* leaving
    real* part_pairs
    size_t scratch_bytes
    bint is_out_of_memory

include "chain_groups.pxi"
include "chain_sums.pxi"
include "chain_paths.pxi"


cdef void walk_parts(void* data, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef char* own = <char*>NULL
    cdef Group g
    cdef Py_ssize_t groups = ceil_div(job.sequences, job.members), count = job.model.count
    cdef Py_ssize_t line = line_size(&job.model), part, number, i, j, lane
    cdef real found
    if job.scratch_bytes > MOST_BORROWED:
        own = scratch = <char*>aligned_alloc(CACHE_LINE, job.scratch_bytes)
        if own == NULL:
            job.is_out_of_memory = True
            return
    lay_out(job, &g, scratch)
    for part in range(start, stop):
        if job.upstream != NULL:
            memset(g.totals, 0, count * line * sizeof(real))
        for number in range(groups * part // job.parts, groups * (part + 1) // job.parts):
            start_group(job, &g, number)
            if job.result == PATH:
                best_paths(job, &g)
            else:
                sum_paths(job, &g)
        for i in range(count if job.upstream != NULL else 0):
            for j in range(count):
                found = 0
                for lane in range(job.members):
                    found += g.totals[i * line + j * job.members + lane]
                job.part_pairs[(part * count + i) * count + j] = found
    release(own)


cdef size_t lay_out_shared(Job* job, char* memory) noexcept nogil:
    cdef char* free = memory
    cdef Model* m = &job.model
    cdef Py_ssize_t square = m.count * m.pitch
    m.shifts, m.caps = take(&free, m.pitch), take(&free, m.pitch)
    m.forward.values, m.backward.values = take(&free, square), take(&free, square)
    m.mantissas, m.powers = take(&free, square), take(&free, square)
    m.forward.first, m.forward.stop = <int*>take(&free, m.width), <int*>take(&free, m.width)
    m.backward.first, m.backward.stop = <int*>take(&free, m.width), <int*>take(&free, m.width)
    job.part_pairs = take(&free, job.parts * square if job.upstream != NULL else 0)
    return free - memory


cdef inline char* data_of(cnp.ndarray array) noexcept:
    return <char*>NULL if array is None else array.data


cdef inline cnp.ndarray packed_as(array, int code):
    flags = cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_FORCECAST
    return None if array is None else cnp.PyArray_FROM_OTF(array, code, flags)


def walk_chains(
    cnp.ndarray emissions, cnp.ndarray transitions, cnp.ndarray initial, cnp.ndarray lengths,
    cnp.ndarray upstream, cnp.ndarray following, cnp.ndarray scores, cnp.ndarray states,
    cnp.ndarray pairs, cnp.ndarray leaving,
):
    """Fill `scores`, and the other results that are not None; all are in C order.

    `states` receives paths if it holds integers, marginals if there are `pairs`, or else the
    forward messages up to their sequence's length. `upstream` weighs the marginals, and has `pairs`
    summed over the sequences.

    A sequence whose length exceeds T goes on in another call, whose `initial` is this one's
    `leaving`, and whose first `states` are this one's `following`. The scores add up.
    """
    if sizeof(real) != 8:
        raise NotImplementedError
    cdef Job job
    cdef Group sizing
    cdef Py_ssize_t i, part, work, borrowed, count = transitions.shape[0], area = count * count
    emissions, transitions = readable(emissions), readable(transitions)
    initial, lengths = packed_as(initial, cnp.NPY_FLOAT64), packed_as(lengths, cnp.NPY_INT64)
    upstream = packed_as(upstream, cnp.NPY_FLOAT64)
    following = packed_as(following, cnp.NPY_FLOAT64)
    job.emissions, job.code = emissions.data, type_code(emissions)
    job.batch_axes, job.shape, job.strides = emissions.ndim - 2, emissions.shape, emissions.strides
    job.sequences, job.steps = cnp.PyArray_SIZE(scores), job.shape[job.batch_axes]
    job.initial, job.lengths = <real*>data_of(initial), <int64_t*>data_of(lengths)
    job.initial_pitch = count if initial is not None and initial.ndim > 1 else 0
    job.upstream, job.following = <real*>data_of(upstream), <real*>data_of(following)
    job.scores, job.states, job.pairs = scores.data, data_of(states), data_of(pairs)
    job.leaving, job.itemsize = <real*>data_of(leaving), cnp.PyArray_ITEMSIZE(scores)
    job.result = SCORE if states is None else MESSAGES if pairs is None else MARGINALS
    if states is not None and cnp.PyArray_ISINTEGER(states):
        job.result = PATH

    cdef Model* model = &job.model
    model.count, model.pitch = count, whole_vectors(count)
    if count <= MOST_ACROSS and job.sequences >= min(count, <Py_ssize_t>LANES) + 1:
        model.layout, model.width, job.members = ACROSS, count, LANES
    else:
        model.width, job.members = model.pitch // LANES, 1
        model.layout = SINGLE if model.width == 1 else ALONG
    job.block = max(BLOCK_VALUES // line_size(model), <Py_ssize_t>LEAST_BLOCK)
    job.block = max(min(job.block, job.steps), 1)
    job.parts = ceil_div(job.sequences, job.members)
    if upstream is not None:  # the partial sums stay well below the emissions' size
        part = max(job.sequences * job.steps // (8 * count) & -2, 2)
        job.parts = min(job.parts, part, <Py_ssize_t>MOST_PARTS)

    cdef Workspace space = borrow(lay_out_shared(&job, NULL))
    try:
        lay_out_shared(&job, space.start)
        for i in range(count):
            widen(
                transitions.data + i * transitions.strides[0], type_code(transitions),
                transitions.strides[1], model.forward.values + i * model.pitch, count,
            )
        run(prepare_tables, &job, 1, 0, 0)
        work = job.sequences * job.steps * count * (32 + count) // (2 if states is None else 1)
        job.scratch_bytes, job.is_out_of_memory = lay_out(&job, &sizing, NULL), False
        borrowed = job.scratch_bytes if job.scratch_bytes <= MOST_BORROWED else 0
        run(walk_parts, &job, job.parts, work, borrowed)
        if job.is_out_of_memory:
            raise MemoryError(f"cannot allocate {job.scratch_bytes} bytes of workspace")
        if upstream is not None:
            if job.parts == 0:
                memset(job.pairs, 0, area * job.itemsize)
                return
            for part in range(1, job.parts):
                for i in range(area):
                    job.part_pairs[i] += job.part_pairs[part * area + i]
            write_values(&job, job.part_pairs, job.pairs, 0, area)
    finally:
        if space.size > MOST_BORROWED:
            release(space.memory)
        else:
            give_back(space)


cdef void prepare_tables(
    void* data, Py_ssize_t _start, Py_ssize_t _stop, char* _scratch
) noexcept nogil:
    """A task, so that it runs in the kernels' floating-point mode."""
    cdef Job* job = <Job*>data
    fill_tables(&job.model, job.result == PATH, job.result == MARGINALS)
