"""What the shape rules share. They see shapes and dtypes, never values."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from .._arrays import named_error
from ..shape import Axis, Shape, ShapeError, broadcasts_to, normalize_axes
from ._dtypes import DType, result_dtype

# An optional argument as a shape rule sees it: its shape and dtype, or None.
Described: TypeAlias = tuple[Shape, DType] | None
CACHE_SIZE = 1024
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def describe(value: Any) -> Described:
    """Return what a cached shape rule may know of an optional argument."""
    return None if value is None else (value.shape, value.dtype)


def names_errors(rule: _Rule) -> _Rule:
    """Put a rule's first argument, the public function's name, in front of its errors."""

    @functools.wraps(rule)
    def named(function: str, *args: Any) -> Any:
        try:
            return rule(function, *args)
        except (TypeError, ValueError) as error:
            raise named_error(function, error) from None

    return named  # type: ignore[return-value]


def cached(rule: _Rule, *, typed: bool = False) -> _Rule:
    """Remember a rule's answers for concrete shapes, so that small calls stay cheap.

    A rule that takes unchecked options needs `typed`, or 1.0 would pass for 1.
    """
    return functools.lru_cache(maxsize=CACHE_SIZE, typed=typed)(rule)  # type: ignore[return-value]


def check_broadcast(name: str, shape: Shape, target_name: str, target: Shape) -> None:
    if not broadcasts_to(shape, target):
        raise ShapeError(
            f"{name} has shape {shape}, which does not broadcast to the shape of {target_name}, "
            f"{target}"
        )


def check_size(shape: Shape, dtype: DType) -> None:
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > sys.maxsize:
        raise ValueError(f"the result, of shape {shape}, would be larger than any array can be")


def check_bias_and_where(
    bias: Described, where: Described, name: str, shape: Shape, *, numpy_path: bool = False
) -> None:
    """Check the two arguments that turn the main input `name` into z."""
    if bias is not None:
        bias_shape, dtype = bias
        result_dtype("bias", dtype, numpy_path=numpy_path)
        check_broadcast("bias", bias_shape, name, shape)
    if where is not None:
        where_shape, dtype = where
        if dtype.kind != "b":
            raise TypeError(f"where has dtype {dtype}; it must be boolean, as in mask != 0")
        check_broadcast("where", where_shape, name, shape)


def class_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """As in NumPy's reductions, a scalar takes axis 0 and -1."""
    return () if ndim == 0 and axis in (0, -1) else normalize_axes(axis, ndim)


def axis_bits(axes: Iterable[int]) -> int:
    """Return axes as the kernels take them."""
    return sum(1 << axis for axis in axes)
