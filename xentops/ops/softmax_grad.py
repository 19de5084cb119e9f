"""The gradients of softmax and log_softmax, from their outputs."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..core.dtypes import kernels_for, result_dtype
from ..core.op import Binding, Op
from ..core.options import axis_option
from ..core.results import deliver, writable_target
from ..core.specs import Spec, axis_bits, check_broadcast, class_axes
from ..shape import Axis
from .strong import times


def _bind(log: bool, y: Spec, dy: Spec, axis: Axis) -> Binding:
    name, shape, dtype = "log_" * log + "softmax_grad", y.shape, result_dtype("y", y.dtype)
    result_dtype("dy", dy.dtype)
    check_broadcast("dy", dy.shape, "y", shape)
    kernel, bits = kernels_for(dtype).softmax_grad, axis_bits(class_axes(axis, y.ndim))

    def run(y: Array, dy: Array, out: Any = None) -> Any:
        result = None if out is None else writable_target(name, out, shape, dtype, (y, dy))
        return deliver(kernel(y, dy, result, dtype, bits, log), out)

    return Spec(shape, dtype), run


def _pullback(inputs: Any, _output: Any, upstream: Any, _wanted: Any, axis: Axis) -> Any:
    y, dy = inputs
    axes = class_axes(axis, y.ndim)
    centred = dy - np.sum(times(y, dy), axis=axes, keepdims=True)
    for_y = times(upstream, centred) - times(dy, times(upstream, y).sum(axes, keepdims=True))
    return for_y, SOFTMAX_GRAD(y, upstream, axis=axis)


def _log_pullback(inputs: Any, _output: Any, upstream: Any, _wanted: Any, axis: Axis) -> Any:
    y, dy = inputs
    axes = class_axes(axis, y.ndim)
    upstream, dy = (np.where(y == -np.inf, 0, x) for x in (upstream, dy))  # absent entries
    weighted = times(upstream, np.exp(y))
    for_dy = np.where(y == -np.inf, 0, upstream - np.sum(weighted, axis=axes, keepdims=True))
    return times(weighted, -np.sum(dy, axis=axes, keepdims=True)), for_dy


SOFTMAX_GRAD, LOG_SOFTMAX_GRAD = (
    Op(
        "log_" * log + "softmax_grad",
        ("y", "dy"),
        partial(_bind, log),
        _log_pullback if log else _pullback,
        kind="rows",
        options={"axis": axis_option},
        in_place=(0, 1),
    )
    for log in (False, True)
)


def softmax_grad(y: ArrayLike, dy: ArrayLike, axis: Axis = -1, *, out: Array | None = None) -> Any:
    """Return ``y * (dy - sum(y * dy))``, the gradient for the input of `softmax`.

    Parameters
    ----------
    y : array_like
        The output of `softmax`.
    dy : array_like
        The gradient for `y`. Broadcasts to it. An entry of probability 0 is absent: its `dy` is
        not read, and its result is 0.
    axis : int, tuple of ints or None
        As given to `softmax`.
    out : ndarray, optional
        Receives the result. It may be `y` or `dy`.

    Returns
    -------
    ndarray
        Of the shape and dtype of `y`.

    Examples
    --------
    >>> xo.softmax_grad([0.5, 0.5], [1.0, 0.0])
    array([ 0.25, -0.25])
    """
    return SOFTMAX_GRAD.call((y, dy), (axis,), out)


def log_softmax_grad(
    y: ArrayLike, dy: ArrayLike, axis: Axis = -1, *, out: Array | None = None
) -> Any:
    """Return ``dy - exp(y) * sum(dy)``, the gradient for the input of `log_softmax`.

    Parameters
    ----------
    y : array_like
        The output of `log_softmax`.
    dy, axis, out
        As for `softmax_grad`.

    Returns
    -------
    ndarray
        Of the shape and dtype of `y`.

    Examples
    --------
    >>> xo.log_softmax_grad(np.log([0.5, 0.5]), [1.0, 0.0])
    array([ 0.5, -0.5])
    """
    return LOG_SOFTMAX_GRAD.call((y, dy), (axis,), out)
