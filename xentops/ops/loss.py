"""Cross-entropy and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .._arrays import Array
from .._op import Op, Spec
from .._runtime import KERNELS
from ._arguments import accept, accept_logits, accept_optional
from ._broadcast import chunk_of, row_chunks, sum_to_shape
from ._dtypes import FLOAT64, INT64
from ._results import deliver, new_rows, writable_target
from ._rules import describe
from .loss_curvature import pullback_through, spelled_out_loss
from .loss_rows import Rows, times_unless_zero
from .loss_rules import (
    GRADIENTS,
    LossOptions,
    cached_loss_rule,
    gradient_names,
    loss_options,
    loss_rule,
)

INPUTS = ("logits", "labels", "sample_weight", "class_weight", "bias", "where", "upstream")
_ARRAY_OR_NONE = frozenset({ndarray, type(None)})
CHUNK = 1 << 18  # values held at once for the gradients that the loss kernel does not write


def _function_name(wrt: tuple[str, ...]) -> str:
    return "cross_entropy_and_grad" if wrt else "cross_entropy"


def _infer(
    logits: Any, labels: Any, *optional: Any, options: LossOptions, wrt: tuple[str, ...]
) -> tuple[Spec, ...]:
    required = logits.shape, logits.dtype, labels.shape, labels.dtype
    described = tuple(map(describe, optional))
    return loss_rule(_function_name(wrt), *required, described, options, wrt).results


@np.errstate(all="ignore")
def _label_gradient(rows: Rows, logits: Array, bias: Array | None, where: Array | None) -> Array:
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
def _run_with_bias_gradient(
    rows: Rows,
    logits: Array,
    bias: Array,
    where: Array | None,
    grad: Array | None,
    per_row: Sequence[Array | None],
) -> tuple[float, Array]:
    plan = rows.plan
    if grad is not None and plan.options.scale == 1 and plan.dtype == plan.loss_dtype:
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
    return loss, total.astype(plan.dtype, copy=False)


def _impl(
    logits: Array,
    labels: Array,
    sample_weight: Array | None,
    class_weight: Array | None,
    bias: Array | None,
    where: Array | None,
    upstream: Array | None,
    options: LossOptions,
    wrt: tuple[str, ...],
    out: Array | None = None,
) -> tuple[Any, ...]:
    optional = None
    if not (sample_weight is class_weight is bias is where is upstream is None):
        optional = tuple(map(describe, (sample_weight, class_weight, bias, where, upstream)))
    plan = cached_loss_rule(
        "cross_entropy_and_grad" if wrt else "cross_entropy",
        logits.shape,
        logits.dtype,
        labels.shape,
        labels.dtype,
        optional,
        options,
        wrt,
    )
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

    results: list[Any]
    if not wrt or wrt == ("logits",):
        loss = rows.run(logits, bias, where, grad, options.scale, losses, None, argmax)
        results = [] if grad is None else [grad if out is None else deliver(grad, out)]
    else:
        # What needs the logits or the labels comes before the kernel, which may overwrite them.
        gradients = {}
        if "labels" in wrt:
            gradients["labels"] = _label_gradient(rows, logits, bias, where)
        if "sample_weight" in wrt:
            plain_losses, mass = np.empty(plan.row_shape, plan.loss_dtype), rows.label_mass()
        per_row = losses, plain_losses, argmax
        if bias is not None and "bias" in wrt:
            loss, gradients["bias"] = _run_with_bias_gradient(
                rows, logits, bias, where, grad, per_row
            )
        else:
            loss = rows.run(logits, bias, where, grad, options.scale, *per_row)
        if plain_losses is not None and sample_weight is not None:
            plain_losses = plain_losses.reshape(plan.kept_shape)
            gradients["sample_weight"] = rows.weight_gradient(
                plain_losses, loss, mass, sample_weight.shape
            )
        if grad is not None:
            gradients["logits"] = grad
        results = [deliver(gradients[name], out if name == "logits" else None) for name in wrt]
    if argmax is not None:
        results.append(deliver(argmax, None))
    return plan.loss_dtype.type(loss) if losses is None else deliver(losses, None), *results


def _prepare(*specs: Any, options: LossOptions, wrt: tuple[str, ...]) -> Any:
    """Spare a plan's training step the checks that its shapes and buffers have already passed."""
    (shape, given_dtype), label_spec, *optional = specs
    required = shape, given_dtype, label_spec.shape, label_spec.dtype
    described = tuple(map(describe, optional))
    plan = cached_loss_rule(_function_name(wrt), *required, described, options, wrt)
    with_bias = wrt == ("logits", "bias") and options.scale == 1 and plan.dtype == plan.loss_dtype
    if (
        options.reduction == "none"
        or options.return_argmax
        or not (with_bias or wrt == ("logits",))
    ):
        return functools.partial(_impl, options=options, wrt=wrt)
    scalar, dtype = plan.loss_dtype.type, plan.dtype

    def run(logits: Array, labels: Array, *optional: Any, out: Any = None) -> tuple[Any, ...]:
        sample_weight, class_weight, bias, where, upstream = optional
        if out is None or out.dtype is not dtype:
            out = KERNELS[plan.precision].new_like(logits, dtype)
        rows = Rows(plan, labels, sample_weight, class_weight, upstream)
        loss = scalar(rows.run(logits, bias, where, out, options.scale))
        return (loss, out, sum_to_shape(out, bias.shape)) if with_bias else (loss, out)

    return run


