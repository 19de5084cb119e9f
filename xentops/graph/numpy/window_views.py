"""`sliding_window_view`, which copies no window, and neither does its gradient."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...core.arrays import Array
from ...core.op import Op, plain
from ...core.specs import Axes, Spec
from ...ops.strong import times
from ...shape import Shape, ShapeError, as_shape, at_least, element_count
from ..node.expr import Expr
from ..node.face import handles
from .layout import one_axis


def _infer_windows(x: Expr, widths: Shape, axes: Axes) -> Spec:
    shape = list(x.shape)
    for axis, width in zip(axes, widths, strict=True):
        if not (at_least(width, 0) and at_least(shape[axis], width)):
            raise ShapeError(f"a window of {widths} does not fit the shape {x.shape}")
        shape[axis] = shape[axis] - width + 1
    return Spec((*shape, *widths), x.dtype)


def _overlap_add(g: Array, factor: Any, shape: Any, axes: Axes) -> Array:
    """Add each window of g, times `factor`, to where it was taken from."""
    total = np.zeros(shape, g.dtype)
    windows = sliding_window_view(total, g.shape[len(shape) :], axes, writeable=True)
    # One offset in all windows, or one whole window, holds no place twice. Take the fewer steps.
    fixed = tuple(range(len(shape), g.ndim))
    if len(set(axes)) == len(axes):
        fixed = min(fixed, axes, key=lambda side: element_count(g.shape[i] for i in side))
    front = range(len(fixed))
    windows, g = np.moveaxis(windows, fixed, front), np.moveaxis(g, fixed, front)
    factor = factor if factor is None else np.moveaxis(factor, fixed, front)
    for step in np.ndindex(g.shape[: len(fixed)]):
        part = windows[(*step, ...)]
        part += g[step] if factor is None else times(g[step], factor[step])
    return total


WINDOWS: Op = Op(
    "sliding_window_view",
    ("x",),
    plain(_infer_windows, lambda x, widths, axes: sliding_window_view(x, widths, axes)),
    lambda inputs, y, g, wanted, widths, axes: [
        OVERLAP_ADD(g, None, shape=inputs[0].shape, axes=axes)
    ],
    kind="view",
)
OVERLAP_ADD: Op = Op(
    "overlap_add",
    ("windows", "factor"),
    plain(lambda g, factor, shape, axes: Spec(shape, g.dtype), _overlap_add),
    lambda inputs, y, g, wanted, shape, axes: [
        WINDOWS(g, widths=inputs[0].shape[len(shape) :], axes=axes),
        None,
    ],
)


@handles(sliding_window_view)
def _sliding_window_view(x: Expr, window_shape: Any, axis: Any = None) -> Expr:
    widths = as_shape(window_shape)
    axes = tuple(one_axis(i, x.ndim) for i in np.ravel(range(x.ndim) if axis is None else axis))
    if len(widths) != len(axes):
        raise ShapeError(f"sliding_window_view: give a width for each of {len(axes)} axes")
    return WINDOWS(x, widths=widths, axes=axes)
