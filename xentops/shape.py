"""Shape rules that eager and lazy calls share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

from numpy.exceptions import AxisError

Size: TypeAlias = int
Shape: TypeAlias = tuple[Size, ...]
Axis: TypeAlias = int | Sequence[int] | None


class ShapeError(ValueError):
    """Shapes that do not fit together."""


def normalize_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Return `axis` as sorted, non-negative axes; None means all of them."""
    if axis is None:
        return tuple(range(ndim))
    given = axis if isinstance(axis, (tuple, list)) else (axis,)
    if any(isinstance(a, bool) or not hasattr(a, "__index__") for a in given):
        raise TypeError(f"axis must be an int, a tuple of ints or None, got {axis!r}")
    axes = [operator.index(a) for a in given]
    for a in axes:
        if not -ndim <= a < ndim:
            raise AxisError(f"axis {a} is out of bounds for an array of {ndim} dimensions")
    if len({a % ndim for a in axes}) < len(axes):
        raise ValueError(f"axis {axis!r} names an axis twice; give each axis once")
    return tuple(sorted(a % ndim for a in axes))


def reduce_shape(shape: Shape, axes: Sequence[int], keepdims: bool = False) -> Shape:
    """Return `shape` without `axes`, or with them at length 1."""
    if keepdims:
        return tuple(1 if i in axes else size for i, size in enumerate(shape))
    return tuple(size for i, size in enumerate(shape) if i not in axes)


def same_shape(a: Shape, b: Shape) -> bool:
    """Tell whether two shapes match."""
    return a == b


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Tell whether `shape` broadcasts to `target` without changing it."""
    return len(shape) <= len(target) and all(
        size in (1, wanted) for size, wanted in zip(shape[::-1], target[::-1], strict=False)
    )


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that NumPy broadcasts `shapes` to."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if result[i] == 1:
                result[i] = size
            elif size not in (1, result[i]):
                raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)
