cdef enum:
    CACHE_LINE = 64

# Does the items [start, stop) of a job. `scratch` is this thread's alone and 64-byte aligned.
ctypedef void (*Task)(void* job, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil

cdef struct Workspace:
    char* start
    char* memory
    size_t size

cdef Workspace borrow(size_t size) except *
cdef void give_back(Workspace space) noexcept
cdef int threads_for(Py_ssize_t work) noexcept
cdef int run(
    Task task, void* job, Py_ssize_t items, Py_ssize_t work, size_t scratch_bytes
) except -1

cdef extern from "sanitizer.h" nogil:
    enum: SANITIZED
    void fence(void* start, size_t bytes)  # until the memory is freed


cdef inline bint divides_well(Py_ssize_t items, int threads) noexcept nogil:
    """Tell whether items of equal cost keep the threads about equally busy."""
    return items % threads == 0 or items >= 4 * threads
