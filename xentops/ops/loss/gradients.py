"""The gradients that the loss kernel does not write: for dense labels and for the bias."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._arrays import Array
from ..._runtime import KERNELS
from .._broadcast import chunk_of, row_chunks, sum_to_shape
from .._dtypes import FLOAT64
from .rows import Rows, times_unless_zero

CHUNK = 1 << 18  # values held at once


@np.errstate(all="ignore")
def label_gradient(rows: Rows, logits: Array, bias: Array | None, where: Array | None) -> Array:
    plan = rows.plan
    kernels, options = KERNELS[plan.precision], plan.options
    # Class weights make a mean's divisor depend on the labels.
    through_divisor = options.reduction == "mean" and rows.class_weight is not None
    offset = rows.run(logits, bias, where, None, 1.0) if through_divisor else 0.0
    gradient = kernels.new_like(logits, plan.dtype)
    for chunk in row_chunks(logits, plan.axis, CHUNK):
        part, inside = rows.chunk(chunk), chunk_of(where, chunk)
        change = kernels.softmax(
            logits[chunk],
            chunk_of(bias, chunk),
            inside,
            None,
            plan.loss_dtype,
            1 << plan.axis,
            options.scale,
            True,
            options.softcap or 0.0,
        )
        if options.label_smoothing == 1:
            change.fill(0)
        change *= options.label_smoothing - 1
        change -= offset
        factors = part.loss_factors()
        if part.weights is not None:
            factors = times_unless_zero(part.weights, factors)
        for factor in (factors, rows.class_weight, inside):
            if factor is not None:
                change *= factor.astype(plan.loss_dtype)
                if not factor.all():
                    np.copyto(change, 0, where=factor == 0)
        gradient[chunk] = change
    return gradient


@np.errstate(all="ignore")
def run_with_bias_gradient(
    rows: Rows,
    logits: Array,
    bias: Array,
    where: Array | None,
    grad: Array | None,
    per_row: Sequence[Array | None],
) -> tuple[float, Array]:
    plan = rows.plan
    if plan.sums_bias and grad is not None:
        return rows.run(logits, bias, where, grad, 1.0, *per_row), sum_to_shape(grad, bias.shape)
    loss = 0.0
    total = np.zeros_like(bias, FLOAT64 if bias.size <= CHUNK else plan.loss_dtype)
    per_row = [a if a is None else np.expand_dims(a, plan.axis) for a in per_row]
    for chunk in row_chunks(logits, plan.axis, CHUNK):
        dz = KERNELS[plan.precision].new_like(logits[chunk], plan.loss_dtype)
        own_bias, own_where, own_total, *outputs = (
            chunk_of(array, chunk) for array in (bias, where, total, *per_row)
        )
        loss += rows.chunk(chunk).run(logits[chunk], own_bias, own_where, dz, 1.0, *outputs)
        own_total += sum_to_shape(dz, own_total.shape)
        if grad is not None:
            np.multiply(dz, plan.options.scale, out=grad[chunk], casting="unsafe")
    return float(plan.loss_dtype.type(loss)), total.astype(plan.dtype, copy=False)
