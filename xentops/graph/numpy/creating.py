"""Making arrays. The functions without an array argument are reached through `like=`."""

from typing import Any

import numpy as np

from ...shape import Size, ceil_div, is_symbolic, maximum
from ..node.expr import Expr, as_expr
from ..node.face import HANDLERS, handles
from .elementwise import astype, where
from .layout import arange, broadcast_to, zeros


@handles(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: Any = None
) -> Expr:
    dtype = as_expr(fill_value).dtype if dtype is None else dtype
    return broadcast_to(astype(fill_value, dtype), shape)


@handles(np.full_like)
def _full_like(a: Expr, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Expr:
    return full(a.shape if shape is None else shape, fill_value, dtype or a.dtype)


def _register_filled(value: int, new: Any, like: Any) -> None:
    handles(new)(
        lambda shape, dtype=float, order="C", device=None: full(shape, value, np.dtype(dtype))
    )
    handles(like)(lambda a, dtype=None, *, shape=None: _full_like(a, value, dtype, shape=shape))


_register_filled(0, np.zeros, np.zeros_like)
_register_filled(0, np.empty, np.empty_like)
_register_filled(1, np.ones, np.ones_like)


@handles(np.arange)
def _arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = None) -> Expr:
    start, stop = (0, start) if stop is None else (start, stop)
    if not is_symbolic((start, stop)):
        return as_expr(np.arange(start, stop, step, dtype=dtype))
    span = stop - start if step > 0 else start - stop
    values = arange(ceil_div(maximum(span, 0), abs(step)))
    return astype(values if (start, step) == (0, 1) else values * step + start, dtype or np.intp)


@handles(np.eye)
def _eye(
    N: Size, M: Any = None, k: int = 0, dtype: Any = float, order: str = "C", device: Any = None
) -> Expr:
    return astype(_offsets(N, N if M is None else M) == k, dtype)


def _offsets(rows: Size, columns: Size) -> Expr:
    """Return how far each entry of a matrix lies above the diagonal."""
    return arange(columns) - arange(rows)[:, None]


def _triangle(m: Expr, k: int, keeps: np.ufunc) -> Expr:
    rows, columns = m.shape * 2 if m.ndim == 1 else m.shape[-2:]
    return where(keeps(_offsets(rows, columns), k), m, zeros((), m.dtype))


HANDLERS[np.tril] = lambda m, k=0: _triangle(m, k, np.less_equal)
HANDLERS[np.triu] = lambda m, k=0: _triangle(m, k, np.greater_equal)
