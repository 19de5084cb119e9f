"""Cross-entropy of a linear layer's logits, which are never all held."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ..._arrays import Array
from ..._op import Op, Spec
from .._arguments import ARRAY_OR_NONE, accept, accept_optional, accept_scale
from .._dtypes import FLOAT32, FLOAT64, INT64
from .._lazy_scale import with_scale
from .._results import deliver, is_column_major
from .._rules import describe
from ..loss import bare_call, group_gradients
from ..loss.curvature import loss_pullback, without_unseen
from ..loss.op import CROSS_ENTROPY
from ..loss.rows import Rows
from ..loss.rules import (
    IGNORE_INDEX,
    SCALE,
    GivenOptions,
    LossOptions,
    gradient_names,
    loss_options,
)
from .chunks import ChunkedRun, run_whole
from .rules import GRADIENTS, TINY, cached_linear_rule, function_name, linear_rule

INPUTS = ("x", "w", "labels", "sample_weight", "class_weight", "bias", "where", "upstream")
_FACTORS = ("x", "w")
_NATIVE = FLOAT64, FLOAT32


def _infer(
    x: Any, w: Any, labels: Any, *optional: Any, options: LossOptions, wrt: tuple[str, ...]
) -> tuple[Spec, ...]:
    required = x.shape, x.dtype, w.shape, w.dtype, labels.shape, labels.dtype
    return linear_rule(*required, tuple(map(describe, optional)), options, wrt).results


@np.errstate(all="ignore")
def _impl(
    x: Array,
    w: Array,
    labels: Array,
    sample_weight: Array | None,
    class_weight: Array | None,
    bias: Array | None,
    where: Array | None,
    upstream: Array | None,
    options: LossOptions,
    wrt: tuple[str, ...],
) -> tuple[Any, ...]:
    optional = None
    if not (sample_weight is class_weight is bias is where is upstream is None):
        optional = tuple(map(describe, (sample_weight, class_weight, bias, where, upstream)))
    plan = cached_linear_rule(
        x.shape, x.dtype, w.shape, w.dtype, labels.shape, labels.dtype, optional, options, wrt
    )
    loss_plan = plan.loss
    rows = Rows(loss_plan, labels, sample_weight, class_weight, upstream)
    losses = plain_losses = argmax = None
    if options.reduction == "none":
        losses = np.zeros(loss_plan.row_shape, loss_plan.loss_dtype)
    if "sample_weight" in wrt:
        plain_losses = np.zeros(loss_plan.row_shape, loss_plan.loss_dtype)
    if options.return_argmax:
        argmax = np.empty(loss_plan.row_shape, INT64)

    call = plan, rows, x, w, bias, where, (losses, plain_losses, argmax)
    loss, gradients = (plan.small and run_whole(*call)) or ChunkedRun(*call).run()
    if plain_losses is not None and sample_weight is not None:
        gradients["sample_weight"] = rows.weight_gradient(
            plain_losses.reshape(loss_plan.kept_shape), loss, rows.label_mass(), sample_weight.shape
        )
    results = [loss_plan.loss_dtype.type(loss) if losses is None else deliver(losses, None)]
    for name in wrt:
        gradient = gradients[name]
        results.append(gradient if gradient.ndim else gradient[()])
    if argmax is not None:
        results.append(deliver(argmax, None))
    return tuple(results)


def _unfused_loss(x: Any, w: Any, labels: Any, *optional: Any, options: LossOptions) -> Any:
    sample_weight, *_ = optional
    dtype = _infer(x, w, labels, *optional, None, options=options, wrt=())[0].dtype
    logits = without_unseen(x.astype(dtype), labels, sample_weight, options) @ w.astype(dtype).T
    return CROSS_ENTROPY(logits, labels, *optional, None, options=options, wrt=())[0]


def _pullback(*call: Any, **params: Any) -> Sequence[Any]:
    return loss_pullback(LINEAR_CROSS_ENTROPY, GRADIENTS, _unfused_loss, *call, **params)


LINEAR_CROSS_ENTROPY = Op("linear_cross_entropy", INPUTS, _infer, _impl, _pullback)


def _call(arrays: tuple[Any, ...], given: GivenOptions, wrt: tuple[str, ...]) -> tuple[Any, ...]:
    function = function_name(wrt)
    x, w, labels, sample_weight, class_weight, bias, where, upstream = arrays
    plain = type(x) is type(w) is type(labels) is np.ndarray and type(given[SCALE]) is float
    bare = sample_weight is class_weight is bias is where is upstream is None
    if plain and (bare or ARRAY_OR_NONE.issuperset(map(type, arrays))):
        return _impl(*arrays, loss_options(function, given, given[SCALE]), wrt)  # type: ignore[call-arg]
    named = zip(INPUTS[3:], arrays[3:], strict=True)
    return with_scale(LINEAR_CROSS_ENTROPY, given[SCALE])(
        accept(function, "x", x),
        accept(function, "w", w),
        accept(function, "labels", labels),
        *(accept_optional(function, name, value) for name, value in named),
        options=loss_options(function, given, accept_scale(function, given[SCALE])),
        wrt=wrt,
    )


def _ordered_like(matrix: Any, gradient: Array) -> Array:
    return np.asfortranarray(gradient) if is_column_major(matrix) else gradient


def _tiny_call(x: Any, w: Any, labels: Any, given: GivenOptions, gradient: bool) -> Any:
    """`bare_call` on the logits of two tiny, plain matrices, where every microsecond shows."""
    if not (type(x) is type(w) is np.ndarray and (x.dtype is w.dtype in _NATIVE)):
        return None
    try:
        (rows, features), (classes, width) = x.shape, w.shape
    except ValueError:
        return None
    fits = features == width and (rows + features) * classes + rows * features <= TINY
    if not fits or given[IGNORE_INDEX] is not None:  # ignored rows may hold NaN
        return None
    return bare_call(x.dot(w.T), labels, given, gradient)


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
    bare = sample_weight is class_weight is bias is where is None
    if not (bare and (results := _tiny_call(x, w, labels, given, False))):
        arrays = x, w, labels, sample_weight, class_weight, bias, where, None
        results = _call(arrays, given, ())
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
    bare = sample_weight is class_weight is bias is where is upstream is None
    if bare and wrt is _FACTORS and (pair := _tiny_call(x, w, labels, given, True)):
        loss, dz = pair
        return loss, (_ordered_like(x, dz.dot(w)), _ordered_like(w, dz.T.dot(x)))
    names = _FACTORS if wrt is _FACTORS else gradient_names(function_name(_FACTORS), wrt, GRADIENTS)
    arrays = x, w, labels, sample_weight, class_weight, bias, where, upstream
    results = _call(arrays, given, names)
    return results if isinstance(wrt, str) else group_gradients(results, len(names))
