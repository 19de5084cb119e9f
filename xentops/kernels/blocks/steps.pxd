# The steps of a block program, as xentops/blocks/encoding.py writes them.
#
# A step is a loop nest over up to four operands, of which the first is written. Its innermost loop
# runs along the lanes: there an operand is contiguous, or has the stride 0 and fills every lane.

cdef enum:
    OPERANDS = 4

cdef struct Loop:
    Py_ssize_t size
    Py_ssize_t per_row  # if not 0, the size is this times the rows of the block
    Py_ssize_t stride[OPERANDS]  # in bytes

cdef struct Step:
    Py_ssize_t kernel  # the address of a `Kernel`, from the build of the step's precision
    Py_ssize_t inner_loops  # those that the kernel runs itself
    Py_ssize_t loops  # they follow the step in memory, the innermost first
    Py_ssize_t detail[2]
    Py_ssize_t base[OPERANDS]
    Py_ssize_t offset[OPERANDS]
    # The part of the next block that it prefetches: at once, or `pace` bytes with each term.
    Py_ssize_t ahead_base, ahead_offset, ahead_bytes, pace

# One call of a kernel.
cdef struct Nest:
    Loop* loop
    const Py_ssize_t* detail
    Py_ssize_t size[4]
    char* at[OPERANDS]
    const char** ahead
    Py_ssize_t pace

ctypedef void (*Kernel)(const Nest*) noexcept nogil
