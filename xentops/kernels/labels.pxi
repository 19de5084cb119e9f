# One pass over index labels, before any logits are touched: check them and weigh the rows.

cdef enum:
    LABELS_PER_ITEM = 4096

cdef struct LabelScan:
    const int64_t* labels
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


cdef inline double weigh_rows(
    LabelScan* scan, Py_ssize_t start, Py_ssize_t stop, double* counted
) noexcept nogil:
    cdef double weight, subtotal = 0
    cdef Py_ssize_t row
    cdef int64_t label
    for row in range(start, stop):
        label = scan.labels[row]
        weight = 1.0 if scan.weights == NULL else scan.weights[row]
        if scan.ignoring and label == scan.ignore_index:
            weight = 0
        elif scan.class_weight != NULL and weight != 0:
            weight *= read_one(scan.class_weight + label * scan.class_stride, scan.class_code)
        subtotal += weight
        counted[0] += weight != 0
    return subtotal


cdef void scan_items(void* data, Py_ssize_t start, Py_ssize_t stop, char* _scratch) noexcept nogil:
    cdef LabelScan scan = (<LabelScan*>data)[0]
    cdef double subtotals[LABELS_PER_ITEM >> 3]
    cdef Py_ssize_t item, i, first, last
    cdef int64_t outside, ignored
    cdef double counted
    for item in range(start, stop):
        first, last = item * LABELS_PER_ITEM, min((item + 1) * LABELS_PER_ITEM, scan.n)
        outside = ignored = 0
        for i in range(first, last):
            outside += <uint64_t>scan.labels[i] >= scan.classes
            ignored += scan.labels[i] == scan.ignore_index
        ignored *= scan.ignoring
        scan.invalid[item] = outside - ignored * (<uint64_t>scan.ignore_index >= scan.classes)
        scan.counted[item] = scan.weight[item] = last - first - ignored
        if scan.invalid[item] == 0 and (scan.weights != NULL or scan.class_weight != NULL):
            counted = 0
            for i in range(ceil_div(last - first, 8)):
                subtotals[i] = weigh_rows(
                    &scan, first + 8 * i, min(first + 8 * i + 8, last), &counted
                )
            scan.counted[item] = counted
            scan.weight[item] = pairwise_sum(subtotals, ceil_div(last - first, 8))


cdef inline cnp.ndarray packed(cnp.ndarray array):
    if array is None or cnp.PyArray_ISCARRAY_RO(array):
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def scan_labels(
    cnp.ndarray labels, cnp.ndarray weights, cnp.ndarray class_weight, uint64_t classes,
    ignore_index,
):
    """Return the rows' total weight and the number with any, or None if a label is out of range.

    Takes int64 labels, float64 weights of the same shape, and one weight per class.
    """
    cdef LabelScan scan
    labels, weights, class_weight = packed(labels), packed(weights), readable(class_weight)
    scan.labels, scan.n, scan.classes = <int64_t*>labels.data, cnp.PyArray_SIZE(labels), classes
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
        run(scan_items, &scan, items, scan.n, 0)
        if pairwise_sum(scan.invalid, items) != 0:
            return None
        return pairwise_sum(scan.weight, items), pairwise_sum(scan.counted, items)
    finally:
        free(scan.invalid)


cdef double* new_doubles(Py_ssize_t n) except NULL:
    cdef double* memory = <double*>malloc((n + 1) * sizeof(double))
    if memory == NULL:
        raise MemoryError(f"cannot allocate {n} partial sums")
    return memory
