"""Symbolic sizes, and the shape rules that eager and lazy calls share.

A size is an int or a `Symbolic`. The predicates `same_shape`, `broadcasts_to` and `at_least` answer
True unless they can prove otherwise. What they could not prove becomes a `Check` on the node being
built, and runs when the sizes are bound.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from numpy.exceptions import AxisError

from . import _sizes
from ._sizes import Comparison as Comparison
from ._sizes import Size as Size
from ._sizes import Symbolic as Symbolic
from ._sizes import as_size as as_size
from ._sizes import ceil_div as ceil_div
from ._sizes import compare as compare
from ._sizes import is_symbolic as is_symbolic
from ._sizes import maximum as maximum
from ._sizes import minimum as minimum
from ._sizes import size_name as size_name
from ._sizes import substitute as substitute

Shape: TypeAlias = tuple[Any, ...]  # of sizes; eager code knows that they are ints
Axis: TypeAlias = int | Sequence[int] | None


class ShapeError(ValueError):
    """Shapes that do not fit together."""


# Checks


class Check(NamedTuple):
    """A claim about two sizes: `a` "equals", "is at least" or "broadcasts to" `b`."""

    a: Size
    relation: str
    b: Size

    def __str__(self) -> str:
        return f"{self.a} {self.relation} {self.b}"

    def verdict(self) -> bool | None:
        """Return whether the claim holds, or None if that depends on the binding."""
        if self.relation == "is at least":
            low, high = _sizes.bounds(self.a - self.b)
            return None if low < 0 <= high else low >= 0
        answers = {compare(self.a, self.b)}
        if self.relation == "broadcasts to":
            answers.add(compare(self.a, 1))
        if Comparison.EQUAL in answers:
            return True
        return None if Comparison.UNKNOWN in answers else False


# While a node is being built, the list that receives its checks.
pending_checks: ContextVar[list[Check] | None] = ContextVar("pending_checks", default=None)


def _assume(checks: Iterable[Check]) -> bool:
    """Tell whether all the claims may hold, and if so record those that are unproved."""
    verdicts = {check: check.verdict() for check in checks}
    if False in verdicts.values():
        return False
    if (pending := pending_checks.get()) is not None:
        pending.extend(check for check, verdict in verdicts.items() if verdict is None)
    return True


def same_shape(a: Shape, b: Shape) -> bool:
    """Tell whether two shapes can match."""
    if len(a) != len(b):
        return False
    return a == b or _assume(Check(m, "equals", n) for m, n in zip(a, b, strict=True))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Tell whether `shape` can broadcast to `target` without changing it."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and _assume(
        Check(size, "broadcasts to", wanted) for size, wanted in pairs if size not in (1, wanted)
    )


def at_least(a: Size, b: Size) -> bool:
    """Tell whether `a` can be `b` or more."""
    return _assume([Check(a, "is at least", b)])


# Axes and broadcasting


def normalize_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Return `axis` as sorted, non-negative axes; None means all of them."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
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


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that NumPy broadcasts `shapes` to."""
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if result[i] == 1:
                result[i] = size
            elif size not in (1, result[i]):
                both = size, result[i]
                result[i] = _sizes.broadcast_size(*both)
                if not broadcasts_to(both, (result[i], result[i])):
                    raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def pad_shape(shape: Shape, ndim: int) -> Shape:
    """Return `shape` with the leading ones that broadcasting to `ndim` axes gives it."""
    return (1,) * (ndim - len(shape)) + shape


# Reshaping and slicing


def as_shape(shape: Any) -> Shape:
    """Return a size, or a sequence of sizes, as a shape."""
    single = isinstance(shape, str) or not isinstance(shape, Iterable)
    return (as_size(shape),) if single else tuple(map(as_size, shape))


def element_count(shape: Iterable[Any]) -> Any:
    """Return the number of elements in an array of this shape."""
    return math.prod(shape)


def reshaped(shape: Shape, wanted: Shape) -> Shape:
    """Return `wanted` with its -1 worked out, if an array of `shape` can take it.

    >>> xo.shape.reshaped(xo.shape.as_shape(("n", 4, 6)), (-1, 8))
    (3*n, 8)
    """
    total, result = element_count(shape), wanted
    if wanted.count(-1) == 1:
        known = element_count(size for size in wanted if size != -1)
        if at_least(known, 1):
            result = tuple(total // known if size == -1 else size for size in wanted)
    if not all(at_least(n, 0) for n in result) or not same_shape(
        (element_count(result),), (total,)
    ):
        raise ShapeError(f"cannot reshape an array of shape {shape} into {wanted}")
    return result


class Slice(NamedTuple):
    """A slice that can be hashed, and whose ends may be symbolic."""

    start: Size | None = None
    stop: Size | None = None
    step: int = 1

    def length(self, size: Size) -> Size:
        """Return how many of `size` positions the slice picks.

        >>> xo.shape.Slice(1, None).length(xo.shape.as_size("n"))
        max(n - 1, 0)
        """
        if not is_symbolic((size, *self)):
            return len(range(size)[slice(*self)])
        start, stop, step = self
        if step < 0:  # the same count as going forwards through the reversed axis
            start, stop = (end if end is None else -1 - end for end in (start, stop))
        start, step = start or 0, abs(step)
        if type(start) is int and start >= 0 and (stop is None or (type(stop) is int and stop < 0)):
            span = size + (stop or 0) - start  # trimming both ends needs no clamping
        else:
            high = size if stop is None else minimum(_sizes.wrap(stop, size), size)
            span = high - maximum(_sizes.wrap(start, size), 0)
        return maximum(ceil_div(span, step), 0)


# Sliding windows


def window_count(
    size: Size,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    ceil_mode: bool = False,
) -> Size:
    """Return how many windows lie along an axis; below 1 if the window does not fit.

    Parameters
    ----------
    size : int or symbolic size
        The axis' length, without padding.
    kernel, stride, padding, dilation : int
        The window's taps, its step, the padding at each end and the taps' spacing.
    ceil_mode : bool
        Count a last window that hangs over the padding, unless it starts in it.

    Examples
    --------
    >>> from xentops.shape import window_count
    >>> window_count(5, 2, 2), window_count(5, 2, 2, ceil_mode=True)
    (2, 3)
    """
    # Where the last window may start, from the end of the axis. It does not depend on `size`.
    last_start = 2 * padding - (kernel - 1) * dilation - 1
    if ceil_mode:
        last_start = min(last_start + stride - 1, padding - 1)
    return (size + last_start) // stride + 1
