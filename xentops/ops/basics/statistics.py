"""Statistics that are written in terms of the reductions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._array_methods import handles
from ..._op import Expr, Op, as_expr, defer
from ...shape import (
    Axis,
    ShapeError,
    element_count,
    maximum,
    normalize_axes,
    reduce_shape,
    same_shape,
)
from .axes import moveaxis
from .elementwise import astype, where
from .layout import broadcast_to, concatenate, one_axis, reshape, zeros
from .selecting import diagonal

# The root of a sum of squares. Like abs, it has the gradient 0 at its kink.
ROOT = Op(
    "root",
    ("x",),
    lambda x: x.spec,
    np.sqrt,
    lambda inputs, y, g, wanted: [0.5 * g / where(y == 0, np.inf, y)],
    in_place=(0,),
    takes_scalars=True,
)


def root(squares: Expr) -> Expr:
    """Return the square root of a floating-point sum of squares."""
    return defer(ROOT, (squares,), {})


@handles(np.count_nonzero)
def _count_nonzero(a: Expr, axis: Axis = None, *, keepdims: bool = False) -> Expr:
    return astype(a, bool).sum(axis, np.intp, keepdims=keepdims)


@handles(np.trace)
def _trace(a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    return diagonal(a, offset, axis1, axis2).sum(-1)


@handles(np.diff)
def _diff(a: Expr, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Expr:
    if n and not (prepend is append is None):
        edge = reduce_shape(np.shape(a), [one_axis(axis, np.ndim(a))], keepdims=True)
        parts = [x for x in (prepend, a, append) if x is not None]
        a = concatenate([x if np.ndim(x) else broadcast_to(x, edge) for x in parts], axis)
    before = (slice(None),) * one_axis(axis, a.ndim)
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@handles(np.var)
def _var(a: Expr, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Expr:
    count = element_count(a.shape[i] for i in normalize_axes(axis, a.ndim))
    squares = squared_magnitude(a - a.mean(axis, keepdims=True))
    mean = squares.mean(axis, keepdims=keepdims)
    return mean * count / maximum(count - ddof, 0) if ddof else mean


@handles(np.std)
def _std(a: Expr, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return root(_var(a, axis, ddof=ddof, keepdims=keepdims))


def squared_magnitude(a: Expr) -> Any:
    return np.square(abs(a) if a.dtype.kind == "c" else a)


@handles(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Expr:
    a = as_expr(a)
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    weights = as_expr(weights)
    weights = astype(weights, np.result_type(a, weights, float if a.dtype.kind in "biu" else a))
    if weights.ndim != a.ndim:
        if weights.ndim != 1 or axis is None:
            raise TypeError("average: weights must have the shape of a, or be 1-d with an axis")
        axis = one_axis(axis, a.ndim)
        weights = reshape(weights, [n if i == axis else 1 for i, n in enumerate(a.shape)])
    total = broadcast_to(weights, a.shape).sum(axis, keepdims=keepdims)
    return (a * weights).sum(axis, keepdims=keepdims) / total


@handles(np.ptp)
def _ptp(a: Expr, axis: Axis = None, *, keepdims: bool = False) -> Expr:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@handles(np.median)
def _median(a: Expr, axis: Axis = None, *, keepdims: bool = False) -> Expr:
    axes = normalize_axes(axis, a.ndim)
    count = element_count(a.shape[i] for i in axes)
    rows = reshape(moveaxis(a, axes, range(-len(axes), 0)), (*reduce_shape(a.shape, axes), count))
    ordered: Any = np.sort(rows)
    middle = ordered[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    median = where((rows != rows).any(-1), np.nan, middle)
    return reshape(median, reduce_shape(a.shape, axes, keepdims))


def _skipping_nan(reduce: Any) -> Any:
    return lambda a, *args, **kwargs: reduce(a, *args, where=a == a, **kwargs)


def _extreme_skipping_nan(reduce: Any, worst: float) -> Any:
    def handler(a: Expr, axis: Axis = None, *, keepdims: bool = False) -> Expr:
        if a.dtype.kind in "biu":
            return reduce(a, axis, keepdims=keepdims)
        found = reduce(where(a == a, a, worst), axis, keepdims=keepdims)
        return where((a == a).any(axis, keepdims=keepdims), found, np.nan)

    return handler


handles(np.nansum)(_skipping_nan(np.sum))
handles(np.nanprod)(_skipping_nan(np.prod))
handles(np.nanmean)(_skipping_nan(np.mean))
handles(np.nanmax)(_extreme_skipping_nan(np.max, -np.inf))
handles(np.nanmin)(_extreme_skipping_nan(np.min, np.inf))


@handles(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Expr:
    if isinstance(x, Expr):
        raise TypeError(
            "bincount of lazy bins is not supported, since its length would depend on them; "
            "write xentops.lazy(np.zeros(length)).at[x].add(weights)"
        )
    if not same_shape(np.shape(x), weights.shape):
        raise ShapeError(f"bincount: x has shape {np.shape(x)}, but weights has {weights.shape}")
    bins = zeros(np.bincount(x, minlength=minlength).shape, float)
    return bins.at[np.asarray(x, np.intp)].add(weights)
