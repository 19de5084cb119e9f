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
_COMPARED_BYTES = 1 << 17  # at a time

# The latest copy of each stretch of memory, and of each view, while a graph or a plan holds it.
_copies: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


def snapshot(array: Array) -> Array:
    """Return numbers that will not change. Uses of an unchanged large array share one copy."""
    if array.nbytes <= SMALL_BYTES or array.dtype.hasobject:
        return array.copy("K")
    if _is_exempt(array):
        return array
    # Copying the memory behind a view does not spell out its repeats, and serves its transpose too.
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    span, offset = sum(map(abs, reaches)) + array.itemsize, -sum(min(r, 0) for r in reaches)
    if span > array.nbytes:
        return _shared_copy(array)
    first = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    memory = _shared_copy(as_strided(first.reshape(1).view(np.uint8), (span,), (1,)))
    view = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    return _copies.setdefault((*_place(view), id(memory)), view)


def _place(array: Array) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def _is_exempt(memory: Any) -> bool:
    """Tell whether an array is read-only down to its owner, or a mapped file of any size."""
    writable = False
    while isinstance(memory, np.ndarray):
        memory, writable = memory.base, writable or memory.flags.writeable
    return type(memory) is mmap.mmap or (not writable and (memory is None or type(memory) is bytes))


def _shared_copy(array: Array) -> Array:
    copy = _copies.get(_place(array))
    if copy is None or not _same_bits(copy, array):
        copy = _copies[_place(array)] = array.copy("K")
    return copy


def _same_bits(a: Array, b: Array) -> bool:
    bits = f"{'u' if a.itemsize in (1, 2, 4, 8) else 'V'}{a.itemsize}"
    step = max(_COMPARED_BYTES * len(a) // a.nbytes, 1)
    return all(
        np.array_equal(a[i : i + step].view(bits), b[i : i + step].view(bits))
        for i in range(0, len(a), step)
    )
