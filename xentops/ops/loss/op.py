"""The cross-entropy op. It gives the loss, the gradients for `wrt`, and perhaps the argmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays import Array
from ..._op import Op, Spec
from ..._runtime import KERNELS
from .._ambiguity import check_binary
from .._broadcast import sum_to_shape
from .._dtypes import INT64
from .._results import deliver, new_rows, writable_target
from .._rules import describe
from .curvature import loss_pullback, spelled_out_loss
from .gradients import label_gradient, run_with_bias_gradient
from .rows import Rows
from .rules import GRADIENTS, INPUTS, LossOptions, LossPlan, cached_loss_rule, loss_rule

_BIAS = INPUTS.index("bias")


def function_name(wrt: tuple[str, ...]) -> str:
    return "cross_entropy_and_grad" if wrt else "cross_entropy"


def _infer(*inputs: Any, options: LossOptions, wrt: tuple[str, ...]) -> tuple[Spec, ...]:
    return loss_rule(function_name(wrt), tuple(map(describe, inputs)), options, wrt).results


def evaluate(plan: LossPlan, inputs: tuple[Any, ...], out: Array | None) -> tuple[Any, ...]:
    """Return the op's results for the arrays that `plan` was made for."""
    if plan.may_be_binary:
        check_binary(plan.function, inputs[1])
    grad = None if out is None else _gradient_target(plan, inputs, out)
    if (call := plan.one_step) and grad is out:
        results = KERNELS[plan.precision].reduced_cross_entropy(inputs, grad, call)
        if results and plan.sums_bias:
            bias = inputs[_BIAS]
            return *results, deliver(sum_to_shape(results[1], bias.shape), None)
        if results:  # or else a label is bad, and `Rows` will name it
            return results
    return _evaluate_rows(plan, inputs, grad, out)


def _gradient_target(plan: LossPlan, inputs: tuple[Any, ...], out: Array) -> Array:
    if "logits" not in plan.wrt:
        raise ValueError(
            f"{plan.function}: out receives the logits' gradient, so wrt needs 'logits'"
        )
    logits, labels, sample_weight, class_weight, bias, where, upstream = inputs
    targets, indices = (labels, None) if plan.dense else (None, labels)
    others = indices, sample_weight, class_weight, where, upstream
    in_step = logits, targets, bias
    return writable_target(plan.function, out, logits.shape, plan.dtype, in_step, others)


def _evaluate_rows(
    plan: LossPlan, inputs: tuple[Any, ...], grad: Array | None, out: Array | None
) -> tuple[Any, ...]:
    logits, labels, sample_weight, class_weight, bias, where, upstream = inputs
    options, wrt = plan.options, plan.wrt
    rows = Rows(plan, labels, sample_weight, class_weight, upstream)
    losses = plain_losses = argmax = None
    if grad is None and "logits" in wrt:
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


def _plan(inputs: tuple[Any, ...], options: LossOptions, wrt: tuple[str, ...]) -> LossPlan:
    return cached_loss_rule(function_name(wrt), tuple(map(describe, inputs)), options, wrt)


def _impl(
    *inputs: Any, options: LossOptions, wrt: tuple[str, ...], out: Array | None = None
) -> tuple[Any, ...]:
    return evaluate(_plan(inputs, options, wrt), inputs, out)


def _prepare(*specs: Any, options: LossOptions, wrt: tuple[str, ...]) -> Any:
    plan = _plan(specs, options, wrt)
    return lambda *inputs, out=None: evaluate(plan, inputs, out)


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
