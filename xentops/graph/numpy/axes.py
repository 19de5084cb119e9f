"""Asking about axes, and adding, dropping and moving them."""

from typing import Any

import numpy as np

from ...shape import Axis, ShapeError, broadcast_shapes, is_symbolic, normalize_axes, reduce_shape
from ..node.expr import Expr, as_expr
from ..node.face import HANDLERS, handles, newer
from .layout import broadcast_to, one_axis, reshape, transpose

HANDLERS[np.shape] = lambda a: a.shape
HANDLERS[np.ndim] = lambda a: a.ndim
HANDLERS[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
HANDLERS[np.copy] = lambda a, order="K": a


@handles(np.ravel)
def ravel(a: Expr, order: str = "C") -> Expr:
    return reshape(a, -1, order)


@handles(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Expr:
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


def atleast_1d(a: Any) -> Expr:
    return a if (a := as_expr(a)).ndim else a[None]


def atleast_2d(a: Any) -> Expr:
    return a if (a := atleast_1d(a)).ndim > 1 else a[None]


def atleast_3d(a: Any) -> Expr:
    return a if (a := atleast_2d(a)).ndim > 2 else a[..., None]


def _for_each(function: Any) -> Any:
    return lambda *arys: function(*arys) if len(arys) == 1 else tuple(map(function, arys))


for _function in atleast_1d, atleast_2d, atleast_3d:
    handles(getattr(np, _function.__name__))(_for_each(_function))


@handles(np.swapaxes)
def _swapaxes(a: Expr, axis1: int, axis2: int) -> Expr:
    i, j = one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    return transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


@handles(np.moveaxis)
def moveaxis(a: Expr, source: Any, destination: Any) -> Expr:
    # NumPy works out the order on an empty array whose lengths number the axes.
    return transpose(a, np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


@handles(np.flip)
def _flip(m: Expr, axis: Axis = None) -> Expr:
    axes = normalize_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1) if i in axes else slice(None) for i in range(m.ndim))]


HANDLERS[np.flipud] = lambda m: _flip(m, 0)
HANDLERS[np.fliplr] = lambda m: _flip(m, 1)
HANDLERS[newer(np, "matrix_transpose")] = lambda x: x.mT
