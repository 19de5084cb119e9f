"""Share a kernel's work between threads. The only module that uses OpenMP.

Callers state their work in bytes of input, for a kernel about as costly as an exp per value.
The counters below are guarded by the GIL.
"""

from cython.parallel cimport prange, threadid
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "cpu.h" nogil:
    enum: HAS_OPENMP
    bint cpu_has_avx2()
    bint cpu_has_avx512()
    int current_cpu()
    void leave_cpu(int)
    bint save_affinity()
    void restore_affinity()
    int omp_get_max_threads()
    int usable_cpus()
    void omp_set_num_threads(int)
    int team_size  # of the calling thread's OpenMP team

cdef extern from "float_mode.h" nogil:
    unsigned enter_kernel_mode()
    void restore_mode(unsigned)

cdef extern from "pthread.h" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t*, const void* attributes, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void** result)

cdef enum:
    WORK_PER_THREAD = 98304  # less does not pay for using a thread or releasing the GIL
    WAKING_WORK = 1572864  # less does not pay for waking threads that have gone to sleep
    SPIN_NANOSECONDS = 40000  # about how long idle threads stay awake; see openmp.py
    MOST_IDLE = 8  # threads that a call may disturb for each one that it uses
    SPARES = 2  # a call borrows the threads' scratch, and perhaps memory that they share

has_openmp = bool(HAS_OPENMP)

cdef int openmp_default = omp_get_max_threads()
cdef int thread_count = 1
cdef bint follow_affinity = False
cdef int busy_threads = 0
cdef bint team_started = False
cdef bint team_lost = False
# The work of the latest calls that followed each other closely, and when the last one ended.
cdef Py_ssize_t streak_work = 0
cdef int64_t streak_end = 0
cdef Workspace[SPARES] spares


def cpu_targets():
    """Name the targets that this CPU can run, best first."""
    return ["avx512"] * cpu_has_avx512() + ["avx2"] * cpu_has_avx2() + ["baseline"]


def set_count(int count, bint is_default):
    global thread_count, follow_affinity
    thread_count, follow_affinity = count, is_default


cpdef int get_count() noexcept:
    cdef int count = thread_count
    cdef int limit = omp_get_max_threads()
    if team_lost or not HAS_OPENMP:
        return 1
    if limit != openmp_default:  # changed by threadpoolctl
        count = min(count, limit)
    return min(count, usable_cpus()) if follow_affinity and count > 1 else count


def limit_calling_thread(int limit):
    """Limit the kernels that this Python thread calls, and return its limit so far."""
    before = omp_get_max_threads()
    omp_set_num_threads(limit)
    return before


def after_fork():
    """A child that inherits a team, but not its threads, would wait for them forever."""
    global team_lost, busy_threads
    team_lost, busy_threads = team_started, 0


cdef inline int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


cdef int threads_for(Py_ssize_t work) noexcept:
    """Threads worth using now; calls from other Python threads keep the ones they have."""
    global streak_work
    if work < 2 * WORK_PER_THREAD:
        return 1
    if now() - streak_end > SPIN_NANOSECONDS:
        streak_work = 0
    if streak_work + work < WAKING_WORK or work // WORK_PER_THREAD * MOST_IDLE < team_size:
        return 1
    return max(1, min(work // WORK_PER_THREAD, get_count() - busy_threads))


cdef void* do_nothing(void* _argument) noexcept nogil:
    return NULL


cdef bint can_start(int threads) noexcept nogil:
    """Try it out, since OpenMP ends the process when a memory or process limit refuses a thread."""
    cdef pthread_t thread
    if threads <= 0:
        return True
    if pthread_create(&thread, NULL, do_nothing, NULL):
        return False
    cdef bint others = can_start(threads - 1)
    pthread_join(thread, NULL)
    return others


cdef int team_for(int shares) noexcept:
    """Return the size of the team to use. It does not shrink to fit a smaller call, because OpenMP
    would end the other threads and start them again for the next large one."""
    global team_size
    if shares <= 1 or not can_start(shares - team_size):
        return min(shares, team_size)
    team_size = max(shares, min(team_size, get_count()))
    return team_size


cdef inline char* aligned(char* memory) noexcept nogil:
    return memory + (-<size_t>memory) % CACHE_LINE


cdef Workspace borrow(size_t size) except *:
    """Return memory for one call, aligned to a cache line; pass it to `give_back`."""
    cdef Workspace space
    cdef int slot
    for slot in range(SPARES):
        if spares[slot].memory != NULL and spares[slot].size >= size:
            space = spares[slot]
            spares[slot].memory, spares[slot].size = <char*>NULL, 0
            return space
    space.memory, space.size = <char*>malloc(size + CACHE_LINE), size
    if space.memory == NULL:
        raise MemoryError(f"cannot allocate {size} bytes of workspace")
    space.start = aligned(space.memory)
    return space


cdef void give_back(Workspace space) noexcept:
    """Keep the largest workspaces. Freed beside a result, they make glibc return both to the
    system, and the next call then spends several times its own cost on page faults."""
    cdef int slot
    for slot in range(SPARES - 1, -1, -1):
        if space.size > spares[slot].size and not SANITIZED:
            space, spares[slot] = spares[slot], space
    free(space.memory)


cdef void run_share(
    Task task, void* job, Py_ssize_t items, int share, int shares, char* scratch
) noexcept nogil:
    cdef unsigned mode = enter_kernel_mode()
    task(job, items * share // shares, items * (share + 1) // shares, scratch)
    restore_mode(mode)


cdef int run(
    Task task, void* job, Py_ssize_t items, Py_ssize_t work, size_t scratch_bytes
) except -1:
    """Run `task` over range(items), in one contiguous share per thread."""
    global busy_threads, team_started, streak_work, streak_end
    if items == 0:
        return 0
    if work < 2 * WORK_PER_THREAD and spares[SPARES - 1].size > scratch_bytes:
        # The GIL is kept, so nobody can borrow the spare meanwhile.
        run_share(task, job, items, 0, 1, spares[SPARES - 1].start)
        return 0

    cdef int share, shares = min(threads_for(work), items)
    cdef size_t spacing = scratch_bytes + 2 * CACHE_LINE
    cdef Workspace space = borrow(shares * spacing)
    cdef char* scratch = space.start
    for share in range(shares):
        fence(aligned(scratch + share * spacing) + scratch_bytes, CACHE_LINE)
    # Under OMP_PROC_BIND, OpenMP binds a thread for good when it starts its first team.
    cdef bint may_be_bound = shares > 1 and team_size == 1 and save_affinity()
    cdef int caller = current_cpu(), team = team_for(shares)
    shares = min(shares, team)
    busy_threads += shares
    team_started |= shares > 1
    with nogil:
        if shares == 1:
            run_share(task, job, items, 0, 1, scratch)
        else:
            for share in prange(shares, num_threads=team, schedule="static", chunksize=1):
                if threadid():
                    leave_cpu(caller)
                run_share(task, job, items, share, shares, aligned(scratch + share * spacing))
    if may_be_bound:
        restore_affinity()
    busy_threads -= shares
    streak_work, streak_end = min(streak_work + work, <Py_ssize_t>WAKING_WORK), now()
    give_back(space)
    return 0
