# A flow carries values along a chain: y[t + 1] = (y[t] + x[t]) @ exp(p[t][:, None] + a + q[t]).
cdef struct Flow:
    const real* x
    const real* p
    const real* q
    const real* a
    real* y
    Py_ssize_t steps
    Py_ssize_t count
    bint reverse


cdef void carry(void* data, Py_ssize_t start, Py_ssize_t stop, char* _scratch) noexcept nogil:
    cdef const Flow* job = <Flow*>data
    cdef Py_ssize_t count = job.count, sequence, t, here, there, link, i, j, n
    cdef Vec found, q, weight, sent
    for sequence in range(start, stop):
        here = (sequence * job.steps + (job.steps - 1) * job.reverse) * count
        memset(job.y + here, 0, count * sizeof(real))
        for t in range(job.steps - 1):
            there = here - count if job.reverse else here + count
            link = min(here, there) - sequence * count
            for j from 0 <= j < count by LANES:
                n = min(count - j, <Py_ssize_t>LANES)
                found, q = Vec(0.0), load_some(job.q + link + j, n)
                for i in range(count):
                    weight = load_first(job.a + i * count + j, n, Vec(-INFINITY))
                    if not all_lanes(weight == -INFINITY):
                        weight = exp_of_three(Vec(job.p[link + i]), weight, q)
                        sent = Vec(job.y[here + i] + job.x[here + i])
                        found = found + strong_product(weight, sent)
                store_some(job.y + there + j, n, found)
            here = there


def carry_along(
    cnp.ndarray x, cnp.ndarray p, cnp.ndarray a, cnp.ndarray q, cnp.ndarray y, bint reverse
):
    """Fill y, of x's shape (..., T, K); p and q have T - 1 steps. All hold `real` in C order."""
    cdef Flow job
    cdef Py_ssize_t size = cnp.PyArray_SIZE(y)
    job.x, job.p, job.a = <real*>x.data, <real*>p.data, <real*>a.data
    job.q, job.y, job.reverse = <real*>q.data, <real*>y.data, reverse
    job.steps, job.count = y.shape[y.ndim - 2], y.shape[y.ndim - 1]
    if size:
        run(carry, &job, size // (job.steps * job.count), size * job.count * sizeof(real), 0)
