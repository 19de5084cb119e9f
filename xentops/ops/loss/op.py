"""The cross-entropy op. It gives the loss, the gradients for `wrt`, and perhaps the argmax."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import mask_of
from ...core.broadcast import sum_to_shape
from ...core.losses import Loss, loss_dims
from ...core.op import Binding
from ...core.results import deliver
from ...core.specs import Dims
from .calls import GRADIENTS, INPUTS, OPTIONS, CrossEntropyCall, LossOptions, may_be_binary
from .formula import spelled_out_loss
from .gradients import evaluate, gradient_target
from .labels import check_binary
from .masked import without_masked_rows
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
        grad = None if out is None else gradient_target(call, "logits", inputs, out, 1 + call.dense)
        # Without results a label is bad, and `LabelledRows` will name it.
        if not (in_one_step and grad is out and (results := reduced(inputs, grad, settings))):
            return evaluate(
                LabelledRows(call, dict(zip(INPUTS, inputs, strict=True))), inputs, grad, out
            )
        if call.sums_bias:
            return *results, deliver(sum_to_shape(results[1], inputs[4].shape), None)
        return results

    return call.results, run


def _finish(given: Any, inputs: list[Any], params: dict[str, Any], out: Any) -> Any:
    logits, labels, *_ = inputs
    is_dense = type(labels) is np.ndarray and labels.shape == logits.shape
    if is_dense and may_be_binary(labels, params["axis"]):
        # Now, and whole, even if the logits are lazy or in chunks.
        check_binary(CROSS_ENTROPY.title(params), labels)
    return without_masked_rows(CROSS_ENTROPY, mask_of(given[0]), inputs, params, out)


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
