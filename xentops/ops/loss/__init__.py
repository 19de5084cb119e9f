"""`cross_entropy` and `cross_entropy_and_grad`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, SupportsFloat

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from ..._arrays import Array, mask_of
from ..._op import accept
from ..._runtime import KERNELS
from .._ambiguity import check_bias_axis, check_binary, check_loss_order, is_derived, may_be_binary
from .._arguments import accept_logits, accept_optional, accept_scale
from .._lazy_scale import with_scale
from .._rules import CACHE_SIZE, describe
from .op import CROSS_ENTROPY, evaluate, function_name
from .rules import (
    AXIS,
    GRADIENTS,
    IGNORE_INDEX,
    INPUTS,
    SCALE,
    GivenOptions,
    LossPlan,
    cached_loss_options,
    gradient_names,
    loss_options,
    loss_rule,
)

_ONE_LABEL = int, np.integer
_PLANS: dict[tuple[Any, ...], LossPlan] = {}
_signature = KERNELS["float64"].signature  # the same in every build


def call_on_arrays(
    function: str, inputs: tuple[Any, ...], given: GivenOptions, wrt: tuple[str, ...], out: Any
) -> tuple[Any, ...] | None:
    """Spare a small call the op's conversions. Return None if it needs them, or has an error."""
    try:
        # The types keep an axis of 1.0 from passing for 1.
        key = function, _signature(inputs), given, wrt, type(given[AXIS]), type(given[IGNORE_INDEX])
        if (plan := _PLANS.get(key)) is None:
            if len(_PLANS) >= CACHE_SIZE:
                _PLANS.clear()
            options = cached_loss_options(function, *given)  # refuses tensors, which could change
            described = tuple(map(describe, inputs))
            plan = loss_rule(function, described, options, wrt)
            check_bias_axis(
                function, inputs[0].shape, options.axis, describe(inputs[INPUTS.index("bias")])
            )
            _PLANS[key] = plan
    except (TypeError, ValueError):
        return None
    return evaluate(plan, inputs, out)


def _call_op(
    inputs: tuple[Any, ...], given: GivenOptions, wrt: tuple[str, ...], out: Any
) -> tuple[Any, ...]:
    function = function_name(wrt)
    logits, labels, sample_weight, class_weight, bias, where, upstream = inputs
    options = loss_options(function, given, accept_scale(function, given[SCALE]))
    mask = mask_of(logits)
    logits, bias, where = accept_logits(function, "logits", logits, bias, where)
    check_bias_axis(function, logits.shape, options.axis, describe(bias))
    check_loss_order(function, dict(zip(INPUTS, inputs, strict=True)), logits.ndim, options.axis)
    labels = accept(function, "labels", labels)
    if labels.shape == logits.shape and may_be_binary(labels.shape, labels.dtype, options.axis):
        if is_derived():
            labels = labels.astype(float)
        elif type(labels) is ndarray:  # now, and whole, even if the logits are lazy or in chunks
            check_binary(function, labels)
    arrays = (
        logits,
        labels,
        accept_optional(function, "sample_weight", sample_weight),
        accept_optional(function, "class_weight", class_weight),
        bias,
        where,
        accept_optional(function, "upstream", upstream),
    )
    call = partial(with_scale(CROSS_ENTROPY, given[SCALE]), options=options, wrt=wrt, out=out)
    if mask is None:
        return call(*arrays)
    plan = loss_rule(function, tuple(map(describe, arrays)), options, wrt)
    return _without_masked_rows(call, plan, mask, *arrays)


def _without_masked_rows(
    call: Any, plan: LossPlan, mask: Any, logits: Any, labels: Any, weight: Any, *others: Any
) -> tuple[Any, ...]:
    """Give the rows that are masked throughout no weight, whatever label they have."""

    def kept(values: Any) -> Any:
        present = ~mask.all(plan.axis, keepdims=values.ndim == mask.ndim)
        return np.where(present, values if values.size != 1 else values.reshape(()), False)

    weights = kept(np.array(1.0) if weight is None else weight)
    results = list(call(logits, labels if plan.dense else kept(labels), weights, *others))
    for i, name in enumerate(plan.wrt, 1):
        if name == "sample_weight":
            sizes = weight.shape if weight.size != 1 else (1,) * weights.ndim
            spread = tuple(axis for axis, size in enumerate(sizes) if size == 1)
            results[i] = kept(results[i]).sum(spread).reshape(weight.shape)
    return tuple(results)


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
        The mask of a masked array acts as `where`, and a row that is all masked has no weight.
    labels : array_like
        Class indices, one per row, or dense targets of the shape of `logits`. For a vector or a
        single class, several ones among zeros must be floats: integers look like binary labels.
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
    if type(labels) is not ndarray and isinstance(labels, _ONE_LABEL):
        labels = np.array(labels)
    inputs = logits, labels, sample_weight, class_weight, bias, where, None
    results = call_on_arrays("cross_entropy", inputs, given, (), None) or _call_op(
        inputs, given, (), None
    )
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
    if type(labels) is not ndarray and isinstance(labels, _ONE_LABEL):
        labels = np.array(labels)
    function, single = "cross_entropy_and_grad", isinstance(wrt, str)
    names = ("logits",) if single and wrt == "logits" else gradient_names(function, wrt, GRADIENTS)
    inputs = logits, labels, sample_weight, class_weight, bias, where, upstream
    results = call_on_arrays(function, inputs, given, names, out) or _call_op(
        inputs, given, names, out
    )
    return results if single else group_gradients(results, len(names))


def group_gradients(results: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Turn (loss, *gradients, [argmax]) into (loss, gradients, [argmax])."""
    return results[0], tuple(results[1 : 1 + count]), *results[1 + count :]
