"""Ops that arrange elements: reshape, transpose, broadcast, concatenate and arange."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.op import Op, plain
from ...core.specs import Spec
from ...shape import (
    Shape,
    ShapeError,
    Size,
    as_shape,
    as_size,
    at_least,
    broadcasts_to,
    normalize_axes,
    reduce_shape,
    reshaped,
    same_shape,
)
from ..node.expr import Expr, as_expr, defer
from ..node.face import handles


def one_axis(axis: Any, ndim: int) -> int:
    """Return a single axis, counted from the front."""
    return normalize_axes((axis,), ndim)[0]


RESHAPE: Op = Op(
    "reshape",
    ("x",),
    lambda x, shape: (
        Spec(reshaped(x.shape, shape), x.dtype),
        operator.methodcaller("reshape", shape),
    ),
    lambda inputs, y, g, wanted, shape: [g.reshape(inputs[0].shape)],
    kind="view",
    takes_scalars=True,
)


@handles(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Expr:
    """Return the same elements in another shape."""
    a, shape = as_expr(a), as_shape(shape)
    if order == "F":
        return reshape(a.T, shape[::-1]).T
    if order != "C":
        raise TypeError(f"reshape: a lazy value has no memory order for order={order!r}")
    return a if shape == a.shape else defer(RESHAPE, (a,), {"shape": shape})


TRANSPOSE: Op = Op(
    "transpose",
    ("x",),
    lambda x, axes: (
        Spec(tuple(x.shape[i] for i in axes), x.dtype),
        operator.methodcaller("transpose", axes),
    ),
    lambda inputs, y, g, wanted, axes: [g.transpose(np.argsort(axes))],
    kind="view",
)


@handles(np.transpose)
def transpose(a: Any, axes: Any = None) -> Expr:
    """Permute the axes."""
    a = as_expr(a)
    given = range(a.ndim)[::-1] if axes is None else np.atleast_1d(axes)
    order = tuple(one_axis(axis, a.ndim) for axis in given)
    if sorted(order) != list(range(a.ndim)):
        raise ValueError(f"transpose: axes {axes} must name each of the {a.ndim} axes once")
    return a if order == tuple(range(a.ndim)) else defer(TRANSPOSE, (a,), {"axes": order})


def _infer_broadcast(x: Expr, shape: Shape) -> Spec:
    if not all(at_least(size, 0) for size in shape) or not broadcasts_to(x.shape, shape):
        raise ShapeError(f"shape {x.shape} does not broadcast to {shape}")
    return Spec(shape, x.dtype)


BROADCAST_TO = Op(
    "broadcast_to",
    ("x",),
    plain(_infer_broadcast, np.broadcast_to),
    lambda inputs, y, g, wanted, shape: [g],
    kind="view",
    takes_scalars=True,
)


@handles(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Expr:
    """Repeat `array` to fill `shape`, without storing the repeats."""
    array, shape = as_expr(array), as_shape(shape)
    return array if shape == array.shape else defer(BROADCAST_TO, (array,), {"shape": shape})


def zeros(shape: Shape, dtype: Any) -> Expr:
    """Return zeros that take no memory."""
    return broadcast_to(np.zeros((), dtype), shape)


def _infer_concatenate(*parts: Expr, axis: int) -> Spec:
    first = parts[0].shape
    for part in parts:
        others = reduce_shape(part.shape, [axis]), reduce_shape(first, [axis])
        if part.ndim != len(first) or not same_shape(*others):
            raise ShapeError(f"shapes {first} and {part.shape} must match outside axis {axis}")
    shape = (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])
    return Spec(shape, np.result_type(*{part.dtype for part in parts}))


def _concatenate_pullback(parts: Any, y: Expr, g: Expr, wanted: Any, axis: int) -> list[Expr]:
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [
        reshape(g[(slice(None),) * axis + (slice(start, stop),)], part.shape)
        for part, (start, stop) in zip(parts, itertools.pairwise(ends), strict=True)
    ]


CONCATENATE = Op(
    "concatenate",
    (),
    plain(_infer_concatenate, lambda *parts, axis: np.concatenate(parts, axis)),
    _concatenate_pullback,
)


@handles(np.concatenate)
def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Expr:
    """Join arrays along an existing axis."""
    parts = [reshape(part, -1) if axis is None else as_expr(part) for part in arrays]
    if dtype is not None or casting != "same_kind":
        dtype = np.result_type(*{part.dtype for part in parts}) if dtype is None else dtype
        parts = [part.astype(dtype, casting=casting) for part in parts]
    return defer(CONCATENATE, parts, {"axis": one_axis(axis or 0, parts[0].ndim)})


ARANGE = Op(
    "arange",
    (),
    plain(
        lambda size: Spec((size,), np.dtype(np.intp)), lambda size: np.arange(size, dtype=np.intp)
    ),
)


def arange(size: Size) -> Expr:
    """Return 0, 1, ... size - 1, as a node that rewrites can recognise."""
    return defer(ARANGE, (), {"size": as_size(size)})
