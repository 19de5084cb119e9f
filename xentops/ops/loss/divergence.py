"""The KL divergence between two softmaxes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from ...core.arrays import Array, mask_of
from ...core.dtypes import FLOAT32, DType, compute_dtype, result_dtype
from ...core.losses import (
    Loss,
    LossCall,
    Rows,
    group_gradients,
    loss_dims,
    per_row,
    reduce_losses,
)
from ...core.op import Binding
from ...core.results import new_rows
from ...core.specs import Dims, check_logits
from ...shape import ShapeError, normalize_axes, same_shape
from ..softmax import log_softmax
from ..strong import times
from .calls import OPTIONS
from .gradients import gradient_target
from .masked import without_masked_rows

INPUTS = ("p_logits", "q_logits", "sample_weight", "where", "upstream")
SIDES = ("q_logits", "p_logits")  # `out` is for the first of these that is wanted


def _dtype(p: Any, q: Any) -> DType:
    dtypes = {result_dtype("p_logits", p.dtype), result_dtype("q_logits", q.dtype)}
    return dtypes.pop() if len(dtypes) == 1 else max(FLOAT32, *dtypes, key=lambda x: x.itemsize)


def _call(specs: Sequence[Any], **params: Any) -> LossCall:
    p, q, _, where, _ = specs
    if not same_shape(p.shape, q.shape):
        raise ShapeError(
            f"p_logits has shape {p.shape} and q_logits {q.shape}; they must be the same (to share "
            "a row, use np.broadcast_to)"
        )
    check_logits("p_logits", p, None, where)
    named, axes = dict(zip(INPUTS, specs, strict=True)), normalize_axes(params["axis"], p.ndim)
    return LossCall(KL_DIVERGENCE.title(params), named, (p.shape, _dtype(p, q)), axes, params)


def _bind(*specs: Any, **params: Any) -> Binding:
    call = _call(specs, **params)
    kernels, wrt, settings = call.kernels, call.wrt, (*call.axes, call.scale)
    count = call.even_divisor
    side = next((name for name in SIDES if name in wrt), SIDES[0])

    def run(*inputs: Any, out: Any = None) -> tuple[Any, ...]:
        p, q, _, where, _ = inputs
        if count is not None and out is None and wrt in ((), SIDES[:1]):
            grad = kernels.new_like(q, call.dtype) if wrt else None
            loss = kernels.kl_divergence(inputs, (grad, None, None, None), *settings, count, 1)
            return (loss, grad) if wrt else (loss,)
        found = {} if out is None else {side: gradient_target(call, side, inputs, out, 2)}
        for name, x in zip(SIDES, (q, p), strict=True):
            if name in wrt and name not in found:
                found[name] = kernels.new_like(x, call.dtype)
        rows = Rows(call, dict(zip(INPUTS, inputs, strict=True)))
        outputs, (weights, divisor) = rows.outputs(partial(new_rows, p)), rows.moderate_weights()
        arrays = (p, q, weights, where, rows.upstream), (*map(found.get, SIDES), *outputs)
        loss = kernels.kl_divergence(*arrays, *settings, divisor, rows.factor)
        return rows.results(loss, found, outputs, wrt, **{side: out})

    return call.results, run


def _finish(given: Any, inputs: list[Any], params: dict[str, Any], out: Any) -> Any:
    if type(scale := params["scale"]) is not float:  # a lazy one, which both sides need
        dtype = _dtype(*inputs[:2])
        wide = scale.astype(compute_dtype(dtype))
        scaled = [times(x.astype(wide.dtype), wide) for x in inputs[:2]]
        loss, *rest = _finish(given, scaled + inputs[2:], {**params, "scale": 1.0}, out)
        pairs = zip(params["wrt"], rest, strict=True)
        return loss, *[(x * wide if name in SIDES else x).astype(dtype) for name, x in pairs]
    return without_masked_rows(KL_DIVERGENCE, mask_of(given[0]), inputs, params, out)


def _formula(*inputs: Any, axis: int, reduction: str, scale: float) -> Any:
    p, q, weights, where = inputs
    dtype = compute_dtype(_dtype(p, q))
    log_p, log_q = (log_softmax(x.astype(dtype), axis, scale=scale, where=where) for x in (p, q))
    losses = times(np.exp(log_p), log_p - log_q).sum(axis)
    mass = np.ones(losses.shape, dtype, like=losses)
    if weights is not None:
        mass = mass * per_row(weights, losses.ndim, axis).astype(dtype)
    return reduce_losses(times(mass, losses), mass, reduction)


def _layout(inputs: Sequence[Any], results: Any, axis: int, wrt: Any, **_: Any) -> Dims:
    ndim = inputs[0].ndim
    return loss_dims(dict(zip(INPUTS, inputs, strict=True)), results, ndim, (axis % ndim,), wrt)


KL_DIVERGENCE: Loss = Loss(
    "kl_divergence",
    INPUTS,
    _bind,
    layout=_layout,
    options={name: OPTIONS[name] for name in ("axis", "reduction", "scale")},
    defaults={"axis": -1, "reduction": "mean", "scale": 1.0},
    required=2,
    in_place=(0, 1),
    out_result=lambda wrt, **_: next((1 + wrt.index(x) for x in SIDES if x in wrt), None),
    takes_logits=True,
    finish=_finish,
    gradients=(*SIDES, "sample_weight"),
    formula=_formula,
    weigh=lambda specs, given, **params: Rows(_call(specs, **params), given),
)


def kl_divergence(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    *,
    axis: int = -1,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    scale: SupportsFloat = 1.0,
    where: ArrayLike | None = None,
) -> Any:
    """Return ``sum(p * (log(p) - log(q)))`` in nats, for the softmaxes p and q of two logits.

    It is never negative, and exactly 0 for equal rows. A class that p rules out adds nothing, and
    one that only q rules out gives +inf.

    Parameters
    ----------
    p_logits, q_logits : array_like
        Of one shape. Log-probabilities are logits too.
    scale, where
        As for `softmax`, on both sides.
    axis, reduction, sample_weight
        As for `cross_entropy`. A mean is over the rows.

    Examples
    --------
    >>> xo.kl_divergence([[0.0, -np.inf], [1, 2]], [[0, 0], [5, 6]], reduction="none") / np.log(2)
    array([1., 0.])
    """
    inputs = p_logits, q_logits, sample_weight, where, None
    return KL_DIVERGENCE.call(inputs, (axis, reduction, scale, False))[0]


def kl_divergence_and_grad(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    *,
    wrt: str | Sequence[str] = "q_logits",
    upstream: ArrayLike | None = None,
    out: Array | None = None,
    axis: int = -1,
    reduction: str = "mean",
    sample_weight: ArrayLike | None = None,
    scale: SupportsFloat = 1.0,
    where: ArrayLike | None = None,
) -> tuple[Any, ...]:
    """Return `kl_divergence` and its gradient, from one trip through memory.

    Parameters
    ----------
    wrt : {"q_logits", "p_logits", "sample_weight"}, or a tuple of them
        What to differentiate by.
    upstream, out
        As for `cross_entropy_and_grad`. If both logits are in `wrt`, `out` is for `q_logits`.

    Examples
    --------
    >>> xo.kl_divergence_and_grad(np.log([1.0, 3.0]), [0.0, 0.0])[1]
    array([ 0.25, -0.25])
    """
    inputs = p_logits, q_logits, sample_weight, where, upstream
    results = KL_DIVERGENCE.call(inputs, (axis, reduction, scale, wrt), out)
    return results if type(wrt) is str else group_gradients(results, wrt)
