"""Joining, splitting, repeating and padding."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...shape import ShapeError, as_shape, as_size, at_least, minimum
from ..node.expr import Expr, as_expr
from ..node.face import HANDLERS, handles, newer
from .axes import atleast_1d, atleast_2d, atleast_3d, expand_dims, moveaxis, ravel
from .creating import full
from .elementwise import astype
from .layout import arange, broadcast_to, concatenate, one_axis, reshape
from .selecting import take


@handles(np.stack)
def _stack(
    arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Expr:
    return concatenate([expand_dims(a, axis) for a in arrays], axis, dtype=dtype, casting=casting)


@handles(np.vstack)
def _vstack(tup: Sequence[Any], **options: Any) -> Expr:
    return concatenate([atleast_2d(a) for a in tup], **options)


@handles(np.hstack)
def _hstack(tup: Sequence[Any], **options: Any) -> Expr:
    parts = [atleast_1d(a) for a in tup]
    return concatenate(parts, int(parts[0].ndim > 1), **options)


@handles(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Expr:
    return concatenate([a if np.ndim(a) > 1 else reshape(a, (-1, 1)) for a in tup], 1)


HANDLERS[np.dstack] = lambda tup: concatenate([atleast_3d(a) for a in tup], 2)
HANDLERS[np.append] = lambda arr, values, axis=None: concatenate([arr, values], axis)


@handles(np.roll)
def _roll(a: Expr, shift: Any, axis: Any = None) -> Expr:
    if axis is None:
        return reshape(_roll(ravel(a), shift, 0), a.shape)
    for step, i in np.broadcast(shift, axis):
        size = a.shape[one_axis(i, a.ndim)]
        a = take(a, (arange(size) - operator.index(step)) % size, i)
    return a


def _between(a: Expr, cuts: Sequence[Any], axis: int) -> list[Expr]:
    before = (slice(None),) * one_axis(axis, a.ndim)
    return [a[(*before, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None])]


@handles(np.split)
def _split(ary: Expr, indices_or_sections: Any, axis: int = 0) -> list[Expr]:
    axis = one_axis(axis, ary.ndim)
    before = (slice(None),) * axis
    if np.ndim(indices_or_sections):
        return _between(ary, indices_or_sections, axis)
    count, shape = indices_or_sections, ary.shape
    sections = reshape(ary, (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]))
    return [sections[(*before, i)] for i in range(count)]


@handles(np.array_split)
def _array_split(ary: Expr, indices_or_sections: Any, axis: int = 0) -> list[Expr]:
    if np.ndim(indices_or_sections):
        return _split(ary, indices_or_sections, axis)
    if indices_or_sections < 1:
        raise ValueError(f"array_split: there must be a section, got {indices_or_sections}")
    size, count = ary.shape[one_axis(axis, ary.ndim)], indices_or_sections
    ends = [i * (size // count) + minimum(i, size % count) for i in range(1, count)]
    return _between(ary, ends, axis)


@handles(np.vsplit)
def _vsplit(ary: Expr, indices_or_sections: Any) -> list[Expr]:
    if ary.ndim < 2:
        raise ShapeError(f"vsplit: shape {ary.shape} must have at least two axes")
    return _split(ary, indices_or_sections)


HANDLERS[np.hsplit] = lambda ary, indices_or_sections: _split(
    ary, indices_or_sections, int(ary.ndim > 1)
)
HANDLERS[newer(np, "unstack")] = lambda x, *, axis=0: tuple(moveaxis(x, axis, 0))


@handles(np.repeat)
def _repeat(a: Expr, repeats: Any, axis: int | None = None) -> Expr:
    a = ravel(a) if axis is None or not a.ndim else a
    axis = one_axis(axis or 0, a.ndim)
    if np.ndim(repeats):
        return take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(a, axis + 1), (*before, size, repeats, *after))
    return reshape(copies, (*before, size * as_size(repeats), *after))


@handles(np.tile)
def _tile(A: Expr, reps: Any) -> Expr:
    counts = as_shape(reps)
    tiled = A[(None,) * (len(counts) - A.ndim)]
    for axis, count in enumerate(counts, tiled.ndim - len(counts)):
        before, size, after = tiled.shape[:axis], tiled.shape[axis], tiled.shape[axis + 1 :]
        copies = broadcast_to(expand_dims(tiled, axis), (*before, count, size, *after))
        tiled = reshape(copies, (*before, count * size, *after))
    return tiled


@handles(np.pad)
def _pad(array: Expr, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Expr:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TypeError(f"pad: lazy values do not support mode={mode!r}")
    if np.ndim(constant_values):
        raise TypeError("pad: lazy values support only a single value in constant_values")
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    if np.min(widths, initial=0) < 0:
        raise ValueError(f"pad: pad_width must not be negative, got {pad_width}")
    if mode != "constant":
        for axis, pair in enumerate(widths):
            if any(pair):
                positions = np.arange(operator.index(array.shape[axis]))
                array = take(array, np.pad(positions, pair, mode), axis)
        return array
    shape = [size + sum(pair) for size, pair in zip(array.shape, widths, strict=True)]
    inside = tuple(slice(before, -after or None) for before, after in widths)
    return full(shape, constant_values, array.dtype).at[inside].set(array)


@handles(np.insert)
def _insert(arr: Any, obj: int, values: Any, axis: int | None = None) -> Expr:
    if np.ndim(obj) or isinstance(obj, slice):
        raise TypeError("insert: lazy values support only a single position")
    arr = reshape(arr, -1) if axis is None else as_expr(arr)
    axis = one_axis(axis or 0, arr.ndim)
    if not (at_least(arr.shape[axis], obj) and at_least(arr.shape[axis], -obj)):
        raise IndexError(f"insert: index {obj} is out of bounds for shape {arr.shape}")
    new = astype(values, arr.dtype)
    new = moveaxis(new[(None,) * (arr.ndim - new.ndim)], 0, axis)
    new = broadcast_to(new, (*arr.shape[:axis], new.shape[axis], *arr.shape[axis + 1 :]))
    before, after = _split(arr, [obj], axis)
    return concatenate([before, new, after], axis)


@handles(np.delete)
def _delete(arr: Expr, obj: Any, axis: int | None = None) -> Expr:
    if isinstance(obj, Expr):
        raise TypeError("delete: the positions must not be lazy, since the shape depends on them")
    size = arr.size if axis is None else arr.shape[one_axis(axis, arr.ndim)]
    return take(arr, np.delete(np.arange(operator.index(size)), obj), axis)


@handles(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False, copy: bool = True) -> Any:
    # NumPy tells each vector's axis, on stand-ins of length 0.
    layouts = np.meshgrid(*[[]] * len(xi), indexing=indexing, sparse=True)  # type: ignore[call-overload]
    grids = [reshape(x, [n or -1 for n in like.shape]) for x, like in zip(xi, layouts, strict=True)]
    return tuple(grids) if sparse else np.broadcast_arrays(*grids)
