"""The entropy of a softmax."""

from functools import partial
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ..core.arrays import Array
from ..core.dtypes import kernels_for, result_dtype
from ..core.op import Binding, Op
from ..core.options import axis_option, scale_option
from ..core.results import deliver, new_rows
from ..core.specs import Spec, axis_bits, check_logits, class_axes
from ..shape import Axis, reduce_shape
from .softmax import SOFTMAX, logits_pullback
from .strong import times


def _bind(logits: Spec, bias: Any, where: Any, axis: Axis, scale: float) -> Binding:
    dtype, axes = result_dtype("logits", logits.dtype), class_axes(axis, logits.ndim)
    check_logits("logits", logits, bias, where)
    spec = Spec(reduce_shape(logits.shape, axes), dtype)
    kernel, bits = kernels_for(dtype).entropy, axis_bits(axes)

    def run(logits: Array, bias: Any, where: Any) -> Any:
        result = new_rows(logits, *spec)
        kernel(logits, bias, where, None, result, None, bits, scale, 1.0)
        return deliver(result, None)

    return spec, run


def _bind_grad(spec: Spec, *_: Any, axis: Axis, scale: float) -> Binding:
    kernels, bits = kernels_for(spec.dtype), axis_bits(class_axes(axis, spec.ndim))

    def run(logits: Array, bias: Any, where: Any, upstream: Array) -> Any:
        result = kernels.new_like(logits, spec.dtype)
        kernels.entropy(logits, bias, where, upstream, None, result, bits, scale, 1.0)
        return deliver(result, None)

    return spec, run


def _pullback(inputs: Any, _h: Any, upstream: Any, wanted: Any, axis: Axis, scale: float) -> Any:
    logits, bias, where = inputs
    operands = logits.astype(upstream.dtype), bias, where
    upstream = np.expand_dims(upstream.astype(np.float64), class_axes(axis, logits.ndim))
    if wanted[1]:
        return logits_pullback(_GRAD(*operands, upstream, axis=axis, scale=scale), scale)
    return _GRAD(*operands, upstream * scale, axis=axis, scale=scale), None, None


def _grad_pullback(inputs: Any, _y: Any, g: Any, _wanted: Any, **params: Any) -> Any:
    *operands, upstream = inputs
    total = partial(np.sum, axis=class_axes(params["axis"], g.ndim), keepdims=True)
    p, slope = SOFTMAX(*operands, **params), _GRAD(*operands, np.ones(()), **params)
    weights = times(g, upstream.astype(g.dtype))
    own = times(weights, slope - p)
    dz = own - times(p, total(own)) - times(slope, total(times(weights, p)))
    return *logits_pullback(dz, params["scale"]), total(times(g, slope))


# upstream * dH/dz, where dH/dz = -p * (log p + H). `upstream` is float64, with the axes kept.
_GRAD: Op = Op(
    "entropy_grad", ("logits", "bias", "where", "upstream"), _bind_grad, _grad_pullback, kind="rows"
)
ENTROPY = Op(
    "entropy",
    ("logits", "bias", "where"),
    _bind,
    _pullback,
    kind="rows",
    options={"axis": axis_option, "scale": scale_option},
    required=1,
    takes_logits=True,
)


def entropy(
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Any:
    """Return ``-sum(p * log(p))`` in nats, for ``p = softmax(scale * logits + bias)``.

    Parameters
    ----------
    logits, axis, scale, bias, where
        As for `softmax`. A class of probability 0 adds nothing.

    Returns
    -------
    ndarray or scalar
        Of the shape of `logits` without `axis`, and never negative.

    Examples
    --------
    >>> xo.entropy([[0.0, 0.0], [0.0, -np.inf]]) / np.log(2)
    array([1., 0.])
    """
    return ENTROPY.call((logits, bias, where), (axis, scale))
