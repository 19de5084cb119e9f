"""Sums, extremes and other ops that reduce axes.

The ops always drop their axes; ``keepdims`` is a reshape afterwards, just like ``[:, None]``.
"""

import contextlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.broadcast import sum_to_shape
from ...core.op import Op, plain, prepared
from ...core.specs import Axes, Spec, class_axes
from ...ops.strong import times
from ...shape import (
    Axis,
    Shape,
    ShapeError,
    at_least,
    broadcasts_to,
    element_count,
    normalize_axes,
    pad_shape,
    reduce_shape,
)
from ..node.expr import Expr, as_expr, defer, defer_gradients, variable
from ..node.face import handles
from .axes import moveaxis
from .elementwise import astype
from .layout import RESHAPE, broadcast_to, one_axis, reshape

_UFUNCS: dict[Op, np.ufunc] = {}
_LONG_SUM = 4096  # terms, beyond which a running sum in float32 loses too much


def _keep(reduced: Expr, x: Expr, axes: Axes) -> Expr:
    """Put the reduced axes of `x` back, at length 1."""
    shape = [*x.shape]
    for axis in axes:
        shape[axis] = 1
    return defer(RESHAPE, (reduced,), {"shape": tuple(shape)}) if axes else reduced


def _reduced_shape(x: Expr, axes: Axes, may_be_empty: bool) -> Shape:
    if not may_be_empty and not all(at_least(x.shape[axis], 1) for axis in axes):
        raise ShapeError(f"shape {x.shape} has nothing to choose from along axes {axes}")
    return reduce_shape(x.shape, axes)


def _reduction(name: str, ufunc: np.ufunc, gradient: Callable[..., Expr] | None = None) -> Op:
    """Make a ufunc's reduction. `gradient` sees the upstream and the result with axes kept."""

    def infer(x: Expr, axes: Axes, dtype: np.dtype[Any]) -> Spec:
        return Spec(_reduced_shape(x, axes, ufunc.identity is not None), dtype)

    def pullback(inputs: Any, y: Expr, g: Expr, wanted: Any, axes: Axes, dtype: Any) -> list[Any]:
        (x,) = inputs
        return [gradient and gradient(_keep(g, x, axes), _keep(y, x, axes), x, axes)]

    op = Op(name, ("x",), prepared(infer, partial(_prepare_reduction, ufunc)), pullback)
    _UFUNCS[op] = ufunc
    return op


def _prepare_reduction(
    ufunc: np.ufunc, x: Spec, axes: Axes, dtype: np.dtype[Any]
) -> Callable[..., Any]:
    """NumPy's loop is up to 40 times slower than the kernel's sum where the last axis is short."""
    if not (ufunc is np.add and x.dtype == dtype and dtype.char in "fd" and x.size >= 1024):
        return lambda array: ufunc.reduce(array, axes, dtype)
    kept, shape = reduce_shape(x.shape, axes, keepdims=True), reduce_shape(x.shape, axes)
    return lambda array: sum_to_shape(array, kept).reshape(shape)


def _extreme_gradient(g: Expr, y: Expr, x: Expr, axes: Axes) -> Expr:
    """Share the upstream among the entries that tie."""
    winners = (x == y) | (x != x)
    return times(g / winners.sum(axes, g.dtype, keepdims=True), winners)


def _sum_of_others(terms: Any, axes: Axes) -> Any:
    return terms.sum(axes, keepdims=True) - terms


@np.errstate(all="raise")
def product_of_others(x: Array, axes: Axes) -> Any:
    """Return for each entry the product of the others, even if that of all is out of range."""
    is_zero = x == 0
    nonzero = np.where(is_zero, x.dtype.type(1), x) if np.count_nonzero(is_zero) else x
    with contextlib.suppress(FloatingPointError):
        total = np.multiply.reduce(nonzero, axes, keepdims=True)
        if not np.count_nonzero(np.isnan(total)):
            others = total / nonzero
            return others if nonzero is x else others * (_sum_of_others(is_zero, axes) == 0)
    with np.errstate(all="ignore"):
        wide = abs(nonzero).astype(np.promote_types(x.dtype, float))
        fractions, exponents = np.frexp(np.where(np.isfinite(x), wide, 1))
        rest, whole = np.modf(_sum_of_others(np.log2(fractions), axes))
        size = np.ldexp(np.exp2(rest), whole.astype(int) + _sum_of_others(exponents, axes))
        for special, value in (np.isinf(x), np.inf), (np.isnan(x), np.nan), (is_zero, 0):
            size = np.where(_sum_of_others(special, axes) > 0, value, size)
        return np.where(_sum_of_others(x < 0, axes) % 2, -size, size).astype(x.dtype)


