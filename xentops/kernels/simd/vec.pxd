# Cython's view of the vector headers. `real` is float or double, as the build chose.
# Loads and stores need no alignment beyond `real`'s; those that take n need 0 <= n <= LANES.

from libc.stdint cimport int64_t, uint16_t, uint64_t

cdef extern from "masks.h" namespace "xo" nogil:
    cppclass Mask:
        Mask operator&(Mask)
        Mask operator|(Mask)
        Mask operator~()

cdef extern from "vec.h" namespace "xo" nogil:
    ctypedef double real
    ctypedef int64_t lane_int  # as wide as `real`
    enum: LANES
    enum: HAS_FMA
    enum: FRACTION_BITS

    cppclass Vec:
        Vec()
        Vec(double)
        Vec operator+(Vec)
        Vec operator+(double)
        Vec operator-(Vec)
        Vec operator-(double)
        Vec operator*(Vec)
        Vec operator*(double)
        Vec operator/(Vec)
        Vec operator-()
        Mask operator==(Vec)
        Mask operator==(double)
        Mask operator!=(Vec)
        Mask operator!=(double)
        Mask operator<(Vec)
        Mask operator<(double)
        Mask operator>(Vec)
        Mask operator>(double)

    Vec load(const real*)
    void store(real*, Vec)
    void prefetch(const void*)
    void prefetch_near(const void*)
    Vec larger(Vec, Vec)
    Vec lane_numbers()
    Vec eight_in_turn(double, double, double, double, double, double, double, double)
    Vec integer_lanes(lane_int)
    Vec shift_bits(Vec, int up)
    Vec add_bits(Vec, Vec)
    Vec subtract_bits(Vec, Vec)

cdef extern from "masks.h" namespace "xo" nogil:
    Mask first_lanes(Py_ssize_t n)
    Mask nonzero_bytes(const char*, Py_ssize_t n)
    Mask integer_below(Vec, Vec)
    bint any_lane(Mask)
    Vec select(Mask, Vec, Vec)
    Vec add_where(Mask, Vec, Vec)
    Vec add_product_where(Mask, Vec, Vec, Vec)
    Vec load_first(const real*, Py_ssize_t n, Vec rest)
    void store_first(real*, Py_ssize_t n, Vec)

cdef extern from "shuffles.h" namespace "xo" nogil:
    Vec permute(Vec, Vec order)
    Vec sum_each "xo::reduce_each<false>" (Vec*)
    Vec max_each "xo::reduce_each<true>" (Vec*)
    void gather_transposed "xo::move_transposed<true>" (
        real* memory, Py_ssize_t pitch, Py_ssize_t items, real* lines, Py_ssize_t step, Py_ssize_t n
    )
    void scatter_transposed "xo::move_transposed<false>" (
        real* memory, Py_ssize_t pitch, Py_ssize_t items, real* lines, Py_ssize_t step, Py_ssize_t n
    )
    void transpose_exactly(
        const real*, Py_ssize_t pitch, real* to, Py_ssize_t to_pitch, Py_ssize_t runs, Py_ssize_t n
    )

cdef extern from "words.h" namespace "xo" nogil:
    enum: WORDS
    cppclass Words:
        Words operator^(Words)
        Words operator&(Words)
        Words operator|(Words)
        Words operator>>(int)
        Words operator<<(int)
    Words same_words(uint64_t)
    Words words_from(uint64_t first)
    void store_words(void*, Words)
    Words multiply_low_halves(Words, Words)

cdef extern from "halves.h" namespace "xo" nogil:
    Py_ssize_t widen_halves(const uint16_t*, real*, Py_ssize_t n)
    Py_ssize_t narrow_to_halves(const real*, uint16_t*, Py_ssize_t n)

cdef extern from "float_mode.h" nogil:
    void keep_subnormals()


cdef inline double by_precision(double for_float, double for_double) noexcept nogil:
    return for_float if sizeof(real) == 4 else for_double


cdef inline Py_ssize_t in_reals(Py_ssize_t n_bytes) noexcept nogil:
    return n_bytes // <Py_ssize_t>sizeof(real)


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t even_step(Py_ssize_t n, Py_ssize_t most) noexcept nogil:
    """The step that cuts n into the fewest, most equal parts of at most `most`, or of 1."""
    return max(n, 1) if n <= max(most, 1) else ceil_div(n, ceil_div(n, max(most, 1)))


cdef inline Py_ssize_t whole_vectors(Py_ssize_t n) noexcept nogil:
    """Round n up to a multiple of the vector width."""
    return (n + LANES - 1) & -<Py_ssize_t>LANES


cdef inline Vec load_some(const real* source, Py_ssize_t n) noexcept nogil:
    return load(source) if n == LANES else load_first(source, n, Vec(0.0))


cdef inline void store_some(real* to, Py_ssize_t n, Vec values) noexcept nogil:
    if n == LANES:
        store(to, values)
    else:
        store_first(to, n, values)


cdef inline void copy_reals(const real* source, real* to, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t at = 0
    while n - at >= LANES:
        store(to + at, load(source + at))
        at += LANES
    if at < n:
        store_first(to + at, n - at, load_first(source + at, n - at, Vec(0.0)))
