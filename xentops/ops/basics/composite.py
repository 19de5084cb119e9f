"""NumPy functions that are written in terms of the ops, and so need no pullback."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._array_methods import HANDLERS, handles
from ..._op import Expr, as_expr
from ...shape import (
    Axis,
    ShapeError,
    Size,
    as_shape,
    as_size,
    broadcast_shapes,
    ceil_div,
    element_count,
    is_symbolic,
    maximum,
    minimum,
    normalize_axes,
    reduce_shape,
)
from .elementwise import astype, where
from .layout import arange, broadcast_to, concatenate, one_axis, reshape, transpose, zeros
from .products import tensordot

_ALL = slice(None)

HANDLERS[np.shape] = lambda a: a.shape
HANDLERS[np.ndim] = lambda a: a.ndim
HANDLERS[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
HANDLERS[np.copy] = lambda a, order="K": a


# Making arrays. Those without an array argument are reached through `like=`.


@handles(np.full)
def _full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: Any = None
) -> Expr:
    dtype = as_expr(fill_value).dtype if dtype is None else dtype
    return broadcast_to(astype(fill_value, dtype), shape)


@handles(np.full_like)
def _full_like(a: Expr, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Expr:
    return _full(a.shape if shape is None else shape, fill_value, dtype or a.dtype)


def _register_filled(value: int, new: Any, like: Any) -> None:
    handles(new)(
        lambda shape, dtype=float, order="C", device=None: _full(shape, value, np.dtype(dtype))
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


HANDLERS[np.tril] = lambda m, k=0: where(_offsets(*m.shape[-2:]) <= k, m, zeros((), m.dtype))
HANDLERS[np.triu] = lambda m, k=0: where(_offsets(*m.shape[-2:]) >= k, m, zeros((), m.dtype))


# Axes


@handles(np.ravel)
def _ravel(a: Expr, order: str = "C") -> Expr:
    return reshape(a, -1, order)


@handles(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Expr:
    a = as_expr(a)
    ndim = a.ndim + np.size(axis)
    axes, sizes = normalize_axes(axis, ndim), iter(a.shape)
    return reshape(a, [1 if i in axes else next(sizes) for i in range(ndim)])


@handles(np.squeeze)
def _squeeze(a: Expr, axis: Axis = None) -> Expr:
    """Without `axis`, named sizes stay: a node's rank cannot depend on how they are bound."""
    ones = [i for i, size in enumerate(a.shape) if size == 1]
    axes = ones if axis is None else normalize_axes(axis, a.ndim)
    if any(i not in ones and not is_symbolic(a.shape[i]) for i in axes):
        raise ShapeError(f"squeeze: axis {axis} of shape {a.shape} must have length 1")
    return reshape(a, reduce_shape(a.shape, axes))


@handles(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Expr, ...]:
    shape = broadcast_shapes(*map(np.shape, args))
    return tuple(broadcast_to(a, shape) for a in args)


@handles(np.atleast_1d)
def _atleast_1d(a: Any) -> Expr:
    return a if (a := as_expr(a)).ndim else a[None]


@handles(np.atleast_2d)
def _atleast_2d(a: Any) -> Expr:
    return a if (a := _atleast_1d(a)).ndim > 1 else a[None]


@handles(np.swapaxes)
def _swapaxes(a: Expr, axis1: int, axis2: int) -> Expr:
    i, j = one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    return transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


@handles(np.moveaxis)
def _moveaxis(a: Expr, source: Any, destination: Any) -> Expr:
    # NumPy works out the order on an empty array whose lengths number the axes.
    return transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@handles(np.flip)
def _flip(m: Expr, axis: Axis = None) -> Expr:
    axes = normalize_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1) if i in axes else _ALL for i in range(m.ndim))]


# Joining, splitting and repeating


