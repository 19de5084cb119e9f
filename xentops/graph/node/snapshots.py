"""The numbers that an array holds when lazy code meets it.

NumPy would read the array at once, and a plan reads it later. No flag or lock stops a write through
another view in between, so the array is copied.
"""

import mmap
import weakref
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...core.arrays import Array
from .bindings import same_bits

# Constants up to this size are compared by value and folded. Larger ones are data sets.
SMALL_BYTES = 1 << 18

# The latest copy of each stretch of memory, and of each view, while a graph or a plan holds it.
_copies: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


def snapshot(array: Array) -> Array:
    """Return numbers that will not change. Uses of an unchanged large array share one copy."""
    if array.nbytes <= SMALL_BYTES or array.dtype.hasobject:
        return array.copy("K")
    if _is_exempt(array):
        return array
    memory, offset = _memory_behind(array)
    copy = _shared_copy(memory)
    if memory is array:
        return copy
    view = np.ndarray(array.shape, array.dtype, copy, offset, array.strides)
    return _copies.setdefault((*_place(view), id(copy)), view)


def watched_copy(array: Array) -> list[tuple[Array, Array]]:
    """Return the memory that must stay as it is for a snapshot to hold, with a copy of it."""
    if array.nbytes <= SMALL_BYTES or array.dtype.hasobject:
        return [(array, array.copy("K"))]
    memory, _ = _memory_behind(array)
    return [] if _is_exempt(array) else [(memory, _shared_copy(memory))]


def _memory_behind(array: Array) -> tuple[Array, int]:
    """Return the bytes that a view spans and its offset there, or the view itself if it has gaps.

    Those do not spell out a view's repeats, and serve its transpose too.
    """
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    span, offset = sum(map(abs, reaches)) + array.itemsize, -sum(min(r, 0) for r in reaches)
    if span > array.nbytes:
        return array, 0
    first = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    return as_strided(first.reshape(1).view(np.uint8), (span,), (1,)), offset


def _place(array: Array) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _is_exempt(memory: Any) -> bool:
    """Tell whether an array is read-only down to its owner."""
    while isinstance(memory, np.ndarray) and not memory.flags.writeable:
        memory = memory.base
    return memory is None or (type(memory) in (bytes, mmap.mmap) and memoryview(memory).readonly)


def _shared_copy(array: Array) -> Array:
    copy = _copies.get(_place(array))
    if copy is None or not same_bits(copy, array):
        copy = _copies[_place(array)] = array.copy("K")
    return copy
