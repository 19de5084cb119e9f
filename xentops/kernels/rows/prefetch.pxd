# Fetch the memory that the next steps need while the arithmetic of this one runs.

from xentops.kernels.rows.tiles cimport Stream, Work
from xentops.kernels.simd.vec cimport prefetch
from xentops.runtime.threads cimport CACHE_LINE

cdef void aim_streams(Work* work, bint measuring) noexcept nogil


cdef inline const char* line_start(const char* address) noexcept nogil:
    return <const char*>(<size_t>address & -<size_t>CACHE_LINE)


cdef inline void fetch_for(Work* work, Py_ssize_t vectors) noexcept nogil:
    """Advance each stream by the share of that many vectors. A burst of a fixed number of
    prefetches would be less code to run, but gets a fifth less from memory."""
    cdef Stream* stream = work.streams
    cdef const char* at
    cdef const char* goal
    while stream != work.streams + work.n_streams:
        at, goal = stream.at, stream.goal + stream.pace * vectors
        while at < min(goal, stream.end):
            prefetch(at)
            at += CACHE_LINE
        if at >= stream.end:
            goal += stream.gap - stream.run
            stream.end += stream.gap
            at = line_start(stream.end - stream.run)
        stream.at, stream.goal = at, goal
        stream += 1
