"""Sigmoid, softplus and log1mexp, which rewrites put in place of formulas that overflow."""

import math
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.op import Op, plain
from ...ops.strong import kernel_ufunc, over, times
from ..node.expr import Expr, defer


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


@np.errstate(divide="ignore")
def _compute_log1mexp(x: Array) -> Any:
    result = np.asarray(np.log1p(-np.exp(x)))
    near = x > -math.log(2)
    result[near] = np.log(-np.expm1(x[near]))
    return result


def _bell(x: Array, height: int, out: Array | None) -> Any:
    e = np.exp(-abs(x))
    return np.divide(height * e, np.square(1 + e), out=np.empty_like(x) if out is None else out)


# From x, since y * (1 - y) and 1 - y * y cancel.
SIGMOID_SLOPE = kernel_ufunc(
    "sigmoid_slope",
    ("x",),
    lambda x, out=None: _bell(x, 1, out),
    lambda inputs, y, g, wanted: [times(g, y * np.tanh(-0.5 * inputs[0]))],
)
TANH_SLOPE = kernel_ufunc(
    "tanh_slope",
    ("x",),
    lambda x, out=None: _bell(x + x, 4, out),
    lambda inputs, y, g, wanted: [times(-2 * g, y * np.tanh(inputs[0]))],
)
LOG1MEXP = Op(
    "log1mexp",
    ("x",),
    plain(lambda x: x, _compute_log1mexp),
    lambda inputs, y, g, wanted: [
        over(times(g, np.exp(x := inputs[0].astype(g.dtype))), -abs(np.expm1(x)))
    ],
)
SIGMOID = Op(
    "sigmoid",
    ("x",),
    plain(lambda x: x, _compute_sigmoid),
    lambda inputs, y, g, wanted: [times(g, SIGMOID_SLOPE(inputs[0].astype(g.dtype)))],
    kind="elementwise",
    in_place=(0,),
)
SOFTPLUS = Op(
    "softplus",
    ("x",),
    plain(lambda x: x, _compute_softplus),
    lambda inputs, y, g, wanted: [times(g, sigmoid(inputs[0].astype(g.dtype)))],
    kind="elementwise",
    in_place=(0,),
)


def sigmoid(x: Any) -> Expr:
    """Return 1 / (1 + exp(-x)) of a floating-point node."""
    return defer(SIGMOID, (x,), {})


def softplus(x: Any) -> Expr:
    """Return log(1 + exp(x)) of a floating-point node."""
    return defer(SOFTPLUS, (x,), {})
