"""`cross_entropy` and `cross_entropy_and_grad`.

A small call costs what Python spends on it, so NumPy arrays take shortcuts past the op: `bare_call`
and `_plan_if_arrays`. These return None to pass a call on, and leave errors to the op.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from ..._arrays import Array
from ..._runtime import KERNELS
from ...shape import Shape
from .._arguments import accept, accept_logits, accept_optional, accept_scale
from .._dtypes import DType
from .._lazy_scale import with_scale
from .._rules import Described, cached
from .op import CROSS_ENTROPY, evaluate, function_name
from .rules import (
    AXIS,
    GRADIENTS,
    IGNORE_INDEX,
    SCALE,
    GivenOptions,
    LossPlan,
    cached_loss_options,
    gradient_names,
    loss_options,
    loss_rule,
)


@cached
def _array_plan(
    shape: Shape,
    dtype: DType,
    label_shape: Shape,
    label_dtype: DType,
    optional: tuple[Described, ...] | None,
    given: GivenOptions,
    wrt: tuple[str, ...],
    *_types: type,
) -> LossPlan:
    """Check shapes and options in one lookup. `_types` keeps an axis of 1.0 from passing for 1."""
    function = function_name(wrt)
    options = cached_loss_options(function, *given)  # refuses tensors, which could change later
    return loss_rule(function, shape, dtype, label_shape, label_dtype, optional, options, wrt)


@cached
def _bare_plan(
    shape: Shape, dtype: DType, label_shape: Shape, label_dtype: DType, given: Any, *types: type
) -> Any:
    plan = _array_plan(shape, dtype, label_shape, label_dtype, None, given, (), *types)
    options = plan.options
    fits = options.reduction != "none" and not options.return_argmax and plan.classes
    if fits and (plan.dense or label_dtype.kind in "biu"):
        mean = options.reduction != "sum"
        return plan.precision, plan.kernel_options, plan.axis, plan.dense, mean, plan.dtype
    return None


def bare_call(logits: Any, labels: Any, given: GivenOptions, gradient: bool) -> Any:
    """Reduce the loss of two NumPy arrays in one call of the kernels."""
    if not type(logits) is type(labels) is ndarray:
        if type(logits) is not ndarray or not isinstance(labels, int | np.integer):
            return None
        labels = np.array(labels)
    try:
        plan = _bare_plan(
            logits.shape,
            logits.dtype,
            labels.shape,
            labels.dtype,
            given,
            type(given[AXIS]),
            type(given[IGNORE_INDEX]),
        )
    except (TypeError, ValueError):
        return None
    if plan is None:
        return None
    precision, options, axis, dense, mean, dtype = plan
    return KERNELS[precision].plain_cross_entropy(
        logits, labels, options, axis, dense, mean, dtype if gradient else None
    )


def _plan_if_arrays(
    logits: Any, labels: Any, optional: tuple[Any, ...], given: GivenOptions, wrt: tuple[str, ...]
) -> LossPlan | None:
    """Return the plan of a good call whose arrays need no conversion."""
    if not type(logits) is type(labels) is ndarray:
        return None
    described: list[Described] = []
    for array in optional:
        if array is None:
            described.append(None)
        elif type(array) is ndarray:
            described.append((array.shape, array.dtype))
        else:
            return None
    try:
        return _array_plan(
            logits.shape,
            logits.dtype,
            labels.shape,
            labels.dtype,
            tuple(described),
            given,
            wrt,
            type(given[AXIS]),
            type(given[IGNORE_INDEX]),
        )
    except (TypeError, ValueError):
        return None


def _call(
    logits: Any,
    labels: Any,
    optional: tuple[Any, ...],
    given: GivenOptions,
    wrt: tuple[str, ...],
    out: Any,
) -> Any:
    sample_weight, class_weight, bias, where, upstream = optional
    if plan := _plan_if_arrays(logits, labels, optional, given, wrt):
        return evaluate(
            plan, logits, labels, sample_weight, class_weight, bias, where, upstream, out
        )
    function = function_name(wrt)
    logits, where = accept_logits(function, "logits", logits, where)
    return with_scale(CROSS_ENTROPY, given[SCALE])(
        logits,
        accept(function, "labels", labels),
        accept_optional(function, "sample_weight", sample_weight),
        accept_optional(function, "class_weight", class_weight),
        accept_optional(function, "bias", bias),
        where,
        accept_optional(function, "upstream", upstream),
        options=loss_options(function, given, accept_scale(function, given[SCALE])),
        wrt=wrt,
        out=out,
    )


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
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
    """Return the softmax cross-entropy of `logits` against `labels`.

    A row is one slice along `axis`, and its loss is ``-sum(class_weight * t * log_softmax(z))``
    for targets t and ``z = scale * logits + bias``.

    Parameters
    ----------
    logits : array_like
        The mask of a masked array acts as `where`.
    labels : array_like
        Class indices, one per row, or dense targets of the shape of `logits`.
    axis : int
        The class axis.
    reduction : {"mean", "sum", "none", "mean_nonzero"}
        "mean" divides by the total row weight, and "mean_nonzero" by the number of rows whose
        weight is not 0. A divisor of 0 gives 0.
    sample_weight : array_like, optional
        Multiplies each row's loss. One element, or the rank of the rows.
    class_weight : array_like, optional
        One weight per class.
    label_smoothing : float
        For s from 0 to 1, the targets are ``(1 - s) * labels + s / classes``.
    ignore_index : int, optional
        Rows with this label add nothing, whatever they hold.
    scale, bias, where
        As for `softmax`. A label outside `where` gives +inf.
    softcap : float, optional
        Replace z by ``softcap * tanh(z / softcap)``.
    z_loss : float
        Add ``z_loss * logsumexp(z)**2`` to each row's loss.
    return_argmax : bool
        Also return each row's first largest class.

    Returns
    -------
    loss : scalar or ndarray
        float32 for float32 and half-precision logits, otherwise float64.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> logits = np.log([[1.0, 1.0], [1.0, 3.0]])
    >>> np.exp(-xo.cross_entropy(logits, [0, 1], reduction="none"))
    array([0.5 , 0.75])
    """
    given = axis, reduction, label_smoothing, ignore_index, scale, softcap, z_loss, return_argmax
    bare = sample_weight is class_weight is bias is where is None
    if not (bare and (results := bare_call(logits, labels, given, False))):
        optional = sample_weight, class_weight, bias, where, None
        results = _call(logits, labels, optional, given, (), None)
    return results if return_argmax else results[0]


def cross_entropy_and_grad(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    wrt: str | Sequence[str] = "logits",
    upstream: ArrayLike | None = None,
    out: Array | None = None,
    axis: int = -1,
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
    """Return `cross_entropy` and its gradient, from one trip through memory.

    Parameters
    ----------
    wrt : {"logits", "bias", "sample_weight", "labels"}, or a tuple of them
        What to differentiate by. "labels" needs dense labels.
    upstream : array_like, optional
        The gradients are those of ``sum(upstream * loss)``. A scalar, or for the reduction "none"
        an array shaped like a `sample_weight`.
    out : ndarray, optional
        Receives the gradient for the logits. It may be `logits`.
    logits, labels, and the other options
        As for `cross_entropy`.

    Returns
    -------
    loss : scalar or ndarray
    grad : ndarray, or a tuple of them if `wrt` is one
        Each in the shape of its argument.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> loss, grad = xo.cross_entropy_and_grad(np.log([[1.0, 3.0]]), [1])
    >>> grad
    array([[ 0.25, -0.25]])
    """
    given = axis, reduction, label_smoothing, ignore_index, scale, softcap, z_loss, return_argmax
    single = isinstance(wrt, str)
    bare = sample_weight is class_weight is bias is where is upstream is out is None
    if bare and single and wrt == "logits" and (pair := bare_call(logits, labels, given, True)):
        return pair
    names = gradient_names("cross_entropy_and_grad", wrt, GRADIENTS)
    optional = sample_weight, class_weight, bias, where, upstream
    results = _call(logits, labels, optional, given, names, out)
    return results if single else group_gradients(results, len(names))


def group_gradients(results: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Turn (loss, *gradients, [argmax]) into (loss, gradients, [argmax])."""
    return results[0], tuple(results[1 : 1 + count]), *results[1 + count :]
