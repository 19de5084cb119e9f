"""Hand-written sigmoid, softplus and logaddexp, to forms that cannot overflow."""

from typing import Any

import numpy as np

from ..node.expr import Expr
from ..numpy.elementwise import (
    ADD,
    DIVIDE,
    EXP,
    LOG,
    NEGATIVE,
    POWER,
    RECIPROCAL,
    SUBTRACT,
    ufunc_op,
)
from ..numpy.logistic import LOG1MEXP, SIGMOID, sigmoid, softplus
from ..numpy.reductions import SUM
from ..rewriting import rewrite
from .matching import either_order, is_kernel_float, number, unreshaped
from .softmax import exponent, is_exp

LOG1P = ufunc_op(np.log1p)
_MOST_TERMS = 8  # keeps the search short on a long chain of additions


def _beside_one(node: Expr) -> Expr | None:
    """Return x if `node` is 1 + x."""
    for x, one in either_order(node) if node.op is ADD else ():
        if number(one) == 1 and x.spec == node.spec:
            return x
    return None


def _adds_exponentials(node: Expr, terms: int = _MOST_TERMS) -> bool:
    """Tell whether rewrites will find a stable form for the logarithm of `node`."""
    if node.op is ADD and terms > 1:
        parts = [x for x in node.inputs if number(x) != 1]
        return bool(parts) and all(
            x.dtype == node.dtype and _adds_exponentials(x, terms - 1) for x in parts
        )
    total = unreshaped(node)
    return is_kernel_float(total) and is_exp(total.inputs[0] if total.op is SUM else node)


def _logarithm(node: Expr) -> Any:
    return exponent(node) if is_exp(node) else np.log(node)


@rewrite(LOG, LOG1P, stage="stabilize")
def fuse_logaddexp(node: Expr) -> Any:
    """log(1 + exp(x)) -> softplus(x), and log(exp(a) + exp(b)) -> logaddexp(a, b)."""
    (total,) = node.inputs
    if not _adds_exponentials(total):
        return None
    if (rest := _beside_one(total) if node.op is LOG else total) is not None:
        return softplus(_logarithm(rest))
    return np.logaddexp(*map(_logarithm, total.inputs)) if total.op is ADD else None


@rewrite(ufunc_op(np.logaddexp), stage="stabilize")
def logaddexp_to_softplus(node: Expr) -> Any:
    """logaddexp(0, x) -> softplus(x), which has a shorter gradient."""
    for x, zero in either_order(node):
        if number(zero) == 0 and is_kernel_float(x):
            return softplus(x)
    return None


@rewrite(DIVIDE, RECIPROCAL, POWER, stage="stabilize")
def fuse_sigmoid(node: Expr) -> Any:
    """a / (1 + exp(-x)) -> a * sigmoid(x), and exp(x) / (1 + exp(x)) -> sigmoid(x)."""
    if node.op is POWER and number(node.inputs[1]) != -1:
        return None
    above, below = node.inputs if node.op is DIVIDE else (1, node.inputs[0])
    e = _beside_one(below)
    if e is None or not is_exp(e):
        return None
    if above is e:
        return sigmoid(exponent(e))
    # With another exponential above, inf * 0 would be no better than inf / inf.
    return None if getattr(above, "op", None) is EXP else above * sigmoid(-exponent(e))


def taken_from_one(log: Expr) -> Expr | None:
    """Return p if `log` is log(1 - p) or log1p(-p)."""
    (x,) = log.inputs
    if log.op is LOG1P:
        return x.inputs[0] if x.op is NEGATIVE else None
    return x.inputs[1] if x.op is SUBTRACT and number(x.inputs[0]) == 1 else None


@rewrite(LOG, LOG1P, stage="stabilize")
def log_of_sigmoid(node: Expr) -> Any:
    """log(sigmoid(x)) -> -softplus(-x), and log(1 - sigmoid(x)) -> -softplus(x)."""
    complement = taken_from_one(node)
    p = node.inputs[0] if complement is None else complement
    from_scipy = p.op.ufunc is not None and p.op.name == "expit"
    if (p.op is not SIGMOID and not from_scipy) or (node.op is LOG1P and complement is None):
        return None
    x = p.inputs[0].astype(p.dtype)
    return -softplus(-x if complement is None else x)


@rewrite(LOG, LOG1P, stage="stabilize")
def fuse_log1mexp(node: Expr) -> Any:
    """log(1 - exp(x)) -> log1mexp(x), and log(exp(x) - 1) -> x + log1mexp(-x)."""
    if (e := taken_from_one(node)) is not None:
        return LOG1MEXP(exponent(e)) if is_exp(e) else None
    (inner,) = node.inputs
    if node.op is LOG and inner.op is SUBTRACT and number(inner.inputs[1]) == 1:
        e = inner.inputs[0]
        return (x := exponent(e)) + LOG1MEXP(-x) if is_exp(e) and e.op is EXP else None
    if node.op is LOG and inner.op is ufunc_op(np.expm1) and is_kernel_float(inner):
        return (x := inner.inputs[0].astype(inner.dtype)) + LOG1MEXP(-x)
    return None
