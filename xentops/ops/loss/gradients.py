"""The gradients of a loss of logits and labels, from rows that can `run` its kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.broadcast import chunk_of, row_chunks, sum_to_shape
from ...core.dtypes import FLOAT64
from ...core.losses import LossCall
from ...core.results import new_rows, writable_target

CHUNK = 1 << 18  # values held at once


def gradient_target(call: LossCall, name: str, inputs: Any, out: Array, in_step: int) -> Array:
    """Check `out`, which may be one of the first `in_step` inputs."""
    if name not in call.wrt:
        raise ValueError(
            f"{call.function}: out receives the logits' gradient, so wrt needs {name!r}"
        )
    shape = inputs[0].shape
    return writable_target(
        call.function, out, shape, call.dtype, inputs[:in_step], inputs[in_step:]
    )


def evaluate(rows: Any, inputs: Any, grad: Array | None, out: Array | None) -> Any:
    """Return an op's results, with the logits' gradient in `grad` if that is given."""
    call, (logits, *_, bias, where, _) = rows.call, inputs
    if grad is None and "logits" in call.wrt:
        grad = call.kernels.new_like(logits, call.dtype)
    # What needs the logits or the labels comes before the kernel, which may overwrite them.
    outputs, gradients = rows.outputs(partial(new_rows, logits)), {"logits": grad}
    if "labels" in call.wrt:
        gradients["labels"] = rows.label_gradient(logits, bias, where)
    if "bias" in call.wrt:
        loss, gradients["bias"] = _with_bias_gradient(rows, logits, bias, where, grad, outputs)
    else:
        loss = rows.run(logits, bias, where, grad, call.scale, *outputs)
    return rows.results(loss, gradients, outputs, call.wrt, logits=out)


@np.errstate(all="ignore")
def _with_bias_gradient(
    rows: Any,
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
    per_row = [a if a is None else np.expand_dims(a, call.axes) for a in per_row]
    # Where each entry is a row, a last axis of length 1 stands for the classes.
    for cuts in row_chunks(logits[..., None], (*call.axes, logits.ndim)[0], CHUNK):
        chunk: Any = cuts[:-1]
        own, own_bias, own_where, own_total, *outputs = (
            chunk_of(array, chunk) for array in (logits, bias, where, total, *per_row)
        )
        part = rows.select(partial(chunk_of, chunk=chunk))
        dz = call.kernels.new_like(own, call.loss_dtype)
        loss += part.run(own, own_bias, own_where, dz, 1.0, *outputs)
        own_total += sum_to_shape(dz, own_total.shape)
        if grad is not None:
            np.multiply(dz, call.scale, out=chunk_of(grad, chunk), casting="unsafe")
    return float(call.loss_dtype.type(loss)), total.astype(call.dtype, copy=False)