def _others_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any, axes: Axes) -> list[Any]:
    """Differentiate the running products from both ends, which neither divide nor cancel."""
    if y.size == 0:
        return [None]
    x, count = variable(inputs[0]), element_count(y.shape[i] for i in axes)
    rows, weights = (reshape(moveaxis(a, axes, range(len(axes))), (count, -1)) for a in (x, g))

    def before(rows: Expr) -> Any:
        return np.cumprod(np.concatenate([np.ones_like(rows[:1]), rows[:-1]]), 0)

    return [*defer_gradients((before(rows) * before(rows[::-1])[::-1] * weights).sum(), [x])]


_OTHERS = Op(
    "prod_of_others", ("x",), plain(lambda x, axes: x, product_of_others), _others_pullback
)


SUM = _reduction("sum", np.add, lambda g, y, x, axes: broadcast_to(g, x.shape))
PROD = _reduction(
    "prod", np.multiply, lambda g, y, x, axes: times(g, _OTHERS(astype(x, g.dtype), axes=axes))
)
MAX = _reduction("max", np.maximum, _extreme_gradient)
MIN = _reduction("min", np.minimum, _extreme_gradient)
ANY = _reduction("any", np.logical_or)
ALL = _reduction("all", np.logical_and)


def _reduce(op: Op, a: Any, axis: Axis, dtype: Any, keepdims: bool) -> Expr:
    a = as_expr(a)
    axes = class_axes(axis, len(a.shape))
    reduced = defer(op, (a,), {"axes": axes, "dtype": np.dtype(dtype)})
    return _keep(reduced, a, axes) if keepdims else reduced


@lru_cache(maxsize=256)
def accumulator(terms: np.dtype[Any], dtype: Any) -> np.dtype[Any]:
    """Return the dtype NumPy adds in: small integers widen."""
    return np.empty(0, terms).sum(dtype=dtype, keepdims=True).dtype


