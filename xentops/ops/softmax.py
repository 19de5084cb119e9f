"""softmax and log_softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .._arrays import Array
from .._op import Op, Spec
from .._runtime import KERNELS
from ..shape import Axis, Shape
from . import softmax_numpy
from ._ambiguity import check_bias_axis, check_order
from ._arguments import (
    ARRAY_OR_NONE,
    accept_logits,
    accept_scale,
    hashable_axis,
    real_option,
)
from ._dtypes import DType, is_real, precision_of, result_dtype
from ._lazy_scale import with_scale
from ._results import deliver, writable_target
from ._rules import (
    Described,
    axis_bits,
    cached,
    check_bias_and_where,
    class_axes,
    describe,
    names_errors,
)
from .softmax_grad import LOG_SOFTMAX_GRAD, SOFTMAX_GRAD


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


@cached
def _cached_rule(direct: bool, function: str, shape: Shape, dtype: DType, *others: Any) -> Any:
    bias, _, axis, _ = others
    if direct:
        check_bias_axis(function, shape, axis, bias)
    return _rule(function, shape, dtype, *others)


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
        direct: bool = False,  # the user's own arguments, which may be ambiguous
    ) -> Any:
        ndim = x.ndim
        if bias is where is None:
            dtype, precision, axes = _plain_rule(name, ndim, x.dtype, axis, scale)
        else:
            dtype, precision, axes = _cached_rule(
                direct, name, x.shape, x.dtype, describe(bias), describe(where), axis, scale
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
        _inputs: Sequence[Any], y: Any, upstream: Any, _wanted: Any, axis: Axis, scale: float
    ) -> Sequence[Any]:
        dz = (LOG_SOFTMAX_GRAD if log else SOFTMAX_GRAD)(y, upstream, axis=axis)
        return logits_pullback(dz, scale)

    return Op(name, ("x", "bias", "where"), infer, impl, pullback, in_place=(0,))


def logits_pullback(dz: Any, scale: float) -> tuple[Any, Any, None]:
    """Turn the gradient for z into those for x, bias and where."""
    return dz if scale == 1 else dz * scale, dz, None


SOFTMAX = _softmax_op("softmax", log=False)
LOG_SOFTMAX = _softmax_op("log_softmax", log=True)


def _general_call(op: Op, x: Any, axis: Any, scale: Any, bias: Any, where: Any, out: Any) -> Any:
    check_order(op.name, {"x": x, "bias": bias, "where": where})
    number, axis = accept_scale(op.name, scale), hashable_axis(op.name, axis)
    x, bias, where = accept_logits(op.name, "x", x, bias, where)
    check_bias_axis(op.name, x.shape, axis, describe(bias))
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
        Added after scaling. Broadcasts to `x`; a vector that would also fit `axis`, if that is
        not the last, is refused as ambiguous.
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
        return SOFTMAX.impl(x, bias, where, axis, scale, out, True)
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
        return LOG_SOFTMAX.impl(x, bias, where, axis, scale, out, True)
    return _general_call(LOG_SOFTMAX, x, axis, scale, bias, where, out)
