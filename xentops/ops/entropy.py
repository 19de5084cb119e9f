"""The entropy of a softmax."""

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
from .softmax import LOG_SOFTMAX, logits_pullback
from .strong import times


def _bind(logits: Spec, bias: Any, where: Any, axis: Axis, scale: float) -> Binding:
    dtype, axes = result_dtype("logits", logits.dtype), class_axes(axis, logits.ndim)
    check_logits("logits", logits, bias, where)
    spec, kernel, bits = (
        Spec(reduce_shape(logits.shape, axes), dtype),
        kernels_for(dtype).entropy,
        axis_bits(axes),
    )

    def run(logits: Array, bias: Any, where: Any) -> Any:
        result = new_rows(logits, *spec)
        kernel(logits, bias, where, None, result, None, bits, scale, 1.0)
        return deliver(result, None)

    return spec, run


def _pullback(inputs: Any, h: Any, upstream: Any, _wanted: Any, axis: Axis, scale: float) -> Any:
    """dH/dz = -p * (log p + H)"""
    logits, bias, where = inputs
    axes = class_axes(axis, logits.ndim)
    log_p = LOG_SOFTMAX(logits.astype(upstream.dtype), bias, where, axis=axis, scale=scale)
    slope = times(np.exp(log_p), log_p + np.expand_dims(h, axes))
    return logits_pullback(times(slope, -np.expand_dims(upstream, axes)), scale)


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
