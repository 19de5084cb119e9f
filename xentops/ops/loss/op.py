"""The cross-entropy op. It gives the loss, the gradients for `wrt`, and perhaps the argmax."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array, mask_of
from ...core.broadcast import sum_to_shape
from ...core.intake import naming
from ...core.losses import Loss, loss_dims
from ...core.op import Binding
from ...core.results import deliver, new_rows, writable_target
from ...core.specs import Dims
from .calls import GRADIENTS, INPUTS, OPTIONS, CrossEntropyCall, LossOptions, may_be_binary
from .formula import spelled_out_loss
from .gradients import label_gradient, run_with_bias_gradient
from .labels import check_binary
from .rows import LabelledRows


def bind_loss(function: str, *specs: Any, wrt: tuple[str, ...], **options: Any) -> Binding:
    """Bind the loss for a function of this name."""
    call = CrossEntropyCall(function, specs, wrt, **options)
    _, labels, sample_weight, class_weight, *_ = specs
    in_one_step = (
        call.options.reduction != "none"
        and not call.options.return_argmax
        and (wrt in ((), ("logits",)) or (wrt == ("logits", "bias") and call.sums_bias))
        and (call.dense or labels.dtype.kind in "biu")
        and (sample_weight is None or sample_weight.shape in (call.row_shape, call.kept_shape))
        and (class_weight is None or (not call.dense and call.axis == len(call.row_shape)))
    )
    reduced = call.kernels.reduced_cross_entropy
    dtype = call.dtype if wrt else None
    settings = call.kernel_options, call.counting, call.axis, call.dense, dtype
    is_direct = in_one_step and not (call.may_be_binary or call.sums_bias)

    def run(*inputs: Any, out: Any = None) -> tuple[Any, ...]:
        return (is_direct and out is None and reduced(inputs, None, settings)) or steps(inputs, out)

    def steps(inputs: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        if call.may_be_binary:
            check_binary(function, inputs[1])
        grad = None if out is None else _gradient_target(call, inputs, out)
        # Without results a label is bad, and `LabelledRows` will name it.
        if not (in_one_step and grad is out and (results := reduced(inputs, grad, settings))):
            return _evaluate(call, inputs, grad, out)
        if call.sums_bias:
            return *results, deliver(sum_to_shape(results[1], inputs[4].shape), None)
        return results

    return call.results, run


def _gradient_target(call: CrossEntropyCall, inputs: tuple[Any, ...], out: Array) -> Array:
    if "logits" not in call.wrt:
        raise ValueError(
            f"{call.function}: out receives the logits' gradient, so wrt needs 'logits'"
        )
    logits, labels, sample_weight, class_weight, bias, where, upstream = inputs
    targets, indices = (labels, None) if call.dense else (None, labels)
    others = indices, sample_weight, class_weight, where, upstream
    in_step = logits, targets, bias
    return writable_target(call.function, out, logits.shape, call.dtype, in_step, others)


def _evaluate(call: CrossEntropyCall, inputs: Any, grad: Array | None, out: Array | None) -> Any:
    logits, *_, bias, where, _ = inputs
    rows = LabelledRows(call, dict(zip(INPUTS, inputs, strict=True)))
    if grad is None and "logits" in call.wrt:
        grad = call.kernels.new_like(logits, call.dtype)
    # What needs the logits or the labels comes before the kernel, which may overwrite them.
    outputs, gradients = rows.outputs(partial(new_rows, logits)), {"logits": grad}
    if "labels" in call.wrt:
        gradients["labels"] = label_gradient(rows, logits, bias, where)
    if "bias" in call.wrt:
        loss, gradients["bias"] = run_with_bias_gradient(rows, logits, bias, where, grad, outputs)
    else:
        loss = rows.run(logits, bias, where, grad, call.options.scale, *outputs)
    if grad is not None and out is not None:
        gradients["logits"] = deliver(grad, out)
    return rows.results(loss, gradients, outputs, call.wrt, out)


def _finish(given: Any, inputs: list[Any], params: dict[str, Any], out: Any) -> Any:
    """Give the rows that are masked throughout no weight, whatever label they have."""
    logits, labels, weight, *others = inputs
    mask, function = mask_of(given[0]), CROSS_ENTROPY.title(params)
    is_dense = type(labels) is np.ndarray and labels.shape == logits.shape
    if is_dense and may_be_binary(labels, params["axis"]):
        check_binary(function, labels)  # now, and whole, even if the logits are lazy or in chunks
    if mask is None:
        return CROSS_ENTROPY(*inputs, out=out, **params)
    with naming(function):
        call = CrossEntropyCall(function, inputs, **{**params, "scale": 1.0})

    def kept(values: Any) -> Any:
        present = ~mask.all(call.axis, keepdims=values.ndim == mask.ndim)
        return np.where(present, values if values.size != 1 else values.reshape(()), False)

    weights = kept(np.array(1.0) if weight is None else weight)
    labels = labels if call.dense else kept(labels)
    results = list(CROSS_ENTROPY(logits, labels, weights, *others, out=out, **params))
    for i, name in enumerate(call.wrt, 1):
        if name == "sample_weight":
            sizes = weight.shape if weight.size != 1 else (1,) * weights.ndim
            spread = tuple(axis for axis, size in enumerate(sizes) if size == 1)
            results[i] = kept(results[i]).sum(spread).reshape(weight.shape)
    return tuple(results)


def _layout(inputs: Sequence[Any], results: Any, axis: int, wrt: Any, **_: Any) -> Dims:
    named, ndim = dict(zip(INPUTS, inputs, strict=True)), inputs[0].ndim
    return loss_dims(named, results, ndim, (axis % ndim,), wrt, class_weight=(axis % ndim,))


def weigh(function: str, specs: Sequence[Any], given: Any, **params: Any) -> LabelledRows:
    return LabelledRows(CrossEntropyCall(function, specs, **{**params, "wrt": ()}), given)


CROSS_ENTROPY: Loss = Loss(
    "cross_entropy",
    INPUTS,
    lambda *specs, **params: bind_loss(CROSS_ENTROPY.title(params), *specs, **params),
    layout=_layout,
    options=OPTIONS,
    defaults=LossOptions._field_defaults,
    required=2,
    in_place=(0,),
    out_result=lambda wrt, **_: 1 + wrt.index("logits") if "logits" in wrt else None,
    takes_logits=True,
    finish=_finish,
    gradients=GRADIENTS,
    formula=spelled_out_loss,
    weigh=lambda *arguments, **params: weigh(CROSS_ENTROPY.title(params), *arguments, **params),
    weighed_by=("labels", "class_weight"),
    masses=("class_weight", "ignore_index"),
)
