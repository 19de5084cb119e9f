"""A ufunc's `reduce`, `accumulate` and `outer`."""

import operator
from typing import Any

import numpy as np

from ...core.dtypes import is_real
from ...ops.logsumexp import logsumexp
from ...ops.prefixes import logcumsumexp
from ...shape import Axis
from ..node.expr import Expr, as_expr
from ..node.face import HANDLERS, handles, unsupported
from .axes import moveaxis, ravel
from .elementwise import apply_ufunc, astype
from .reductions import accumulator

_REDUCTIONS = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


@handles("reduce")
def _reduce(ufunc: np.ufunc, array: Expr, axis: Axis = 0, **options: Any) -> Any:
    if ufunc is np.logaddexp and set(options) <= {"keepdims"}:
        return logsumexp(astype(array, np.exp(array).dtype), axis, **options)
    if ufunc not in _REDUCTIONS:
        raise unsupported(f"{ufunc.__name__}.reduce")
    return HANDLERS[_REDUCTIONS[ufunc]](array, axis, **options)


@handles("outer")
def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Expr:
    a, b = (astype(x, x.dtype) for x in map(as_expr, (a, b)))
    return apply_ufunc(ufunc, a[(..., *[None] * b.ndim)], b, **options)


@handles("accumulate")
def _accumulate(ufunc: np.ufunc, array: Expr, axis: int = 0, dtype: Any = None) -> Expr:
    if ufunc is np.add:
        return array.cumsum(axis, dtype)
    if ufunc not in (*_REDUCTIONS, np.logaddexp):
        raise unsupported(f"{ufunc.__name__}.accumulate")
    if ufunc is np.multiply:
        dtype = accumulator(array.dtype, dtype)
    array = astype(array, dtype or ufunc(array, array).dtype)
    if ufunc is np.logaddexp and is_real(array.dtype):
        return logcumsumexp(array, axis)
    return moveaxis(_scan(ufunc, moveaxis(array, axis, 0)), 0, axis)


def _scan(ufunc: np.ufunc, rows: Expr) -> Expr:
    """Accumulate pairs, then fill in between: linear work, and gradients that never divide."""
    count = operator.index(rows.shape[0])
    if count < 2:
        return rows
    odd = _scan(ufunc, ufunc(rows[:-1:2], rows[1::2]))
    even = ufunc(odd[: (count - 1) // 2], rows[2::2])
    return rows.at[1::2].set(odd).at[2::2].set(even)


@handles(np.cumprod)
def _cumprod(a: Expr, axis: int | None = None, dtype: Any = None) -> Expr:
    return _accumulate(np.multiply, ravel(a) if axis is None or not a.ndim else a, axis or 0, dtype)