def _reduce_with(
    op: Op,
    a: Any,
    axis: Axis,
    dtype: Any,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Expr:
    """Reduce with NumPy's options, which become ordinary nodes around the op."""
    ufunc = _UFUNCS[op]
    if out is not None:
        raise TypeError(f"{op.name}: out cannot be used with lazy values")
    if where is not True:
        fill = initial if ufunc.identity is None else ufunc.identity
        if fill is None:
            raise ValueError(f"{op.name}: where needs initial, for rows that it leaves empty")
        a = as_expr(a)
        a = np.where(_mask(where, a), a, astype(fill, a.dtype))
    if initial is None:
        return _reduce(op, a, axis, dtype, keepdims)
    initial, axes = astype(initial, dtype), normalize_axes(axis, a.ndim)
    if any(a.shape[i] == 0 for i in axes):
        return broadcast_to(initial, reduce_shape(a.shape, axes, keepdims))
    return ufunc(_reduce(op, a, axis, dtype, keepdims), initial)


def _mask(mask: Any, a: Expr) -> Expr:
    return broadcast_to(astype(as_expr(mask), bool, casting="safe"), a.shape)


def _register_total(op: Op, *functions: Any) -> None:
    @handles(*functions)
    def handler(a: Any, axis: Axis = None, dtype: Any = None, *args: Any, **options: Any) -> Expr:
        return _reduce_with(op, a, axis, accumulator(as_expr(a).dtype, dtype), *args, **options)


def _register_choice(op: Op, dtype: type | None, *functions: Any) -> None:
    @handles(*functions)
    def handler(a: Any, axis: Axis = None, *args: Any, **options: Any) -> Expr:
        return _reduce_with(op, a, axis, dtype or as_expr(a).dtype, *args, **options)


_register_total(SUM, np.sum)
_register_total(PROD, np.prod)
_register_choice(MAX, None, np.max, np.amax)
_register_choice(MIN, None, np.min, np.amin)
_register_choice(ANY, bool, np.any)
_register_choice(ALL, bool, np.all)


@handles(np.mean)
def _mean(
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Expr:
    a, wide = as_expr(a), dtype
    if dtype is None:
        dtype = np.float64 if a.dtype.kind in "biu" else a.dtype
        wide = np.float32 if dtype == np.float16 else dtype
    if where is True:
        count = element_count(a.shape[i] for i in normalize_axes(axis, a.ndim))
    else:
        count = _mask(where, a).sum(axis, keepdims=keepdims)
    return astype(_reduce_with(SUM, a, axis, wide, out, keepdims, where=where) / count, dtype)


def _position(function: Any) -> Op:
    """Make the op for argmax or argmin, and register it."""
    op = Op(
        function.__name__,
        ("x",),
        plain(
            lambda x, axis: Spec(_reduced_shape(x, (axis,), may_be_empty=False), np.dtype(np.intp)),
            getattr(np.ndarray, function.__name__),
        ),
    )

    @handles(function)
    def handler(a: Expr, axis: int | None = None, *, keepdims: bool = False) -> Expr:
        x = reshape(a, -1) if axis is None or not a.ndim else a
        found = defer(op, (x,), {"axis": one_axis(axis or 0, x.ndim)})
        return _keep(found, a, normalize_axes(axis, a.ndim)) if keepdims else found

    return op


ARGMAX = _position(np.argmax)
ARGMIN = _position(np.argmin)

ARGSORT = Op(
    "argsort", ("x",), plain(lambda x, axis, kind: Spec(x.shape, np.dtype(np.intp)), np.argsort)
)


@handles(np.argsort)
def _argsort(
    a: Expr, axis: int | None = -1, kind: str | None = None, *, stable: Any = None
) -> Expr:
    if stable is not None and kind is not None:
        raise ValueError("argsort: give either kind or stable")
    a = reshape(a, -1) if axis is None or not a.ndim else a
    params = {"axis": one_axis(axis or 0, a.ndim), "kind": "stable" if stable else kind}
    return defer(ARGSORT, (a,), params)


def _cumsum_pullback(inputs: Any, y: Expr, g: Expr, wanted: Any, axis: int, dtype: Any) -> Any:
    long = type(g.shape[axis]) is int and g.shape[axis] > _LONG_SUM and g.dtype == np.float32
    return [np.flip(np.flip(g, axis).cumsum(axis, float if long else None), axis)]


CUMSUM = Op(
    "cumsum",
    ("x",),
    plain(lambda x, axis, dtype: Spec(x.shape, dtype), np.ndarray.cumsum),
    _cumsum_pullback,
)


@handles(np.cumsum)
def _cumsum(a: Expr, axis: int | None = None, dtype: Any = None) -> Expr:
    a = reshape(a, -1) if axis is None or not a.ndim else a
    params = {"axis": one_axis(axis or 0, a.ndim), "dtype": accumulator(a.dtype, dtype)}
    return defer(CUMSUM, (a,), params)


def _infer_unbroadcast(x: Expr, shape: Shape) -> Spec:
    if not broadcasts_to(shape, x.shape):
        raise ShapeError(f"a gradient of shape {x.shape} does not fit an input of shape {shape}")
    return Spec(shape, x.dtype)


# Only ever shown, since a named size may turn out to be 1: plans differentiate with known sizes.
_UNBROADCAST = Op(
    "unbroadcast",
    ("x",),
    lambda x, shape: (_infer_unbroadcast(x, shape), NotImplemented),
    lambda inputs, y, g, wanted, shape: [broadcast_to(g, inputs[0].shape)],
)


def unbroadcast(x: Expr, shape: Shape) -> Expr:
    """Sum `x` over the axes along which `shape` broadcasts to it."""
    if x.shape == shape:
        return x
    padded = pad_shape(shape, x.ndim)
    if len(padded) > x.ndim or any(n not in (1, m) for n, m in zip(padded, x.shape, strict=True)):
        return defer(_UNBROADCAST, (x,), {"shape": shape})
    axes = tuple(axis for axis, size in enumerate(x.shape) if padded[axis] != size)
    return reshape(x.sum(axes) if axes else x, shape)
