"""Tell whether variables, collections and arrays are as they were. `jit` asks on every call."""

cimport numpy as cnp
from libc.string cimport memcmp

cnp.import_array()

cdef enum:
    COMPARED_BYTES = 131072  # at a time, of an array with gaps

cdef object missing = object()
MISSING = missing


cpdef object look_up(holder, name):
    """Return an entry of a namespace, or an attribute of anything else."""
    if type(holder) is dict:
        return (<dict>holder).get(name, missing)
    try:
        return getattr(holder, name, missing)
    except ValueError:  # of an empty cell
        return missing


cpdef bint same_items(collection, tuple items) except -1:
    cdef Py_ssize_t i = 0
    if len(collection) != len(items):
        return False
    for item in collection:
        if i == len(items) or item is not items[i]:
            return False
        i += 1
    return True


cpdef bint same_bits(cnp.ndarray a, cnp.ndarray b) except -1:
    cdef Py_ssize_t i, step
    if not (cnp.PyArray_SAMESHAPE(a, b) and cnp.PyArray_EquivArrTypes(a, b)):
        return False
    if cnp.PyArray_FLAGS(a) & cnp.PyArray_FLAGS(b) & (
        cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_F_CONTIGUOUS
    ):
        return memcmp(a.data, b.data, cnp.PyArray_NBYTES(a)) == 0
    step = max(COMPARED_BYTES * a.shape[0] // cnp.PyArray_NBYTES(a), 1)
    for i in range(0, a.shape[0], step):
        if a[i : i + step].tobytes() != b[i : i + step].tobytes():
            return False
    return True


cdef class State:
    """What was seen: (holder, name, value), (collection, items), (array, copy), (table, copy)."""

    cdef readonly list bindings, collections, arrays, tables

    def __init__(self):
        self.bindings, self.collections, self.arrays, self.tables = [], [], [], []

    def holds(self):
        """Tell whether all of it is still so."""
        cdef tuple seen
        for seen in self.bindings:
            if look_up(seen[0], seen[1]) is not seen[2]:
                return False
        for seen in self.collections:
            if not same_items(seen[0], seen[1]):
                return False
        for seen in self.arrays:
            if not same_bits(seen[0], seen[1]):
                return False
        for seen in self.tables:
            if not seen[0].equals(seen[1]):
                return False
        return True
