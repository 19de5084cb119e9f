"""The linear cross-entropy op, with the results of the cross-entropy op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._op import Op, Spec
from .._ambiguity import check_binary
from .._dtypes import INT64
from .._results import deliver
from .._rules import describe
from ..loss.curvature import loss_pullback
from ..loss.op import CROSS_ENTROPY
from ..loss.rows import Rows
from ..loss.rules import (
    LossOptions,
)
from .chunks import ChunkedRun, run_whole
from .rules import GRADIENTS, cached_linear_rule, linear_rule

INPUTS = ("x", "w", *CROSS_ENTROPY.input_names[1:])


def _infer(*inputs: Any, options: LossOptions, wrt: tuple[str, ...]) -> tuple[Spec, ...]:
    return linear_rule(tuple(map(describe, inputs)), options, wrt).results


@np.errstate(all="ignore")
def evaluate(
    inputs: tuple[Any, ...], options: LossOptions, wrt: tuple[str, ...]
) -> tuple[Any, ...]:
    """Return the op's results for NumPy arrays."""
    x, w, labels, sample_weight, class_weight, bias, where, upstream = inputs
    described = [None if array is None else (array.shape, array.dtype) for array in inputs]
    plan = cached_linear_rule(tuple(described), options, wrt)
    loss_plan = plan.loss
    if loss_plan.may_be_binary:
        check_binary(loss_plan.function, labels)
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
    results += [deliver(gradients[name], None) for name in wrt]
    if argmax is not None:
        results.append(deliver(argmax, None))
    return tuple(results)


def _impl(*inputs: Any, options: LossOptions, wrt: tuple[str, ...]) -> tuple[Any, ...]:
    return evaluate(inputs, options, wrt)


def _unfused_loss(x: Any, w: Any, labels: Any, *optional: Any, options: LossOptions) -> Any:
    dtype = _infer(x, w, labels, *optional, None, options=options, wrt=())[0].dtype
    logits = x.astype(dtype) @ w.astype(dtype).T
    return CROSS_ENTROPY(logits, labels, *optional, None, options=options, wrt=())[0]


def _pullback(*call: Any, **params: Any) -> Sequence[Any]:
    return loss_pullback(LINEAR_CROSS_ENTROPY, GRADIENTS, _unfused_loss, *call, **params)


LINEAR_CROSS_ENTROPY = Op("linear_cross_entropy", INPUTS, _infer, _impl, _pullback)
