"""Arrays that broadcast to another: cut them along with it, and sum back to their shape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays import Array
from .._runtime import KERNELS
from ..shape import Shape, pad_shape
from ._dtypes import DType, compute_dtype, result_dtype
from ._rules import axis_bits, cached, check_broadcast


def row_chunks(model: Array, axis: int, budget: int) -> Iterator[tuple[slice, ...]]:
    """Cover `model` with slices of whole rows along `axis`, of about `budget` values each."""
    steps = list(model.shape)
    size = max(model.shape[axis], 1)
    for dim in sorted(set(range(model.ndim)) - {axis}, key=lambda d: abs(model.strides[d])):
        steps[dim] = max(min(model.shape[dim], budget // size), 1)
        size *= steps[dim]
    steps[axis] = max(steps[axis], 1)
    counts = [-(-length // step) for length, step in zip(model.shape, steps, strict=True)]
    counts[axis] = 1
    for index in np.ndindex(*counts):
        yield tuple(slice(i * step, (i + 1) * step) for i, step in zip(index, steps, strict=True))


def chunk_of(array: Any, chunk: tuple[slice, ...]) -> Any:
    """Slice an optional array that broadcasts to the one being cut, without broadcasting it."""
    if array is None:
        return None
    own = chunk[len(chunk) - array.ndim :]
    cuts = (slice(None) if size == 1 else cut for size, cut in zip(array.shape, own, strict=True))
    return array[(*cuts, ...)]


def sum_to_shape(array: Array, shape: Shape) -> Array:
    """Sum a real array over the axes along which `shape` was broadcast, into a new array."""
    dtype, precision, kept_shape, axes = _sum_rule(array.shape, array.dtype, shape)
    result = np.empty(kept_shape, dtype)
    KERNELS[precision].row_sums(array, None, result, axes)
    return result.reshape(shape)


@cached
def _sum_rule(full: Shape, dtype: DType, shape: Shape) -> tuple[DType, str, Shape, int]:
    check_broadcast("the sum", shape, "its terms", full)
    kept_shape = pad_shape(shape, len(full))
    dtype = result_dtype("array", dtype)
    axes = axis_bits(axis for axis, size in enumerate(kept_shape) if size == 1)
    return dtype, compute_dtype(dtype).name, kept_shape, axes
