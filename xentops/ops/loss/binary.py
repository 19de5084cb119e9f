"""The binary loss. Each entry is a row of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ...core.arrays import Array
from ...core.dtypes import compute_dtype, result_dtype
from ...core.losses import (
    Loss,
    LossCall,
    Rows,
    bad_entry,
    group_gradients,
    loss_dims,
    reduce_losses,
)
from ...core.op import Binding
from ...core.options import flag
from ...core.results import deliver
from ...core.specs import Dims, Spec, check_broadcast, check_logits, last_dims
from ...shape import Shape, ShapeError, same_shape
from ..strong import times
from .calls import GRADIENTS, OPTIONS
from .gradients import evaluate, gradient_target

INPUTS = ("logits", "labels", "sample_weight", "pos_weight", "bias", "where", "upstream")


def _aligned(shape: Shape, logits: Shape) -> Shape:
    """Drop or add a last axis of length 1, if that gives the logits' rank."""
    if shape[len(logits) :] == (1,):
        return shape[:-1]
    return (*shape, 1) if logits[len(shape) :] == (1,) else shape


class BinaryCall(LossCall):
    def __init__(self, specs: Sequence[Any], **params: Any) -> None:
        named = dict(zip(INPUTS, specs, strict=True))
        logits, labels, _, pos_weight, bias, where, _ = specs
        shape, dtype = logits.shape, result_dtype("logits", logits.dtype)
        result_dtype("labels", labels.dtype)
        if not same_shape(_aligned(labels.shape, shape), shape):
            raise ShapeError(f"labels has shape {labels.shape}; it must be the logits', {shape}")
        check_logits("logits", logits, bias, where)
        if pos_weight is not None:
            result_dtype("pos_weight", pos_weight.dtype)
            check_broadcast("pos_weight", pos_weight.shape, "logits", shape)
        super().__init__(BINARY_CROSS_ENTROPY.title(params), named, (shape, dtype), (), params)
        self.settings = self.scale, params["label_smoothing"], params["checks_labels"]

    def _check_per_row(self, name: str, given: Spec) -> None:
        shape = given.shape if name == "upstream" else _aligned(given.shape, self.row_shape)
        super()._check_per_row(name, Spec(shape, given.dtype))

    def per_row(self, values: Array | None) -> Any:
        if values is None or values.ndim == len(self.row_shape):
            return values
        return values.reshape(() if values.size == 1 else _aligned(values.shape, self.row_shape))


class BinaryRows(Rows):
    sliced = (*Rows.sliced, "labels", "pos_weight")

    def __init__(self, call: BinaryCall, given: Mapping[str, Any]) -> None:
        self.labels, self.pos_weight = call.per_row(given["labels"]), given["pos_weight"]
        super().__init__(call, given)

    def mass(self) -> Array | None:
        return self.given["where"]

    def run(self, logits: Any, bias: Any, where: Any, grad: Any, scale: float, *others: Any) -> Any:
        """As `LabelledRows.run`. The last of the `others` may receive the labels' gradient."""
        weights, divisor = self.moderate_weights()
        inputs = logits, self.labels, weights, self.pos_weight, bias, where, self.upstream
        outputs = (grad, *others, None, None, None)[:4]
        loss = self.call.kernels.binary_cross_entropy(
            inputs, outputs, self.call.settings, divisor, self.factor * scale
        )
        return self.reject_labels() if loss is None else float(loss)

    def label_gradient(self, logits: Array, bias: Array | None, where: Array | None) -> Array:
        gradient = self.call.kernels.new_like(logits, self.call.dtype)
        self.run(logits, bias, where, None, 1.0, None, None, gradient)
        return gradient.reshape(self.given["labels"].shape)

    def check_labels(self) -> None:
        inputs = self.labels, self.labels, None, None, None, self.given["where"], None
        call, is_checked = self.call, self.call.settings[-1] and self.labels.dtype != bool
        if is_checked and not call.kernels.are_binary_labels(inputs):
            self.reject_labels()

    def reject_labels(self) -> NoReturn:
        labels, where = self.call.per_row(self.given["labels"]), self.given["where"]
        bad = ~((labels >= 0) & (labels <= 1)) & (True if where is None else where)
        rule = "a label must be from 0 to 1"
        if labels[bad][0] < 0:
            rule += " (for labels of -1 and 1, pass labels > 0; to skip entries, pass where)"
        given = self.given["labels"]
        raise bad_entry(self.call.function, "labels", given, np.reshape(bad, given.shape), rule)


