"""The gradients that the loss kernel does not write: for dense labels and for the bias."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...core.arrays import Array
from ...core.broadcast import chunk_of, row_chunks, sum_to_shape
from ...core.dtypes import FLOAT64
from ...core.losses import times_unless_zero
from .rows import LabelledRows

CHUNK = 1 << 18  # values held at once


@np.errstate(all="ignore")
def label_gradient(
    rows: LabelledRows, logits: Array, bias: Array | None, where: Array | None
) -> Array:
    call = rows.call
    kernels, options = call.kernels, call.options
    # Class weights make a mean's divisor depend on the labels.
    through_divisor = options.reduction == "mean" and rows.class_weight is not None
    offset = rows.run(logits, bias, where, None, 1.0) if through_divisor else 0.0
    gradient = kernels.new_like(logits, call.dtype)
    for chunk in row_chunks(logits, call.axis, CHUNK):
        part, inside = rows.select(partial(chunk_of, chunk=chunk)), chunk_of(where, chunk)
        inputs = logits[chunk], chunk_of(bias, chunk), inside, None
        settings = call.loss_dtype, 1 << call.axis, options.scale, True, options.softcap or 0.0
        change = kernels.softmax(*inputs, *settings)
        if options.label_smoothing == 1:
            change.fill(0)
        change *= options.label_smoothing - 1
        change -= offset
        factors = part.loss_factors()
        if part.weights is not None:
            factors = times_unless_zero(part.weights, factors)
        for factor in (factors, rows.class_weight, inside):
            if factor is not None:
                change *= factor.astype(call.loss_dtype)
                if not factor.all():
                    np.copyto(change, 0, where=factor == 0)
        gradient[chunk] = change
    return gradient


@np.errstate(all="ignore")
def run_with_bias_gradient(
    rows: LabelledRows,
    logits: Array,
    bias: Array,
    where: Array | None,
    grad: Array | None,
    per_row: Sequence[Array | None],
) -> tuple[float, Array]:
    call = rows.call
    if call.sums_bias and grad is not None:
        return rows.run(logits, bias, where, grad, 1.0, *per_row), sum_to_shape(grad, bias.shape)
    loss = 0.0
    total = np.zeros_like(bias, FLOAT64 if bias.size <= CHUNK else call.loss_dtype)
    per_row = [a if a is None else np.expand_dims(a, call.axis) for a in per_row]
    for chunk in row_chunks(logits, call.axis, CHUNK):
        dz = call.kernels.new_like(logits[chunk], call.loss_dtype)
        own_bias, own_where, own_total, *outputs = (
            chunk_of(array, chunk) for array in (bias, where, total, *per_row)
        )
        part = rows.select(partial(chunk_of, chunk=chunk))
        loss += part.run(logits[chunk], own_bias, own_where, dz, 1.0, *outputs)
        own_total += sum_to_shape(dz, own_total.shape)
        if grad is not None:
            np.multiply(dz, call.options.scale, out=grad[chunk], casting="unsafe")
    return float(call.loss_dtype.type(loss)), total.astype(call.dtype, copy=False)
