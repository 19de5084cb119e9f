"""Sigmoid and softplus, which rewrites put in place of formulas that overflow."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._arrays import Array
from ..._op import Expr, Op, defer


def _compute_sigmoid(x: Array, out: Array | None = None) -> Array:
    out = np.negative(x, out=np.empty_like(x) if out is None else out)
    with np.errstate(over="ignore"):  # 1 / inf is the right answer
        np.exp(out, out=out)
    out += 1
    return np.reciprocal(out, out=out)


def _compute_softplus(x: Array, out: Array | None = None) -> Any:
    tail = np.abs(x, out=np.empty_like(x))
    np.log1p(np.exp(np.negative(tail, out=tail), out=tail), out=tail)
    positive = x.clip(x.dtype.type(0), x.dtype.type(np.inf), out=out)  # quicker than `maximum`
    return np.add(positive, tail, out=tail if out is None else out)


SIGMOID = Op(
    "sigmoid",
    ("x",),
    lambda x: x.spec,
    _compute_sigmoid,
    lambda inputs, y, g, wanted: [g * y * (1 - y)],
    in_place=(0,),
)
SOFTPLUS = Op(
    "softplus",
    ("x",),
    lambda x: x.spec,
    _compute_softplus,
    lambda inputs, y, g, wanted: [g * sigmoid(inputs[0])],
    in_place=(0,),
)


def sigmoid(x: Any) -> Expr:
    """Return 1 / (1 + exp(-x)) of a floating-point node."""
    return defer(SIGMOID, (x,), {})


def softplus(x: Any) -> Expr:
    """Return log(1 + exp(x)) of a floating-point node."""
    return defer(SOFTPLUS, (x,), {})
