"""The numbers that an array holds when lazy code meets it.

NumPy would read the array at once, and a plan reads it later. No flag or lock stops a write through
another view in between, so the array is copied.
"""

from __future__ import annotations

import mmap
import weakref
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ._arrays import Array

# Constants up to this size are compared by value and folded. Larger ones are data sets.
SMALL_BYTES = 1 << 18

# The latest copy of each large array, for as long as a graph or a plan holds it.
_copies: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


def snapshot(array: Array) -> Array:
    """Return numbers that will not change. Uses of an unchanged large array share one copy."""
    if array.nbytes <= SMALL_BYTES or array.dtype.hasobject:
        return array.copy("K")
    if _is_frozen(array):
        return array
    place = array.ctypes.data, array.shape, array.strides, array.dtype
    copy = _copies.get(place)
    bits = f"{'u' if array.itemsize in (1, 2, 4, 8) else 'V'}{array.itemsize}"
    if copy is None or not np.array_equal(copy.view(bits), array.view(bits)):
        copy = _copies[place] = _compact_copy(array)
    return copy


def _is_frozen(memory: Any) -> bool:
    """Tell whether an array is read-only, and so is whatever owns its memory."""
    while isinstance(memory, np.ndarray) and not memory.flags.writeable:
        memory = memory.base
    return memory is None or (type(memory) in (bytes, mmap.mmap) and memoryview(memory).readonly)


def _compact_copy(array: Array) -> Array:
    """Copy an array without spelling out the repeats of a broadcast or a sliding window."""
    steps = zip(array.shape, array.strides, strict=True)
    span = sum((length - 1) * stride for length, stride in steps) // array.itemsize + 1
    if span >= array.size or any(s < 0 or s % array.itemsize for s in array.strides):
        return array.copy("K")
    # As raw items, since `as_strided` knows only NumPy's own dtypes.
    items = as_strided(array.view(f"V{array.itemsize}"), (span,), (array.itemsize,)).copy()
    return np.ndarray(array.shape, array.dtype, items, strides=array.strides)
