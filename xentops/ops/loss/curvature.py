"""The pullback of the loss ops.

The derivatives that their kernels do not give, of higher order or for class weights, come from
differentiating the loss spelled out in ordinary ops.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._op import Op, as_expr, defer_gradients, is_floating, variable
from ...shape import Shape, reduce_shape
from .._dtypes import compute_dtype, result_dtype
from ..logsumexp import logsumexp
from ..softmax import log_softmax
from .rules import LossOptions


def loss_pullback(
    op: Op,
    own_gradients: tuple[str, ...],
    spelled_out: Callable[..., Any],
    inputs: Sequence[Any],
    _outputs: Sequence[Any],
    upstreams: Sequence[Any],
    wanted: Sequence[bool],
    options: LossOptions,
    wrt: tuple[str, ...],
) -> list[Any]:
    """Return the pullback of an op whose results are a loss and its gradients for `wrt`.

    `own_gradients` are the names that `wrt` may hold. `spelled_out` computes the loss without `op`
    from its inputs but the last, "upstream", and `options`.
    """
    asked = tuple(itertools.compress(op.input_names, wanted))
    if not wrt and set(asked) <= set(own_gradients):
        _, *found = op(*inputs[:-1], upstreams[0], options=options, wrt=asked)
    else:
        named = dict(zip(op.input_names, inputs, strict=True))
        for name in {*asked, *wrt}:
            x = named[name]
            named[name] = variable(x if is_floating(x.dtype) else x.astype(np.float64))
        *arguments, weights = named.values()
        loss = spelled_out(*arguments, options=options)
        results = [loss]
        if wrt:
            weighted = loss if weights is None else loss * _per_row(weights, loss.shape, options)
            results += defer_gradients(weighted.sum(), [named[name] for name in wrt])
        pairs = zip(upstreams, results, strict=False)
        total = sum((u * x).sum() for u, x in pairs if u is not None)
        found = list(defer_gradients(as_expr(total), [named[name] for name in asked]))
    by_name = dict(zip(asked, found, strict=False))  # an argmax may follow
    return [by_name.get(name) for name in op.input_names]


def _per_row(values: Any, rows: Shape, options: LossOptions) -> Any:
    """Return weights so that they broadcast to the row shape."""
    if values.size == 1:
        return values.reshape(())
    return values.squeeze(options.axis) if values.ndim > len(rows) else values


def spelled_out_loss(
    logits: Any,
    labels: Any,
    sample_weight: Any,
    class_weight: Any,
    bias: Any,
    where: Any,
    options: LossOptions,
) -> Any:
    """Return `cross_entropy` of lazy values, in terms of `log_softmax`."""
    axis, shape = options.axis % logits.ndim, logits.shape
    dtype, rows = compute_dtype(result_dtype("logits", logits.dtype)), reduce_shape(shape, (axis,))
    along_classes = (shape[axis],) + (1,) * (len(rows) - axis)

    weights = np.ones(rows, dtype, like=logits)
    if sample_weight is not None:
        weights = weights * _per_row(sample_weight, rows, options).astype(dtype)
    if labels.ndim != len(shape) or (labels.shape[axis] == 1 and shape[axis] != 1):
        labels = labels.reshape(rows)
        if options.ignore_index is not None:
            weights = np.where(labels == options.ignore_index, 0, weights)
        classes = np.arange(shape[axis], like=logits).reshape(along_classes)
        labels = np.expand_dims(labels, axis) == classes
    targets = labels = labels.astype(dtype)
    inside = np.broadcast_to(as_expr(True) if where is None else where, shape)
    if smoothing := options.label_smoothing:
        share = smoothing / np.maximum(inside.sum(axis, dtype, keepdims=True), 1)
        targets = (1 - smoothing) * labels + inside * share
    mass = weights
    if class_weight is not None:
        class_weight = class_weight.astype(dtype).reshape(along_classes)
        targets, mass = targets * class_weight, weights * (labels * class_weight).sum(axis)

    # What the loss does not see may hold NaN, which must not reach a derivative.
    z = logits.astype(dtype) * options.scale
    z = z if bias is None else z + bias.astype(dtype)
    counted = np.expand_dims(weights != 0, axis)
    z = np.where(inside & (counted | np.isfinite(z)), z, 0)
    if options.softcap:
        z = options.softcap * np.tanh(z / options.softcap)
    logp = log_softmax(z, axis, where=where)
    logp = np.where((logp == -np.inf) & ((targets == 0) | ~counted), 0, logp)
    losses = -(targets * logp).sum(axis)
    if options.z_loss:
        total = logsumexp(z, axis, where=where)
        losses = losses + options.z_loss * np.where((weights == 0) & np.isinf(total), 0, total) ** 2

    losses = losses * weights
    if options.reduction in ("none", "sum"):
        return losses if options.reduction == "none" else losses.sum()
    divisor = mass.sum() if options.reduction == "mean" else (mass != 0).sum(dtype=dtype)
    return np.where(divisor == 0, 0, losses.sum() / np.where(divisor == 0, 1, divisor))