def _pullback(
    inputs: Sequence[Any],
    _outputs: Sequence[Any],
    upstreams: Sequence[Any],
    wanted: Sequence[bool],
    options: LossOptions,
    wrt: tuple[str, ...],
) -> Sequence[Any]:
    names = tuple(name for name, needed in zip(INPUTS, wanted, strict=True) if needed)
    names = tuple(name for name in names if name in GRADIENTS)
    if wrt or wanted[INPUTS.index("class_weight")]:
        arguments = dict(zip(INPUTS, inputs, strict=True))
        return pullback_through(spelled_out_loss, arguments, upstreams, wanted, options, wrt)
    _, *gradients = CROSS_ENTROPY(*inputs[:-1], upstreams[0], options=options, wrt=names)
    by_name = dict(zip(names, gradients, strict=False))
    return [by_name.get(name) for name in INPUTS]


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


def _call(
    function: str, arrays: Sequence[Any], options: Sequence[Any], wrt: tuple[str, ...], out: Any
) -> tuple[Any, ...]:
    """The general way in, for any container and for lazy and Dask arguments."""
    logits, labels, sample_weight, class_weight, bias, where, upstream = arrays
    ready = logits is not None and labels is not None and type(options[4]) is float
    if _ARRAY_OR_NONE.issuperset(map(type, arrays)) and ready:
        return CROSS_ENTROPY.impl(*arrays, loss_options(function, *options), wrt, out)
    logits, scale, where = accept_logits(function, "logits", logits, options[4], where)
    return CROSS_ENTROPY(
        logits,
        accept(function, "labels", labels),
        accept_optional(function, "sample_weight", sample_weight),
        accept_optional(function, "class_weight", class_weight),
        accept_optional(function, "bias", bias),
        where,
        accept_optional(function, "upstream", upstream),
        options=loss_options(function, *options[:4], scale, *options[5:]),
        wrt=wrt,
        out=out,
    )


@functools.lru_cache(maxsize=1024)
def _plain_plan(
    shape: Any, dtype: Any, label_shape: Any, label_dtype: Any, given: Any, *_types: type
) -> Any:
    options = loss_options("", *given)
    plan = loss_rule("", shape, dtype, label_shape, label_dtype, None, options, ())
    fits = options.reduction != "none" and not options.return_argmax and plan.classes
    if fits and (plan.dense or label_dtype.kind in "biu"):
        mean = options.reduction != "sum"
        return plan.precision, plan.kernel_options, plan.axis, plan.dense, mean, plan.dtype
    return None


