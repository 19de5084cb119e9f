"""The one cache of bound ops, and the way from a call on plain arrays to its entry there."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t
from libc.string cimport memcpy

cnp.import_array()

cdef enum:
    MOST_WORDS = 256
    MOST_BINDINGS = 4096

cdef enum Tag:
    NOTHING, BOOL, INT, FLOAT, TEXT, TUPLE, ARRAY, OBJECT

cdef struct Key:
    int64_t[MOST_WORDS] words
    Py_ssize_t count  # beyond MOST_WORDS, the key is too long to keep

cdef dict bindings = {}
cdef int64_t ops_made = 0


cdef inline void put(Key* key, int64_t word) noexcept:
    if key.count < MOST_WORDS:
        key.words[key.count] = word
    key.count += 1


cdef bint put_value(Key* key, value, list objects) except -1:
    """Spell a value out, so that 1, 1.0 and True differ. Any other goes to `objects`, if given."""
    cdef int64_t word
    cdef Py_ssize_t i, length
    cdef int overflow = 0
    cdef double number
    cdef const char* text
    if value is None or type(value) is bool:
        put(key, NOTHING if value is None else BOOL + 256 * (value is True))
        return True
    if type(value) is int:
        word = PyLong_AsLongLongAndOverflow(value, &overflow)
        if not overflow and -(1LL << 54) < word < 1LL << 54:
            put(key, INT + 256 * word)
            return True
    elif type(value) is float:
        number = value
        memcpy(&word, &number, sizeof(word))
        put(key, FLOAT)
        put(key, word)
        return True
    elif type(value) is str and (<str>value).isascii():
        text = PyUnicode_AsUTF8AndSize(value, &length)
        put(key, TEXT + 256 * length)
        for i in range(0, length, 8):
            word = 0
            memcpy(&word, text + i, min(8, length - i))
            put(key, word)
        return True
    elif isinstance(value, tuple):
        put(key, TUPLE + 256 * len(value))
        for item in value:
            if not put_value(key, item, objects):
                return False
        return True
    if objects is not None:
        put(key, OBJECT)
        objects.append(value)
    return objects is not None


cdef inline bytes packed(Key* key):
    return (<char*>key.words)[: key.count * sizeof(int64_t)] if key.count <= MOST_WORDS else None


cdef class Signatures:
    """The base of `Op`. It finds what the op was bound to for some shapes, dtypes and params."""

    cdef int64_t number
    cdef public bint takes_scalars

    def __cinit__(self):
        global ops_made
        ops_made += 1
        self.number = ops_made

    cpdef bytes call_key(self, tuple inputs, tuple options):
        """Return the key of a user's call, or None if its arguments need converting."""
        cdef Key key
        cdef cnp.ndarray array
        cdef int dim
        key.count = 0
        put(&key, -self.number)
        for value in inputs:
            if type(value) is cnp.ndarray:
                array = <cnp.ndarray>value
                put(&key, ARRAY + 256 * (array.ndim + 256 * <int64_t>cnp.PyArray_TYPE(array)))
                for dim in range(array.ndim):
                    put(&key, array.shape[dim])
            elif value is None or (self.takes_scalars and type(value) is float):
                put(&key, NOTHING if value is None else FLOAT)
            else:
                return None
        for value in options:
            if not put_value(&key, value, None):
                return None
        return packed(&key)

    def spec_key(self, inputs, dict params):
        """Return the key for inputs of any kind that have a shape and a dtype, or None."""
        cdef Key key
        cdef list objects = []
        key.count = 0
        put(&key, self.number)
        for value in inputs:
            put_value(&key, None if value is None else value.shape, objects)
            if value is not None:
                objects.append(value.dtype)
        for name, value in params.items():
            objects.append(name)
            put_value(&key, value, objects)
        words = packed(&key)
        return words and (words, *objects)

    def call(self, tuple inputs, tuple options=(), out=None):
        """Carry out a user's call. `options` are in the order that the op declares."""
        run = bindings.get(self.call_key(inputs, options))
        if run is None:
            return self.convert_and_call(inputs, options, out)
        return run(*inputs) if out is None else run(*inputs, out=out)


def recall(key):
    return bindings.get(key)


def remember(key, binding):
    if len(bindings) >= MOST_BINDINGS:
        bindings.clear()
    if key is not None:
        bindings[key] = binding


def forget_bindings():
    """Bindings hold kernels, so a change of CPU target needs this."""
    bindings.clear()