@handles(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> Expr:
    return concatenate([_expand_dims(a, axis) for a in arrays], axis)


@handles(np.vstack)
def _vstack(tup: Sequence[Any]) -> Expr:
    return concatenate([_atleast_2d(a) for a in tup])


@handles(np.hstack)
def _hstack(tup: Sequence[Any]) -> Expr:
    parts = [_atleast_1d(a) for a in tup]
    return concatenate(parts, int(parts[0].ndim > 1))


@handles(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Expr:
    return concatenate([a if np.ndim(a) > 1 else reshape(a, (-1, 1)) for a in tup], 1)


HANDLERS[np.append] = lambda arr, values, axis=None: concatenate([arr, values], axis)


@handles(np.roll)
def _roll(a: Expr, shift: int, axis: int | None = None) -> Expr:
    flat = _ravel(a) if axis is None else a
    size = flat.shape[one_axis(axis or 0, flat.ndim)]
    return reshape(_take(flat, (arange(size) - operator.index(shift)) % size, axis or 0), a.shape)


@handles(np.split)
def _split(ary: Expr, indices_or_sections: Any, axis: int = 0) -> list[Expr]:
    axis = one_axis(axis, ary.ndim)
    before = (_ALL,) * axis
    if np.ndim(indices_or_sections):
        ends = itertools.pairwise([None, *indices_or_sections, None])
        return [ary[(*before, slice(*pair))] for pair in ends]
    count, shape = indices_or_sections, ary.shape
    sections = reshape(ary, (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]))
    return [sections[(*before, i)] for i in range(count)]


@handles(np.repeat)
def _repeat(a: Expr, repeats: Any, axis: int | None = None) -> Expr:
    a = _ravel(a) if axis is None else a
    axis = one_axis(axis or 0, a.ndim)
    if np.ndim(repeats):
        return _take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    copies = broadcast_to(_expand_dims(a, axis + 1), (*before, size, repeats, *after))
    return reshape(copies, (*before, size * as_size(repeats), *after))


@handles(np.tile)
def _tile(A: Expr, reps: Any) -> Expr:
    counts = as_shape(reps)
    tiled = A[(None,) * (len(counts) - A.ndim)]
    for axis, count in enumerate(counts, tiled.ndim - len(counts)):
        before, size, after = tiled.shape[:axis], tiled.shape[axis], tiled.shape[axis + 1 :]
        copies = broadcast_to(_expand_dims(tiled, axis), (*before, count, size, *after))
        tiled = reshape(copies, (*before, count * size, *after))
    return tiled


@handles(np.pad)
def _pad(array: Expr, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Expr:
    if mode != "constant" or np.ndim(constant_values):
        raise TypeError("pad: lazy values support only mode='constant' with a single value")
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    if np.min(widths, initial=0) < 0:
        raise ValueError(f"pad: pad_width must not be negative, got {pad_width}")
    shape = [size + sum(pair) for size, pair in zip(array.shape, widths, strict=True)]
    inside = tuple(slice(before, -after or None) for before, after in widths)
    return _full(shape, constant_values, array.dtype).at[inside].set(array)


# Selecting


@handles(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> Expr:
    a = reshape(a, -1) if axis is None else as_expr(a)
    if as_expr(indices).dtype == bool:
        indices = astype(indices, np.intp)
    return a[(_ALL,) * one_axis(axis or 0, a.ndim) + (indices,)]


@handles(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Expr:
    arr, indices = reshape(arr, -1) if axis is None else as_expr(arr), as_expr(indices)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"take_along_axis: indices must be integers, got {indices.dtype}")
    if indices.ndim != arr.ndim:
        raise ShapeError(f"take_along_axis: shapes {arr.shape} and {indices.shape} differ in rank")
    key = [reshape(arange(n), (n,) + (1,) * (arr.ndim - 1 - i)) for i, n in enumerate(arr.shape)]
    key[one_axis(axis or 0, arr.ndim)] = indices
    return arr[tuple(key)]


@handles(np.sort)
def _sort(a: Expr, axis: int | None = -1) -> Expr:
    return _take_along_axis(a, a.argsort(axis), axis)


@handles(np.diagonal)
def _diagonal(a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    corner = _moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    positions = arange(minimum(*corner.shape[-2:]))
    return corner[..., positions, positions]


@handles(np.diag)
def _diag(v: Expr, k: int = 0) -> Expr:
    if v.ndim == 2:
        return _diagonal(v, k)
    (size,) = v.shape
    place = arange(size) + max(-k, 0), arange(size) + max(k, 0)
    return zeros((size + abs(k),) * 2, v.dtype).at[place].set(v)


@handles(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = as_expr(a)
    for limit, bound in (
        (a_min, np.maximum),
        (min, np.maximum),
        (a_max, np.minimum),
        (max, np.minimum),
    ):
        a = a if limit is None else bound(a, limit)
    return a


@handles(np.nan_to_num)
def _nan_to_num(x: Expr, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Expr:
    if x.dtype.kind in "biu":
        return x
    x, largest = _real(x, "nan_to_num"), np.finfo(x.dtype).max
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return astype(where(x != x, nan, where(np.isinf(x), where(x > 0, high, low), x)), x.dtype)


@handles(np.real)
def _real(val: Expr, caller: str = "real") -> Expr:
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
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    finite = np.isfinite(a) & np.isfinite(b)
    x, y = where(finite, a, 0.0), where(finite, b, 0.0)
    return where(finite, abs(x - y) <= atol + rtol * abs(y), a == b)


# Statistics and products


@handles(np.count_nonzero)
def _count_nonzero(a: Expr, axis: Axis = None, *, keepdims: bool = False) -> Expr:
    return astype(a, bool).sum(axis, np.intp, keepdims=keepdims)


@handles(np.trace)
def _trace(a: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    return _diagonal(a, offset, axis1, axis2).sum(-1)


@handles(np.diff)
def _diff(a: Expr, n: int = 1, axis: int = -1) -> Expr:
    before = (_ALL,) * one_axis(axis, a.ndim)
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@handles(np.var)
def _var(a: Expr, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Expr:
    count = element_count(a.shape[i] for i in normalize_axes(axis, a.ndim))
    squares = _squared_magnitude(a - a.mean(axis, keepdims=True))
    mean = squares.mean(axis, keepdims=keepdims)
    return mean * count / maximum(count - ddof, 0) if ddof else mean


@handles(np.std)
def _std(a: Expr, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(_var(a, axis, ddof=ddof, keepdims=keepdims))


def _squared_magnitude(a: Expr) -> Any:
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


@handles(np.linalg.norm)
def _norm(x: Expr, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    x = astype(x, float) if x.dtype.kind in "biu" else x
    is_vector = len(normalize_axes(axis, x.ndim)) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        return np.sqrt(_squared_magnitude(x).sum(axis, keepdims=keepdims))
    if not is_vector or ord in (0, -np.inf):
        raise TypeError(f"linalg.norm with ord={ord!r} is not supported on these lazy values")
    if ord == np.inf:
        return abs(x).max(axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


HANDLERS[np.outer] = lambda a, b: reshape(a, (-1, 1)) * reshape(b, (1, -1))


HANDLERS[np.vdot] = lambda a, b: _real(reshape(a, -1), "vdot") @ reshape(b, -1)


@handles(np.inner)
def _inner(a: Any, b: Any) -> Expr:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else as_expr(a).dot(b)
