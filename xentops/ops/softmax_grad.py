"""The gradients of softmax and log_softmax, from their outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .._arrays import Array
from .._op import Op, Spec, accept
from .._runtime import KERNELS
from ..shape import Axis, Shape
from ._ambiguity import check_order
from ._arguments import hashable_axis
from ._dtypes import DType, compute_dtype, result_dtype
from ._results import deliver, writable_target
from ._rules import (
    axis_bits,
    cached,
    check_broadcast,
    class_axes,
    names_errors,
)
from ._strong import times


@names_errors
def _grad_rule(
    _function: str, shape: Shape, dtype: DType, dy_shape: Shape, dy_dtype: DType, axis: Axis
) -> tuple[DType, str, int]:
    dtype = result_dtype("y", dtype)
    result_dtype("dy", dy_dtype)
    check_broadcast("dy", dy_shape, "y", shape)
    return dtype, compute_dtype(dtype).name, axis_bits(class_axes(axis, len(shape)))


_cached_grad_rule = cached(_grad_rule)


def _grad_op(name: str, log: bool, pullback: Callable[..., Sequence[Any]]) -> Op:
    def infer(y: Any, dy: Any, axis: Axis) -> Spec:
        return Spec(y.shape, _grad_rule(name, y.shape, y.dtype, dy.shape, dy.dtype, axis)[0])

    def impl(y: Array, dy: Array, axis: Axis, out: Array | None = None) -> Any:
        dtype, precision, axes = _cached_grad_rule(name, y.shape, y.dtype, dy.shape, dy.dtype, axis)
        result = None if out is None else writable_target(name, out, y.shape, dtype, (y, dy))
        return deliver(KERNELS[precision].softmax_grad(y, dy, result, dtype, axes, log), out)

    return Op(name, ("y", "dy"), infer, impl, pullback, in_place=(0, 1))


def _softmax_grad_pullback(
    inputs: Sequence[Any], _output: Any, upstream: Any, _wanted: Any, axis: Axis
) -> Sequence[Any]:
    y, dy = inputs
    axes = class_axes(axis, y.ndim)
    centred = dy - np.sum(times(y, dy), axis=axes, keepdims=True)
    for_y = times(upstream, centred) - times(dy, times(upstream, y).sum(axes, keepdims=True))
    return for_y, SOFTMAX_GRAD(y, upstream, axis=axis)


def _log_softmax_grad_pullback(
    inputs: Sequence[Any], _output: Any, upstream: Any, _wanted: Any, axis: Axis
) -> Sequence[Any]:
    y, dy = inputs
    axes = class_axes(axis, y.ndim)
    upstream, dy = (np.where(y == -np.inf, 0, x) for x in (upstream, dy))  # absent entries
    weighted = times(upstream, np.exp(y))
    for_dy = np.where(y == -np.inf, 0, upstream - np.sum(weighted, axis=axes, keepdims=True))
    return times(weighted, -np.sum(dy, axis=axes, keepdims=True)), for_dy


SOFTMAX_GRAD = _grad_op("softmax_grad", False, _softmax_grad_pullback)
LOG_SOFTMAX_GRAD = _grad_op("log_softmax_grad", True, _log_softmax_grad_pullback)


def _call_grad(op: Op, y: Any, dy: Any, axis: Any, out: Array | None) -> Any:
    if type(y) is type(dy) is ndarray and type(axis) is int:
        return op.impl(y, dy, axis, out)
    check_order(op.name, {"y": y, "dy": dy})
    y, dy = accept(op.name, "y", y), accept(op.name, "dy", dy)
    return op(y, dy, axis=hashable_axis(op.name, axis), out=out)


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
    return _call_grad(SOFTMAX_GRAD, y, dy, axis, out)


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
    return _call_grad(LOG_SOFTMAX_GRAD, y, dy, axis, out)
