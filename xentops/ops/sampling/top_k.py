"""The most probable classes of a softmax."""

from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ...core.arrays import Array
from ...core.dtypes import INT64, kernels_for, result_dtype
from ...core.op import Binding, Op
from ...core.options import integer_option, scale_option
from ...core.specs import Spec, check_logits
from ...shape import ShapeError, at_least, normalize_axes
from ..softmax import SOFTMAX, logits_pullback
from ..strong import times


def _bind(logits: Spec, bias: Any, where: Any, k: int, axis: int, scale: float) -> Binding:
    dtype, [axis] = result_dtype("logits", logits.dtype), normalize_axes(axis, logits.ndim)
    check_logits("logits", logits, bias, where)
    if k < 0 or not at_least(logits.shape[axis], k):
        raise ShapeError(f"k must be from 0 to the row's length, {logits.shape[axis]}, got {k}")
    shape = (*logits.shape[:axis], k, *logits.shape[axis + 1 :])
    kernel = kernels_for(dtype).log_softmax_top_k

    def run(logits: Array, bias: Any, where: Any) -> Any:
        values, indices = np.empty(shape, dtype), np.empty(shape, INT64)
        kernel(logits, bias, where, values, indices, axis, scale)
        return values, indices

    return (Spec(shape, dtype), Spec(shape, INT64)), run


def _pullback(inputs: Any, outputs: Any, upstream: Any, _: Any, axis: int, **params: Any) -> Any:
    """dz = g - p * sum(g), where g is 0 outside the k. A sure winner's 1 - p keeps its digits."""
    (logits, bias, where), (values, indices), scale = inputs, outputs, params["scale"]
    if upstream[0] is None:
        return None, None, None
    g = np.where(values == -np.inf, 0, upstream[0])  # absent entries
    total, values = g.sum(axis, keepdims=True), values.astype(g.dtype)
    chosen = times(np.exp(values), g - total) - times(np.expm1(values), g)
    places = [
        np.arange(n, like=indices).reshape((n,) + (1,) * (logits.ndim - 1 - i))
        for i, n in enumerate(indices.shape)
    ]
    places[axis] = indices
    p = SOFTMAX(logits.astype(g.dtype), bias, where, axis=axis, scale=scale)
    return logits_pullback(times(p, -total).at[tuple(places)].set(chosen), scale)


LOG_SOFTMAX_TOP_K = Op(
    "log_softmax_top_k",
    ("logits", "bias", "where"),
    _bind,
    _pullback,
    kind="rows",
    options={"k": integer_option, "axis": integer_option, "scale": scale_option},
    required=1,
    takes_logits=True,
)


def log_softmax_top_k(
    logits: ArrayLike,
    k: int,
    axis: int = -1,
    *,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Any:
    """Return the k largest entries of each row of `log_softmax`, and their indices.

    Parameters
    ----------
    logits, scale, bias, where
        As for `softmax`.
    k : int
        At most the length of a row.
    axis : int
        The one axis of the classes.

    Returns
    -------
    values : ndarray
        With k in place of `axis`, largest first. Of equal entries the lower index comes first.
    indices : ndarray of int64
        Of the same shape.

    Examples
    --------
    >>> values, indices = xo.log_softmax_top_k(np.log([0.2, 0.5, 0.1, 0.2]), 2)
    >>> np.exp(values), indices
    (array([0.5, 0.2]), array([1, 0]))
    """
    return LOG_SOFTMAX_TOP_K.call((logits, bias, where), (k, axis, scale))