def _bind(*specs: Any, **params: Any) -> Binding:
    call = BinaryCall(specs, **params)
    kernels, count = call.kernels, call.even_divisor
    is_direct = count is not None and specs[5] is None and specs[0].shape == specs[1].shape

    def run(*inputs: Any, out: Any = None) -> tuple[Any, ...]:
        if is_direct and out is None and call.wrt in ((), ("logits",)):
            grad = kernels.new_like(inputs[0], call.dtype) if call.wrt else None
            outputs = grad, None, None, None
            loss = kernels.binary_cross_entropy(inputs, outputs, call.settings, count, call.scale)
            if loss is not None:
                return (loss,) if grad is None else (loss, deliver(grad, None))
        grad = None if out is None else gradient_target(call, "logits", inputs, out, 2)
        rows = BinaryRows(call, dict(zip(INPUTS, inputs, strict=True)))
        if out is not None:
            rows.check_labels()
        return evaluate(rows, inputs, grad, out)

    return call.results, run


def _formula(*inputs: Any, reduction: str, label_smoothing: float, scale: float, **_: Any) -> Any:
    logits, labels, weights, pos_weight, bias, where = inputs
    dtype = compute_dtype(result_dtype("logits", logits.dtype))
    z = logits.astype(dtype) * scale
    z = z if bias is None else z + bias.astype(dtype)
    targets = labels.astype(dtype).reshape(logits.shape)
    targets = targets * (1 - label_smoothing) + label_smoothing / 2
    positive = targets if pos_weight is None else targets * pos_weight.astype(dtype)
    losses = times(positive, np.logaddexp(0, -z)) + times(1 - targets, np.logaddexp(0, z))
    mass = np.ones(logits.shape, dtype, like=logits)
    if weights is not None:
        shape = () if weights.size == 1 else _aligned(weights.shape, logits.shape)
        mass = mass * weights.astype(dtype).reshape(shape)
    mass = mass if where is None else np.where(where, mass, 0)
    return reduce_losses(times(mass, losses), mass, reduction)


def _layout(inputs: Sequence[Any], results: Any, wrt: Any, **_: Any) -> Dims:
    named, ndim = dict(zip(INPUTS, inputs, strict=True)), inputs[0].ndim
    placed: Any = {"pos_weight": last_dims(named["pos_weight"], ndim)}
    for name in ("labels", "sample_weight"):  # which may have one axis more or less
        if (x := named[name]) is not None and (name == "labels" or x.size != 1):
            placed[name] = tuple(range(x.ndim))
    return loss_dims(named, results, ndim, (), wrt, **placed)


BINARY_CROSS_ENTROPY: Loss = Loss(
    "binary_cross_entropy",
    INPUTS,
    _bind,
    layout=_layout,
    # A formula that was written by hand holds for any labels, and so must what replaces it.
    options={
        **{name: OPTIONS[name] for name in ("reduction", "label_smoothing", "scale")},
        "checks_labels": flag,
    },
    defaults={"reduction": "mean", "label_smoothing": 0.0, "scale": 1.0, "checks_labels": True},
    required=2,
    in_place=(0,),
    out_result=lambda wrt, **_: 1 + wrt.index("logits") if "logits" in wrt else None,
    takes_logits=True,
    gradients=GRADIENTS,
    formula=_formula,
    weigh=lambda specs, given, **params: BinaryRows(BinaryCall(specs, **params), given),
    weighed_by=("where",),
    masses=("where",),
)


def binary_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Any:
    """Return the loss of logistic regression, for ``z = scale * logits + bias``.

    Each entry's is ``pos_weight * t * softplus(-z) + (1 - t) * softplus(z)``.

    Parameters
    ----------
    labels : array_like
        From 0 to 1, in the shape of `logits`. A last axis of length 1 on either is ignored.
    pos_weight : array_like, optional
        Broadcasts to the logits. It does not change a mean's divisor.
    label_smoothing : float
        For s from 0 to 1, ``t = (1 - s) * labels + s / 2``.
    where : array_like of bool, optional
        Other entries count in neither the sum nor the divisor, whatever they hold.
    logits, reduction, sample_weight, scale, bias
        As for `cross_entropy`, with each entry as a row.

    Examples
    --------
    >>> np.exp(-xo.binary_cross_entropy(np.log([1.0, 3.0]), [0, 1], reduction="none"))
    array([0.5 , 0.75])
    """
    inputs = logits, labels, sample_weight, pos_weight, bias, where, None
    return BINARY_CROSS_ENTROPY.call(inputs, (reduction, label_smoothing, scale, True, False))[0]


def binary_cross_entropy_and_grad(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    wrt: str | Sequence[str] = "logits",
    upstream: ArrayLike | None = None,
    out: Array | None = None,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    scale: SupportsFloat = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> tuple[Any, ...]:
    """Return `binary_cross_entropy` and its gradient, from one trip through memory.

    `wrt`, `upstream` and `out` are as for `cross_entropy_and_grad`.

    Examples
    --------
    >>> xo.binary_cross_entropy_and_grad(np.log([1.0, 3.0]), [0, 1], reduction="sum")[1]
    array([ 0.5 , -0.25])
    """
    inputs = logits, labels, sample_weight, pos_weight, bias, where, upstream
    results = BINARY_CROSS_ENTROPY.call(inputs, (reduction, label_smoothing, scale, True, wrt), out)
    return results if type(wrt) is str else group_gradients(results, wrt)
