"""Masked arrays as the logits of a loss."""

from typing import Any

import numpy as np

from ...core.losses import Loss


def without_masked_rows(op: Loss, mask: Any, inputs: list[Any], params: Any, out: Any) -> Any:
    """Run a loss, with no weight for the rows that are masked throughout, whatever their label."""
    if mask is None:
        return op(*inputs, out=out, **params)
    logits, labels, weight, *others = inputs
    op.bound(inputs, {**params, "scale": 1.0})  # checks the shapes

    def kept(values: Any) -> Any:
        present = ~mask.all(params["axis"], keepdims=values.ndim == mask.ndim)
        return np.where(present, values if values.size != 1 else values.reshape(()), False)

    weights = kept(np.array(1.0) if weight is None else weight)
    labels = labels if labels.shape == logits.shape else kept(labels)
    results = list(op(logits, labels, weights, *others, out=out, **params))
    for i, name in enumerate(params["wrt"], 1):
        if name == "sample_weight":
            sizes = weight.shape if weight.size != 1 else (1,) * weights.ndim
            spread = tuple(axis for axis, size in enumerate(sizes) if size == 1)
            results[i] = kept(results[i]).sum(spread).reshape(weight.shape)
    return tuple(results)
