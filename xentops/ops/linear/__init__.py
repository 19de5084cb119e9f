"""Cross-entropy of a linear layer's logits, which are never all held."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ..._arrays import Array
from ..._op import accept
from .._ambiguity import check_loss_order
from .._arguments import ARRAY_OR_NONE, accept_optional, accept_scale
from .._dtypes import FLOAT32, FLOAT64
from .._lazy_scale import with_scale
from .._results import is_column_major
from ..loss import call_on_arrays, group_gradients
from ..loss.rules import SCALE, GivenOptions, gradient_names, loss_options
from .op import INPUTS, LINEAR_CROSS_ENTROPY, evaluate
from .rules import GRADIENTS, TINY, function_name

_FACTORS = ("x", "w")
_NATIVE = FLOAT64, FLOAT32
# Running in a copy of this silences NumPy's warnings as `np.errstate` does, in a tenth of the time.
with np.errstate(all="ignore"):
    _QUIET = contextvars.copy_context()


def _call(inputs: tuple[Any, ...], given: GivenOptions, wrt: tuple[str, ...]) -> tuple[Any, ...]:
    function = function_name(wrt)
    x, w, labels, sample_weight, class_weight, bias, where, upstream = inputs
    plain = type(x) is type(w) is type(labels) is np.ndarray and type(given[SCALE]) is float
    bare = sample_weight is class_weight is bias is where is upstream is None
    if plain and (bare or ARRAY_OR_NONE.issuperset(map(type, inputs))):
        return evaluate(inputs, loss_options(function, given, given[SCALE]), wrt)
    named = zip(INPUTS[3:], inputs[3:], strict=True)
    x = accept(function, "x", x)
    check_loss_order(function, dict(zip(INPUTS, inputs, strict=True)), x.ndim, -1)
    return with_scale(LINEAR_CROSS_ENTROPY, given[SCALE])(
        x,
        accept(function, "w", w),
        accept(function, "labels", labels),
        *(accept_optional(function, name, value) for name, value in named),
        options=loss_options(function, given, accept_scale(function, given[SCALE])),
        wrt=wrt,
    )


def _tiny_logits(x: Any, w: Any) -> Array | None:
    """Return ``x @ w.T`` for two tiny, plain matrices, where every microsecond shows."""
    if not (type(x) is type(w) is np.ndarray and (x.dtype is w.dtype in _NATIVE)):
        return None
    try:
        (rows, features), (classes, width) = x.shape, w.shape
    except ValueError:
        return None
    fits = features == width and (rows + features) * classes + rows * features <= TINY
    return _QUIET.copy().run(x.dot, w.T) if fits else None


def _tiny_gradients(x: Any, w: Any, dz: Array) -> tuple[Array, Array]:
    dx, dw = dz.dot(w), dz.T.dot(x)
    return (
        np.asfortranarray(dx) if is_column_major(x) else dx,
        np.asfortranarray(dw) if is_column_major(w) else dw,
    )


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_argmax: bool = False,
) -> Any:
    """Return ``cross_entropy(x @ w.T, labels, ...)`` without holding all the logits.

    The logits are made and used in chunks of rows, within 128 MiB. Rows that are ignored or have
    zero weight are not multiplied.

    Parameters
    ----------
    x : array_like, shape (..., D)
        The features of each row.
    w : array_like, shape (C, D)
        One row of weights per class. Pass a (D, C) matrix as ``w.T``, which costs nothing. Half
        precision is converted block by block.
    labels : array_like
        Class indices of shape (...), or dense targets of shape (..., C).
    bias : array_like, optional
        Added to the logits after `scale`; usually of shape (C,).
    reduction, sample_weight, and the other options
        As for `cross_entropy`, with the classes last.

    Returns
    -------
    loss : scalar or ndarray
        float32 if ``x @ w.T`` is float32 or half precision, otherwise float64.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> x, w = np.eye(2), np.log([[1.0, 1.0], [1.0, 3.0]])
    >>> np.exp(-xo.linear_cross_entropy(x, w, [0, 1], reduction="none"))
    array([0.5 , 0.75])
    """
    given = -1, reduction, label_smoothing, ignore_index, scale, softcap, z_loss, return_argmax
    results = None
    if (logits := _tiny_logits(x, w)) is not None:
        inputs = logits, labels, sample_weight, class_weight, bias, where, None
        results = call_on_arrays("linear_cross_entropy", inputs, given, (), None)
    if results is None:
        results = _call((x, w, labels, sample_weight, class_weight, bias, where, None), given, ())
    return results if return_argmax else results[0]


def linear_cross_entropy_and_grad(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    wrt: str | Sequence[str] = _FACTORS,
    upstream: ArrayLike | None = None,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_argmax: bool = False,
) -> tuple[Any, ...]:
    """Return `linear_cross_entropy` and its gradients, from one product each.

    Parameters
    ----------
    wrt : {"x", "w", "bias", "sample_weight"}, or a tuple of them
        What to differentiate by.
    upstream : array_like, optional
        The gradients are those of ``sum(upstream * loss)``. A scalar, or for the reduction "none"
        an array shaped like a `sample_weight`.
    x, w, labels, and the other options
        As for `linear_cross_entropy`.

    Returns
    -------
    loss : scalar or ndarray
    grad : ndarray, or a tuple of them if `wrt` is one
        Each in the shape of its argument. Those for floating `x` and `w` keep their dtype.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> loss, (dx, dw) = xo.linear_cross_entropy_and_grad([[1.0, 2.0]], np.zeros((2, 2)), [1])
    >>> dw
    array([[ 0.5,  1. ],
           [-0.5, -1. ]])
    """
    given = -1, reduction, label_smoothing, ignore_index, scale, softcap, z_loss, return_argmax
    function = "linear_cross_entropy_and_grad"
    # A row or class without weight may hold NaN, which plain products would spread.
    all_count = sample_weight is class_weight is where is upstream is ignore_index is None
    usual = all_count and wrt is _FACTORS and return_argmax is False
    if usual and (logits := _tiny_logits(x, w)) is not None:
        inputs = logits, labels, None, None, bias, None, None
        if pair := call_on_arrays(function, inputs, given, ("logits",), None):
            return pair[0], _QUIET.copy().run(_tiny_gradients, x, w, pair[1])
    names = _FACTORS if wrt is _FACTORS else gradient_names(function, wrt, GRADIENTS)
    results = _call(
        (x, w, labels, sample_weight, class_weight, bias, where, upstream), given, names
    )
    return results if isinstance(wrt, str) else group_gradients(results, len(names))
