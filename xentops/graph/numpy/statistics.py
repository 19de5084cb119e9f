"""Statistics that are written in terms of the reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.op import Op, plain, prepared
from ...core.specs import Axes, Spec
from ...ops.strong import normal_test, over, times
from ...shape import Axis, element_count, normalize_axes, reduce_shape
from ..node.expr import Expr, as_expr
from ..node.face import HANDLERS, handles
from .axes import moveaxis
from .elementwise import astype, where
from .layout import broadcast_to, concatenate, one_axis, reshape
from .selecting import diagonal


def _prepare_norm(total: Spec, *_: Spec, axes: Axes, order: float) -> Callable[..., Any]:
    """Take the root of `total`, or start again from x if its powers left the dtype's range."""
    dtype, is_normal = total.dtype, normal_test(total.dtype)
    root: Any = np.sqrt if order == 2 else lambda x: x ** x.dtype.type(1 / order)

    def norm(total: Array, x: Array, count: Array) -> Any:
        if is_normal(total):
            return root(total)
        with np.errstate(all="ignore"):
            sizes = abs(x).astype(np.promote_types(dtype, float))
            extreme, start = (np.max, 0) if order > 0 else (np.min, np.inf)
            unit = extreme(sizes, axes, keepdims=True, initial=start)
            unit = np.where((unit > 0) & (unit < np.inf), unit, 1)
            powers = np.sum((sizes / unit) ** order, axes).reshape(total.shape)
            return (root(powers / count) * unit.reshape(total.shape)).astype(dtype)

    return norm


def _norm_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any, axes: Axes, order: float) -> Any:
    """Like abs, a norm has the gradient 0 at its kink."""
    _, x, count = inputs
    kept = reduce_shape(x.shape, axes, keepdims=True)
    g, y = reshape(over(g, count.astype(g.dtype)), kept), reshape(where(y == 0, np.inf, y), kept)
    if order == 2:
        return None, times(over(g, y), x), None
    ratios = over(abs(x), y.astype(g.dtype))
    ratios = ratios if order > 1 else where(ratios == 0, np.inf, ratios)
    return None, times(g, np.sign(x) * ratios ** (order - 1)), None


# total ** (1 / order), for total = sum(abs(x) ** order, axes) / count.
NORM = Op(
    "norm",
    ("total", "x", "count"),
    prepared(lambda total, x, count, axes, order: total, _prepare_norm),
    _norm_pullback,
    takes_scalars=True,
)

# What pickles of format 1 hold in place of `NORM`.
Op(
    "root",
    ("x",),
    plain(lambda x: x, np.sqrt),
    lambda inputs, y, g, wanted: [over(0.5 * g, where(y == 0, np.inf, y))],
    kind="elementwise",
)


@handles(np.count_nonzero)
def _count_nonzero(a: Expr, axis: Axis = None, *, keepdims: bool = False) -> Expr:
    return astype(a, bool).sum(axis, np.intp, keepdims=keepdims)


@handles(np.trace)
def _trace(a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Expr:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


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


def _spread(rooted: bool) -> Any:
    """Return the handler of `std`, or of `var`."""

    def handler(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        *,
        ddof: Any = 0,
        keepdims: bool = False,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Any:
        if correction is not None and ddof != 0:
            raise ValueError("give either ddof or correction")
        a, ddof = as_expr(a), ddof if correction is None else correction
        axes = normalize_axes(axis, a.ndim)
        x = a - (a.mean(axis, dtype, keepdims=True, where=where) if mean is None else mean)
        x = abs(x) if x.dtype.kind == "c" else x
        count = element_count(a.shape[i] for i in axes)
        if where is not True:
            x, count = (
                np.where(where, x, 0),
                broadcast_to(where, a.shape).sum(axis, keepdims=keepdims),
            )
        total = np.square(x).mean(axis, dtype, keepdims=keepdims, where=where)
        free = count
        if isinstance(ddof, Expr) or ddof:
            free = np.maximum(as_expr(count - ddof), 0)
            total = astype(total * (count / free), total.dtype)
        return NORM(total, x, as_expr(free), axes=axes, order=2) if rooted else total

    return handler


handles(np.var)(_spread(rooted=False))
handles(np.std)(_spread(rooted=True))


@handles(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = as_expr(a)
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        total = astype(element_count(a.shape[i] for i in normalize_axes(axis, a.ndim)), mean.dtype)
    else:
        weights = as_expr(weights)
        dtype = np.result_type(a, weights, float if a.dtype.kind in "biu" else a)
        weights = astype(weights, dtype)
        if weights.ndim != a.ndim:
            if weights.ndim != 1 or axis is None:
                raise TypeError("average: weights must have the shape of a, or be 1-d with an axis")
            axis = one_axis(axis, a.ndim)
            weights = reshape(weights, [n if i == axis else 1 for i, n in enumerate(a.shape)])
        total = broadcast_to(weights, a.shape).sum(axis, keepdims=keepdims)
        mean = (a * weights).sum(axis, keepdims=keepdims) / total
    return (mean, broadcast_to(total, mean.shape)) if returned else mean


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
    def handler(a: Any, *args: Any, where: Any = True, **options: Any) -> Any:
        return reduce(a, *args, where=a == a if where is True else (a == a) & where, **options)

    return handler


def _extreme_skipping_nan(reduce: Any, worst: float) -> Any:
    def handler(
        a: Expr,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        filled = a if a.dtype.kind in "biu" else np.where(a == a, a, worst)
        found = HANDLERS[reduce](filled, axis, keepdims=keepdims, initial=initial, where=where)
        if filled is a or initial is not None:
            return found
        return np.where((a == a).any(axis, keepdims=keepdims), found, np.nan)

    return handler


handles(np.nanvar)(_skipping_nan(np.var))
handles(np.nanstd)(_skipping_nan(np.std))
handles(np.nansum)(_skipping_nan(np.sum))
handles(np.nanprod)(_skipping_nan(np.prod))
handles(np.nanmean)(_skipping_nan(np.mean))
handles(np.nanmax)(_extreme_skipping_nan(np.max, -np.inf))
handles(np.nanmin)(_extreme_skipping_nan(np.min, np.inf))