def plain_call(logits: Any, labels: Any, given: tuple[Any, ...], gradient: bool) -> Any:
    """The short way in, for two arrays and a reduction. None leaves the call, or its error, to
    `_call`."""
    if not type(logits) is type(labels) is ndarray:
        if type(logits) is not ndarray or not isinstance(labels, int | np.integer):
            return None
        labels = np.array(labels)
    try:
        # The types keep an axis or ignore_index of 1.0 from passing for 1.
        precision, options, axis, dense, mean, dtype = _plain_plan(
            logits.shape,
            logits.dtype,
            labels.shape,
            labels.dtype,
            given,
            given[0].__class__,
            given[3].__class__,
        )
    except (TypeError, ValueError):
        return None
    return KERNELS[precision].plain_cross_entropy(
        logits, labels, options, axis, dense, mean, dtype if gradient else None
    )


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    scale: float = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_argmax: bool = False,
) -> Any:
    """Return the softmax cross-entropy of `logits` against `labels`.

    A row is one slice along `axis`, and its loss is ``-sum(class_weight * t * log_softmax(z))``
    for targets t and ``z = scale * logits + bias``.

    Parameters
    ----------
    logits : array_like
        The mask of a masked array acts as `where`.
    labels : array_like
        Class indices, one per row, or dense targets of the shape of `logits`.
    axis : int
        The class axis.
    reduction : {"mean", "sum", "none", "mean_nonzero"}
        "mean" divides by the total row weight, and "mean_nonzero" by the number of rows whose
        weight is not 0. A divisor of 0 gives 0.
    sample_weight : array_like, optional
        Multiplies each row's loss. One element, or the rank of the rows.
    class_weight : array_like, optional
        One weight per class.
    label_smoothing : float
        For s from 0 to 1, the targets are ``(1 - s) * labels + s / classes``.
    ignore_index : int, optional
        Rows with this label add nothing, whatever they hold.
    scale, bias, where
        As for `softmax`. A label outside `where` gives +inf.
    softcap : float, optional
        Replace z by ``softcap * tanh(z / softcap)``.
    z_loss : float
        Add ``z_loss * logsumexp(z)**2`` to each row's loss.
    return_argmax : bool
        Also return each row's first largest class.

    Returns
    -------
    loss : scalar or ndarray
        float32 for float32 and half-precision logits, otherwise float64.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> logits = np.log([[1.0, 1.0], [1.0, 3.0]])
    >>> np.exp(-xo.cross_entropy(logits, [0, 1], reduction="none"))
    array([0.5 , 0.75])
    """
    given = axis, reduction, label_smoothing, ignore_index, scale, softcap, z_loss, return_argmax
    plain = sample_weight is class_weight is bias is where is None
    if not (plain and (results := plain_call(logits, labels, given, False))):
        arrays = logits, labels, sample_weight, class_weight, bias, where, None
        results = _call("cross_entropy", arrays, given, (), None)
    return results if return_argmax else results[0]


def cross_entropy_and_grad(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    wrt: str | Sequence[str] = "logits",
    upstream: ArrayLike | None = None,
    out: Array | None = None,
    axis: int = -1,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    scale: float = 1.0,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_argmax: bool = False,
) -> tuple[Any, ...]:
    """Return `cross_entropy` and its gradient, from one trip through memory.

    Parameters
    ----------
    wrt : {"logits", "bias", "sample_weight", "labels"}, or a tuple of them
        What to differentiate by. "labels" needs dense labels.
    upstream : array_like, optional
        The gradients are those of ``sum(upstream * loss)``. A scalar, or for the reduction "none"
        an array shaped like a `sample_weight`.
    out : ndarray, optional
        Receives the gradient for the logits. It may be `logits`.
    logits, labels, and the other options
        As for `cross_entropy`.

    Returns
    -------
    loss : scalar or ndarray
    grad : ndarray, or a tuple of them if `wrt` is one
        Each in the shape of its argument.
    argmax : ndarray
        Only with `return_argmax`.

    Examples
    --------
    >>> loss, grad = xo.cross_entropy_and_grad(np.log([[1.0, 3.0]]), [1])
    >>> grad
    array([[ 0.25, -0.25]])
    """
    given = axis, reduction, label_smoothing, ignore_index, scale, softcap, z_loss, return_argmax
    single = isinstance(wrt, str)
    plain = sample_weight is class_weight is bias is where is upstream is out is None
    if plain and single and wrt == "logits" and (pair := plain_call(logits, labels, given, True)):
        return pair
    names = gradient_names("cross_entropy_and_grad", wrt, GRADIENTS)
    arrays = logits, labels, sample_weight, class_weight, bias, where, upstream
    results = _call("cross_entropy_and_grad", arrays, given, names, out)
    return results if single else group_gradients(results, len(names))


def group_gradients(results: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Turn (loss, *gradients, [argmax]) into (loss, gradients, [argmax])."""
    return results[0], tuple(results[1 : 1 + count]), *results[1 + count :]
