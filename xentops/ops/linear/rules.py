"""The shape rule of linear cross-entropy."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..._op import Spec
from ...shape import ShapeError, same_shape
from .._dtypes import FLOAT32, result_dtype
from .._rules import cached, names_errors
from ..loss.rules import LossOptions, LossPlan, loss_rule
from .rows import GATHER_COST

GRADIENTS = ("x", "w", "bias", "sample_weight")
SMALL, TINY = 1 << 22, 1 << 14  # values in x, w and the logits together


class LinearPlan(NamedTuple):
    """What the shapes, dtypes and options of a call decide."""

    loss: LossPlan  # for the logits, which are never whole
    gradients: dict[str, Spec]
    results: tuple[Spec, ...]
    cancels: bool  # rows or classes may be weightless or absent
    small: bool  # needs neither chunks nor conversions
    tiny: bool


def function_name(wrt: tuple[str, ...]) -> str:
    return "linear_cross_entropy_and_grad" if wrt else "linear_cross_entropy"


@names_errors
def _logits(_function: str, x: Spec, w: Spec) -> Spec:
    """Return what ``x @ w.T`` would be."""
    dtypes = result_dtype("x", x.dtype), result_dtype("w", w.dtype)
    if not x.shape:
        raise ShapeError("x has shape (); it must be (..., features)")
    features = x.shape[-1]
    if len(w.shape) != 2 or not same_shape(w.shape[1:], (features,)):
        transposed = len(w.shape) == 2 and w.shape[0] == features
        raise ShapeError(
            f"w has shape {w.shape}; for x of shape {x.shape} it must be (classes, {features})"
            + (": pass w.T, which costs nothing" if transposed else "")
        )
    try:
        dtype = np.promote_types(x.dtype, w.dtype)
    except TypeError:  # bfloat16 has no common dtype with float16 or the wider integers
        dtype = max(*dtypes, FLOAT32, key=lambda each: each.itemsize)
    return Spec((*x.shape[:-1], w.shape[0]), dtype)


def linear_rule(
    described: tuple[Any, ...], options: LossOptions, wrt: tuple[str, ...]
) -> LinearPlan:
    """Check a call, given the `Described` of x, w and the other inputs of `loss_rule`."""
    function = function_name(wrt)
    x, w = map(Spec._make, described[:2])
    factors, logits = {"x": x, "w": w}, _logits(function, x, w)
    loss_wrt = tuple("logits" if name in factors else name for name in wrt)
    loss = loss_rule(function, (logits, *described[2:]), options, loss_wrt)
    gradients = dict(zip(wrt, loss.results[1:], strict=False))
    for name, (shape, dtype) in factors.items():
        if name in wrt:
            own = loss.dtype if dtype.kind in "biu" else result_dtype(name, dtype)
            gradients[name] = Spec(shape, own)
    results = loss.results[0], *(gradients[name] for name in wrt), *loss.results[1 + len(wrt) :]
    *_, sample_weight, class_weight, _, where, upstream = described
    cancels = options.ignore_index is not None or any(
        (sample_weight, class_weight, where, upstream)
    )
    sizes = [math.prod(shape) for shape in (x.shape, w.shape, logits.shape)]
    values = sum(sizes) if all(type(size) is int and size for size in sizes) else math.inf
    small = values <= SMALL and x.dtype == w.dtype == loss.loss_dtype
    if small and cancels and loss.classes > GATHER_COST:
        small = values <= SMALL // 16  # beyond this, skipping rows is worth a closer look
    return LinearPlan(loss, gradients, results, cancels, small, values <= TINY)


cached_linear_rule = cached(linear_rule)
