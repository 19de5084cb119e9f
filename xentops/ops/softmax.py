"""softmax, log_softmax and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .._arrays import Array
from .._op import Op, Spec
from .._runtime import KERNELS
from ..shape import Axis, Shape
from . import softmax_numpy
from ._arguments import (
    ARRAY_OR_NONE,
    accept,
    accept_logits,
    accept_scale,
    hashable_axis,
    real_option,
)
from ._dtypes import DType, compute_dtype, is_real, precision_of, result_dtype
from ._lazy_scale import with_scale
from ._results import deliver, writable_target
from ._rules import (
    Described,
    axis_bits,
    cached,
    check_bias_and_where,
    check_broadcast,
    class_axes,
    describe,
    names_errors,
)


@names_errors
def _rule(
    _function: str,
    shape: Shape,
    dtype: DType,
    bias: Described,
    where: Described,
    axis: Axis,
    scale: float,
) -> tuple[DType, str | None, int]:
    dtype = result_dtype("x", dtype, numpy_path=True)
    axes = class_axes(axis, len(shape))
    check_logits(dtype, shape, bias, where, scale)
    return dtype, precision_of(dtype), axis_bits(axes)


def check_logits(dtype: DType, shape: Shape, bias: Described, where: Described, scale: Any) -> None:
    """Check the arguments that make z of an x with results of `dtype`."""
    real_option("scale", scale)
    wide_bias = bias is not None and not is_real(dtype) and np.can_cast(bias[1], dtype)
    check_bias_and_where(bias, where, "x", shape, numpy_path=wide_bias)


_cached_rule = cached(_rule)


@cached
def _plain_rule(function: str, ndim: int, dtype: DType, axis: Axis, scale: float) -> Any:
    """Without bias and where the sizes do not matter, which makes the lookup cheaper."""
    return _rule(function, (1,) * ndim, dtype, None, None, axis, scale)


def _softmax_op(name: str, log: bool) -> Op:
    def infer(x: Any, bias: Any, where: Any, axis: Axis, scale: float) -> Spec:
        dtype, _, _ = _rule(name, x.shape, x.dtype, describe(bias), describe(where), axis, scale)
        return Spec(x.shape, dtype)

    def impl(
        x: Array,
        bias: Array | None,
        where: Array | None,
        axis: Axis,
        scale: float,
        out: Array | None = None,
    ) -> Any:
        ndim = x.ndim
        if bias is where is None:
            dtype, precision, axes = _plain_rule(name, ndim, x.dtype, axis, scale)
        else:
            dtype, precision, axes = _cached_rule(
                name, x.shape, x.dtype, describe(bias), describe(where), axis, scale
            )
        result = out
        if out is not None:
            result = writable_target(name, out, x.shape, dtype, (x, bias), (where,))
        if precision is None:
            z = softmax_numpy.logits(x, bias, where, scale, dtype)
            return deliver(softmax_numpy.softmax(z, where, class_axes(axis, ndim), log), out)
        result = KERNELS[precision].softmax(x, bias, where, result, dtype, axes, scale, log)
        return result if (out is None and ndim) or result is out else deliver(result, out)

    def pullback(
        inputs: Sequence[Any], y: Any, upstream: Any, _wanted: Any, axis: Axis, scale: float
    ) -> Sequence[Any]:
        _, _, where = inputs
        dy = upstream if where is None else np.where(where, upstream, 0)
        return logits_pullback((LOG_SOFTMAX_GRAD if log else SOFTMAX_GRAD)(y, dy, axis=axis), scale)

    return Op(name, ("x", "bias", "where"), infer, impl, pullback, in_place=(0,))


def logits_pullback(dz: Any, scale: float) -> tuple[Any, Any, None]:
    """Turn the gradient for z into those for x, bias and where."""
    return dz if scale == 1 else dz * scale, dz, None


SOFTMAX = _softmax_op("softmax", log=False)
LOG_SOFTMAX = _softmax_op("log_softmax", log=True)


def _general_call(op: Op, x: Any, axis: Any, scale: Any, bias: Any, where: Any, out: Any) -> Any:
    x, where = accept_logits(op.name, "x", x, where)
    number, axis = accept_scale(op.name, scale), hashable_axis(op.name, axis)
    return with_scale(op, scale)(x, bias, where, axis=axis, scale=number, out=out)


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: Array | None = None,
) -> Any:
    """Return ``exp(z) / sum(exp(z))`` for ``z = scale * x + bias``, without overflow.

    Parameters
    ----------
    x : array_like
        Logits. The mask of a masked array acts as `where`.
    axis : int, tuple of ints or None
        The axes to normalise over; None means all.
    scale : float
        A temperature T is ``scale=1/T``.
    bias : array_like, optional
        Added after scaling. Broadcasts to `x`.
    where : array_like of bool, optional
        Entries outside it are absent, whatever they hold, and get 0. Broadcasts to `x`.
    out : ndarray, optional
        Receives the result. It may be `x`.

    Returns
    -------
    ndarray
        Of the shape of `x`. Integers give float64; floats keep their dtype. A row that holds NaN
        or +inf, or only -inf, is NaN.

    Examples
    --------
    >>> xo.softmax([[0.0, 0.0], [1000.0, 1000.0 + np.log(3)]]).round(2)
    array([[0.5 , 0.5 ],
           [0.25, 0.75]])
    >>> xo.softmax([1.0, np.nan, 1.0], where=[True, False, True])
    array([0.5, 0. , 0.5])
    """
    if (
        type(x) is ndarray
        and type(axis) is int
        and type(scale) is float
        and (bias is where is None or {type(bias), type(where)} <= ARRAY_OR_NONE)
    ):
        return SOFTMAX.impl(x, bias, where, axis, scale, out)
    return _general_call(SOFTMAX, x, axis, scale, bias, where, out)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: Array | None = None,
) -> Any:
    """Return ``z - logsumexp(z)`` for ``z = scale * x + bias``, keeping the winner's digits.

    Parameters
    ----------
    x, axis, scale, bias, where, out
        As for `softmax`. Entries outside `where` get -inf.

    Returns
    -------
    ndarray
        Of the shape of `x`.

    Examples
    --------
    >>> xo.log_softmax([0.0, -40.0])
    array([-4.24835426e-18, -4.00000000e+01])
    """
    if (
        type(x) is ndarray
        and type(axis) is int
        and type(scale) is float
        and (bias is where is None or {type(bias), type(where)} <= ARRAY_OR_NONE)
    ):
        return LOG_SOFTMAX.impl(x, bias, where, axis, scale, out)
    return _general_call(LOG_SOFTMAX, x, axis, scale, bias, where, out)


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
    centred = dy - np.sum(y * dy, axis=axes, keepdims=True)
    for_y = upstream * centred - dy * np.sum(upstream * y, axis=axes, keepdims=True)
    return for_y, SOFTMAX_GRAD(y, upstream, axis=axis)


def _log_softmax_grad_pullback(
    inputs: Sequence[Any], _output: Any, upstream: Any, _wanted: Any, axis: Axis
) -> Sequence[Any]:
    y, dy = inputs
    axes = class_axes(axis, y.ndim)
    weighted = upstream * np.exp(y)
    total = np.sum(np.broadcast_to(dy, y.shape), axis=axes, keepdims=True)
    return -weighted * total, upstream - np.sum(weighted, axis=axes, keepdims=True)


SOFTMAX_GRAD = _grad_op("softmax_grad", False, _softmax_grad_pullback)
LOG_SOFTMAX_GRAD = _grad_op("log_softmax_grad", True, _log_softmax_grad_pullback)


def _call_grad(op: Op, y: Any, dy: Any, axis: Any, out: Array | None) -> Any:
    if type(y) is type(dy) is ndarray and type(axis) is int:
        return op.impl(y, dy, axis, out)
    y, dy = accept(op.name, "y", y), accept(op.name, "dy", dy)
    return op(y, dy, axis=hashable_axis(op.name, axis), out=out)


def softmax_grad(y: ArrayLike, dy: ArrayLike, axis: Axis = -1, *, out: Array | None = None) -> Any:
    """Return ``y * (dy - sum(y * dy))``, the gradient for the input of `softmax`.

    Parameters
    ----------
    y : array_like
        The output of `softmax`.
    dy : array_like
        The gradient for `y`. Broadcasts to it.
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
