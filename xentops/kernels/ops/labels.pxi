# One pass over the rows, before any logits are touched: check their labels and weigh them.

cdef enum:
    LABELS_PER_ITEM = 2048

cdef enum Reduction:  # in the order of xentops.ops.loss.rules.REDUCTIONS
    NOT_REDUCED
    SUMMED
    MEAN
    MEAN_NONZERO

cdef struct LabelScan:
    const int64_t* labels  # NULL for dense ones
    Py_ssize_t n
    uint64_t classes
    bint ignoring
    int64_t ignore_index
    const double* weights  # or NULL
    const char* class_weight  # or NULL
    Py_ssize_t class_stride
    int class_code
    # One result per item, so that their sums do not depend on the threads.
    double* invalid
    double* counted
    double* weight


cdef void weigh_rows(LabelScan scan, Py_ssize_t item, Py_ssize_t n) noexcept nogil:
    cdef double weights[LABELS_PER_ITEM]
    cdef Py_ssize_t i, first = item * LABELS_PER_ITEM, counted = 0
    cdef const char* entry
    for i in range(n):
        weights[i] = 1.0 if scan.weights == NULL else scan.weights[first + i]
    if scan.ignoring:
        for i in range(n):
            weights[i] = 0.0 if scan.labels[first + i] == scan.ignore_index else weights[i]
    if scan.class_weight != NULL:
        for i in range(n):
            if weights[i] != 0:
                entry = scan.class_weight + scan.labels[first + i] * scan.class_stride
                weights[i] *= read_one(entry, scan.class_code)
    for i in range(n):
        counted += weights[i] != 0
    scan.counted[item], scan.weight[item] = counted, pairwise_sum(weights, n)


cdef void scan_items(void* data, Py_ssize_t start, Py_ssize_t stop, char* _scratch) noexcept nogil:
    cdef LabelScan scan = (<LabelScan*>data)[0]
    cdef Py_ssize_t item, i, first, last
    cdef int64_t outside, ignored
    for item in range(start, stop):
        first, last = item * LABELS_PER_ITEM, min((item + 1) * LABELS_PER_ITEM, scan.n)
        outside = ignored = 0
        if scan.labels != NULL:
            for i in range(first, last):
                outside += <uint64_t>scan.labels[i] >= scan.classes
                ignored += scan.labels[i] == scan.ignore_index
        ignored *= scan.ignoring
        scan.invalid[item] = outside - ignored * (<uint64_t>scan.ignore_index >= scan.classes)
        scan.counted[item] = scan.weight[item] = last - first - ignored
        if scan.invalid[item] == 0 and (scan.weights != NULL or scan.class_weight != NULL):
            weigh_rows(scan, item, last - first)


cpdef object loss_divisor(
    cnp.ndarray labels, cnp.ndarray weights, cnp.ndarray class_weight, tuple counting
):
    """Return what a reduction divides the rows' losses by, or None if a label is out of range.

    `counting` is (rows, classes, ignore_index, Reduction). Takes int64 labels, or None for dense
    ones; a float64 weight per row; and with labels, one weight per class.
    """
    cdef LabelScan scan
    cdef int reduction
    scan.n, scan.classes, ignore_index, reduction = counting
    if reduction < MEAN:
        weights = class_weight = None
    if labels is None and weights is None:
        return 1.0 if reduction < MEAN else <double>scan.n
    labels, weights, class_weight = packed(labels), packed(weights), readable(class_weight)
    scan.labels = <int64_t*>NULL if labels is None else <int64_t*>labels.data
    scan.ignoring = ignore_index is not None
    scan.ignore_index = ignore_index if scan.ignoring else 0
    scan.weights = <double*>NULL if weights is None else <double*>weights.data
    scan.class_weight = NULL
    if class_weight is not None:
        scan.class_weight, scan.class_code = class_weight.data, type_code(class_weight)
        scan.class_stride = class_weight.strides[0]
    cdef Py_ssize_t items = ceil_div(scan.n, LABELS_PER_ITEM)
    scan.invalid = new_doubles(3 * items)
    scan.counted, scan.weight = scan.invalid + items, scan.invalid + 2 * items
    try:
        run(scan_items, &scan, items, 2 * scan.n, 0)
        if pairwise_sum(scan.invalid, items) != 0:
            return None
        if reduction < MEAN:
            return 1.0
        return pairwise_sum(scan.weight if reduction == MEAN else scan.counted, items)
    finally:
        free(scan.invalid)
