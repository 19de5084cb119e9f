"""The cross-entropy op. It gives the loss, the gradients for `wrt`, and perhaps the argmax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._arrays import Array
from ..._op import Op, Spec
from ..._runtime import KERNELS
from .._broadcast import sum_to_shape
from .._dtypes import INT64
from .._results import deliver, new_rows, writable_target
from .._rules import describe
from .curvature import loss_pullback, spelled_out_loss
from .gradients import label_gradient, run_with_bias_gradient
from .rows import Rows
from .rules import (
    GRADIENTS,
    LossOptions,
    LossPlan,
    cached_loss_rule,
    loss_rule,
)

INPUTS = ("logits", "labels", "sample_weight", "class_weight", "bias", "where", "upstream")


def function_name(wrt: tuple[str, ...]) -> str:
    return "cross_entropy_and_grad" if wrt else "cross_entropy"


def _plan(
    rule: Callable[..., LossPlan], inputs: Sequence[Any], options: LossOptions, wrt: tuple[str, ...]
) -> LossPlan:
    logits, labels, *optional = inputs
    required = logits.shape, logits.dtype, labels.shape, labels.dtype
    return rule(function_name(wrt), *required, tuple(map(describe, optional)), options, wrt)


def _infer(*inputs: Any, options: LossOptions, wrt: tuple[str, ...]) -> tuple[Spec, ...]:
    return _plan(loss_rule, inputs, options, wrt).results


def evaluate(
    plan: LossPlan,
    logits: Array,
    labels: Array,
    sample_weight: Array | None,
    class_weight: Array | None,
    bias: Array | None,
    where: Array | None,
    upstream: Array | None,
    out: Array | None = None,
) -> tuple[Any, ...]:
    """Return the op's results for the arrays that `plan` was made for."""
    options, wrt = plan.options, plan.wrt
    rows = Rows(plan, labels, sample_weight, class_weight, upstream)
    grad = losses = plain_losses = argmax = None
    if out is not None:
        if "logits" not in wrt:
            raise ValueError(
                f"{plan.function}: out receives the logits' gradient, so wrt needs 'logits'"
            )
        in_step = (logits, labels if plan.dense else None, bias)
        others = (None if plan.dense else labels, sample_weight, class_weight, where, upstream)
        grad = writable_target(plan.function, out, logits.shape, plan.dtype, in_step, others)
    elif "logits" in wrt:
        grad = KERNELS[plan.precision].new_like(logits, plan.dtype)
    if options.reduction == "none":
        losses = new_rows(logits, plan.row_shape, plan.loss_dtype)
    if options.return_argmax:
        argmax = new_rows(logits, plan.row_shape, INT64)

    results: tuple[Any, ...]
    if not wrt or wrt == ("logits",):
        loss = rows.run(logits, bias, where, grad, options.scale, losses, None, argmax)
        results = () if grad is None else (grad if out is None else deliver(grad, out),)
    else:
        # What needs the logits or the labels comes before the kernel, which may overwrite them.
        gradients = {} if grad is None else {"logits": grad}
        if "labels" in wrt:
            gradients["labels"] = label_gradient(rows, logits, bias, where)
        if "sample_weight" in wrt:
            plain_losses, mass = np.empty(plan.row_shape, plan.loss_dtype), rows.label_mass()
        per_row = losses, plain_losses, argmax
        if bias is not None and "bias" in wrt:
            loss, gradients["bias"] = run_with_bias_gradient(
                rows, logits, bias, where, grad, per_row
            )
        else:
            loss = rows.run(logits, bias, where, grad, options.scale, *per_row)
        if plain_losses is not None and sample_weight is not None:
            plain_losses = plain_losses.reshape(plan.kept_shape)
            gradients["sample_weight"] = rows.weight_gradient(
                plain_losses, loss, mass, sample_weight.shape
            )
        results = tuple(deliver(gradients[name], out if name == "logits" else None) for name in wrt)
    if argmax is not None:
        results += (deliver(argmax, None),)
    return plan.loss_dtype.type(loss) if losses is None else deliver(losses, None), *results


def _impl(
    *inputs: Any, options: LossOptions, wrt: tuple[str, ...], out: Array | None = None
) -> tuple[Any, ...]:
    arrays: tuple[Any, ...] = (*inputs, out)
    return evaluate(_plan(cached_loss_rule, inputs, options, wrt), *arrays)


def _prepare(*specs: Any, options: LossOptions, wrt: tuple[str, ...]) -> Any:
    """Spare a plan's training step the checks that its shapes and buffers have already passed."""
    plan = _plan(cached_loss_rule, specs, options, wrt)
    with_bias = wrt == ("logits", "bias") and options.scale == 1 and plan.dtype == plan.loss_dtype
    per_row = options.reduction == "none" or options.return_argmax
    if per_row or not (with_bias or wrt == ("logits",)):
        return functools.partial(evaluate, plan)
    scalar, dtype = plan.loss_dtype.type, plan.dtype

    def run(logits: Array, labels: Array, *optional: Any, out: Any = None) -> tuple[Any, ...]:
        sample_weight, class_weight, bias, where, upstream = optional
        if out is None or out.dtype is not dtype:
            out = KERNELS[plan.precision].new_like(logits, dtype)
        rows = Rows(plan, labels, sample_weight, class_weight, upstream)
        loss = scalar(rows.run(logits, bias, where, out, options.scale))
        return (loss, out, sum_to_shape(out, bias.shape)) if with_bias else (loss, out)

    return run


def _pullback(*call: Any, **params: Any) -> Sequence[Any]:
    return loss_pullback(CROSS_ENTROPY, GRADIENTS, spelled_out_loss, *call, **params)


CROSS_ENTROPY = Op(
    "cross_entropy",
    INPUTS,
    _infer,
    _impl,
    _pullback,
    prepare=_prepare,
    in_place=(0,),
    out_result=lambda options, wrt: 1 + wrt.index("logits") if "logits" in wrt else None,
)
