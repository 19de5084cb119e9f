"""Cross-entropy in simpler ops, for the derivatives that its kernel does not give."""

from typing import Any

import numpy as np

from ...core.dtypes import compute_dtype, result_dtype
from ...core.losses import per_row, reduce_losses
from ...shape import reduce_shape
from ..logsumexp import logsumexp
from ..softmax import log_softmax
from .calls import LossOptions


def spelled_out_loss(*inputs: Any, **given: Any) -> Any:
    """Return `cross_entropy` of lazy values, in terms of `log_softmax`."""
    logits, labels, sample_weight, class_weight, bias, where = inputs
    options = LossOptions(**given)
    axis, shape = options.axis % logits.ndim, logits.shape
    dtype, rows = compute_dtype(result_dtype("logits", logits.dtype)), reduce_shape(shape, (axis,))
    along_classes = (shape[axis],) + (1,) * (len(rows) - axis)

    weights = np.ones(rows, dtype, like=logits)
    if sample_weight is not None:
        weights = weights * per_row(sample_weight, len(rows), axis).astype(dtype)
    if labels.ndim != len(shape) or (labels.shape[axis] == 1 and shape[axis] != 1):
        labels = labels.reshape(rows)
        if options.ignore_index is not None:
            weights = np.where(labels == options.ignore_index, 0, weights)
        classes = np.arange(shape[axis], like=logits).reshape(along_classes)
        labels = np.expand_dims(labels, axis) == classes
    targets = labels = labels.astype(dtype)
    inside = np.ones(shape, bool, like=logits) if where is None else np.broadcast_to(where, shape)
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

    return reduce_losses(losses * weights, mass, options.reduction)
