"""Elementwise functions that are not ufuncs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..node.expr import Expr, as_expr
from ..node.face import HANDLERS, handles
from .elementwise import astype, result_type, where


@handles(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = as_expr(a)
    for limit, bound in (
        (a_min, np.maximum),
        (min, np.maximum),
        (a_max, np.minimum),
        (max, np.minimum),
    ):
        if type(limit) is int and a.dtype.kind in "iu":  # one past the dtype's range limits nothing
            info = np.iinfo(a.dtype)
            limit = (
                None if (limit < info.min if bound is np.maximum else limit > info.max) else limit
            )
        a = a if limit is None else bound(a, limit)
    return a


@handles(np.nan_to_num)
def _nan_to_num(
    x: Expr, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Expr:
    if not copy:
        raise TypeError(
            "nan_to_num: copy=False would write to a lazy value; use the result instead"
        )
    if x.dtype.kind in "biu":
        return x
    x, largest = real(x, "nan_to_num"), np.finfo(x.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return astype(where(x != x, nan, where(np.isinf(x), where(x > 0, high, low), x)), x.dtype)


@handles(np.real)
def real(val: Expr, caller: str = "real") -> Expr:
    if val.dtype.kind == "c":
        raise TypeError(f"{caller} is not supported on complex lazy values")
    return val


@handles(np.round, np.around)
def _round(a: Expr, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    power = 10.0 ** abs(decimals)
    return (
        np.rint(a * power) / power if decimals >= 0 else astype(np.rint(a / power) * power, a.dtype)
    )


@handles(np.isclose)
def _isclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    finite = np.isfinite(a) & np.isfinite(b)
    x, y = where(finite, a, 0.0), where(finite, b, 0.0)
    same = (a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b
    return where(finite, abs(x - y) <= atol + rtol * abs(y), same)


@handles(np.select)
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise ValueError("select: condlist and choicelist must have the same length")
    default = astype(default, result_type(*choicelist, default))
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = where(condition, choice, default)
    return default


HANDLERS[np.isposinf] = lambda x: x == np.inf
HANDLERS[np.isneginf] = lambda x: x == -np.inf
HANDLERS[np.iscomplexobj] = lambda x: x.dtype.kind == "c"
HANDLERS[np.isrealobj] = lambda x: x.dtype.kind != "c"
