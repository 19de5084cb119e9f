"""Picking entries by position or by rank."""

from typing import Any

import numpy as np

from ...shape import ShapeError, minimum
from ..node.expr import Expr, as_expr
from ..node.face import handles
from .axes import moveaxis
from .elementwise import astype
from .layout import arange, one_axis, reshape, zeros


@handles(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Expr:
    a = reshape(a, -1) if axis is None or not np.ndim(a) else as_expr(a)
    axis = one_axis(axis or 0, a.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take: mode must be 'raise', 'wrap' or 'clip', got {mode!r}")
    if mode != "raise" or as_expr(indices).dtype == bool:
        indices = astype(indices, np.intp, casting="same_kind")
    if mode != "raise":
        indices = indices % a.shape[axis] if mode == "wrap" else indices.clip(0, a.shape[axis] - 1)
    return a[(slice(None),) * axis + (indices,)]


@handles(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Expr:
    arr, indices = reshape(arr, -1) if axis is None else as_expr(arr), as_expr(indices)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"take_along_axis: indices must be integers, got {indices.dtype}")
    if indices.ndim != arr.ndim:
        raise ShapeError(f"take_along_axis: shapes {arr.shape} and {indices.shape} differ in rank")
    key = [reshape(arange(n), (n,) + (1,) * (arr.ndim - 1 - i)) for i, n in enumerate(arr.shape)]
    key[one_axis(axis or 0, arr.ndim)] = indices
    return arr[tuple(key)]


@handles(np.sort)
def _sort(a: Expr, axis: int | None = -1, kind: str | None = None, *, stable: Any = None) -> Expr:
    return take_along_axis(a, a.argsort(axis, kind, stable=stable), axis)


@handles(np.diagonal)
def diagonal(a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    corner = moveaxis(a, (axis1, axis2), (-2, -1))[
        ..., max(-offset, 0) or None :, max(offset, 0) or None :
    ]
    positions = arange(minimum(*corner.shape[-2:]))
    return corner[(slice(None),) * (a.ndim - 2) + (positions, positions)]


@handles(np.diag)
def _diag(v: Expr, k: int = 0) -> Expr:
    if v.ndim == 2:
        return diagonal(v, k)
    (size,) = v.shape
    place = arange(size) + max(-k, 0), arange(size) + max(k, 0)
    return zeros((size + abs(k),) * 2, v.dtype).at[place].set(v)
