"""Arrays that broadcast to another: cut them along with it, and sum back to their shape."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..shape import Shape, pad_shape
from .arrays import Array
from .dtypes import kernels_for, result_dtype
from .op import Binding, Op
from .options import shape_option
from .specs import Spec, axis_bits, check_broadcast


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
    return _SUM_TO_SHAPE.call((array,), (shape,))


def _bind_sum(array: Spec, shape: Shape) -> Binding:
    check_broadcast("the sum", shape, "its terms", array.shape)
    kept, dtype = pad_shape(shape, array.ndim), result_dtype("array", array.dtype)
    kernel, axes = kernels_for(dtype).row_sums, axis_bits(i for i, n in enumerate(kept) if n == 1)

    def run(array: Array) -> Array:
        kernel(array, None, result := np.empty(kept, dtype), axes)
        return result.reshape(shape)

    return Spec(shape, dtype), run


_SUM_TO_SHAPE = Op("sum_to_shape", ("array",), _bind_sum, options={"shape": shape_option})
