"""Logarithms of probabilities that underflow: of products, ratios and SciPy's functions."""

import sys
from typing import Any

import numpy as np

from ...ops.softmax import SOFTMAX
from ...ops.strong import times
from ..node.expr import SIZE, Expr
from ..numpy.elementwise import ASTYPE, DIVIDE, EXP, LOG, MULTIPLY, POWER, SUBTRACT, WHERE
from ..numpy.indexing import INDEX
from ..numpy.layout import RESHAPE, TRANSPOSE
from ..numpy.logistic import SIGMOID, softplus
from ..numpy.products import MATMUL
from ..numpy.reductions import PROD, SUM
from ..rewriting import rewrite
from .expansion import scipy_name
from .logistic import LOG1P, log_of_sigmoid, taken_from_one
from .matching import is_kernel_float, number

_VIEWS = INDEX, RESHAPE, TRANSPOSE


@rewrite(LOG, LOG1P, stage="stabilize")
def fuse_log_ndtr(node: Expr) -> Any:
    """log(ndtr(z)) -> log_ndtr(z), and log(1 - ndtr(z)) -> log_ndtr(-z)."""
    complement = taken_from_one(node)
    p = node.inputs[0] if complement is None else complement
    if scipy_name(p) != "ndtr" or (node.op is LOG1P and complement is None):
        return None
    z = p.inputs[0].astype(p.dtype)
    return sys.modules["scipy.special"].log_ndtr(z if complement is None else -z)


def _is_probability(p: Expr) -> bool:
    return p.op is SIGMOID or scipy_name(p) in ("expit", "ndtr")


def _over_softmax(x: Expr) -> bool:
    return x.op is DIVIDE and x.inputs[1].op is SOFTMAX and is_kernel_float(x)


@rewrite(LOG, stage="stabilize")
def log_of_ratio(node: Expr) -> Any:
    """log(p / softmax(x)) -> log(p) - log_softmax(x)."""
    if not _over_softmax(node.inputs[0]):
        return None
    p, q = node.inputs[0].inputs
    return np.log(p.astype(node.dtype)) - np.log(q)


@rewrite(stage="stabilize")
def spell_out_logarithm(node: Expr) -> Any:
    """xlogy(t, p) -> t * log(p) if that has a stable form, and so `xlog1py` and `rel_entr`."""
    name = scipy_name(node)
    if name not in ("xlogy", "xlog1py", "rel_entr", "log_expit") or not is_kernel_float(node):
        return None
    t, p = node.inputs[0], node.inputs[-1]
    t = t if t.dtype == node.dtype else t.astype(node.dtype)
    if name == "log_expit":
        return -softplus(-t)
    if name == "xlog1py":
        log = log_of_sigmoid(np.log1p(p))
    else:
        log = np.log(p) if _over_softmax(p) else _stable_log(p)
    if log is None or p is node.inputs[0]:  # that is an entropy, or a part of a divergence
        return None
    if name == "rel_entr":
        return sys.modules["scipy.special"].xlogy(t, t) - times(t, log)
    return times(t, log)


def _stable_log(p: Expr, depth: int = 6) -> Any:
    """Return log(p) in a form that other rules make stable, if p is known to be positive."""
    if not (depth and is_kernel_float(p)):
        return None
    is_complement = p.op is SUBTRACT and number(p.inputs[0]) == 1 and _is_probability(p.inputs[1])
    if p.op is EXP:
        return p.inputs[0].astype(p.dtype)
    if p.op is SOFTMAX or _is_probability(p) or is_complement:
        return np.log(p)
    parts = {
        MULTIPLY: p.inputs,
        WHERE: p.inputs[1:],
        **dict.fromkeys((*_VIEWS, POWER), p.inputs[:1]),
    }
    logs = [_stable_log(x, depth - 1) for x in parts.get(p.op, ())]
    if not logs or any(x is None for x in logs):
        return None
    if p.op is POWER:
        return times(p.inputs[1].astype(p.dtype), logs[0].astype(p.dtype))
    if p.op in _VIEWS:
        return p.with_inputs((logs[0], *p.inputs[1:]))
    return logs[0] + logs[1] if p.op is MULTIPLY else np.where(p.inputs[0], *logs)


def _log_and_sign(node: Expr) -> tuple[Any, Any]:
    """Return s and b, or None for 1, such that a product is ``b * exp(s)``."""
    p, axes = node.inputs[0].astype(node.dtype), node.params["axes"]
    if (log := _stable_log(node.inputs[0])) is not None:
        return log.astype(p.dtype).sum(axes), None
    # A factor of 0 stays out of the logarithm, which would lose its gradient.
    is_zero = p == 0
    sign = np.where(is_zero, p, np.sign(p)).prod(axes)
    # The minimum changes nothing, but keeps this rule from taking that product apart in turn.
    return np.log(abs(np.where(is_zero, 1, p))).sum(axes), np.minimum(sign, 2)


def _as_exponential(terms: Expr, depth: int = 2) -> Any:
    """Return a product, or one times weights, with an exponential in its place."""
    if terms.op is PROD and is_kernel_float(terms):
        log, sign = _log_and_sign(terms)
        return np.exp(log) if sign is None else np.exp(log) * sign
    for i, x in enumerate(terms.inputs if terms.op is MULTIPLY and depth else ()):
        if x.spec == terms.spec and (found := _as_exponential(x, depth - 1)) is not None:
            return found * terms.inputs[1 - i]
    return None


def _log_of_total(x: Expr, depth: int = 3) -> Any:
    if x.op is PROD:
        log, sign = _log_and_sign(x)
        return log if sign is None else log + np.log(sign)
    if x.op is MATMUL and x.inputs[0].op is PROD and x.inputs[1].ndim == 1:
        x = (x.inputs[0] * x.inputs[1]).sum(-1)
    if x.op is SUM and (terms := _as_exponential(x.inputs[0])) is not None:
        return np.log(x.with_inputs((terms,)))
    count = x.inputs[1] if x.op is DIVIDE else x
    size = count.inputs[0] if count.op is ASTYPE else count
    is_mean = x.op is DIVIDE and (size.op is SIZE or (number(count) or 0) > 0)
    if not (depth and (is_mean or x.op is RESHAPE) and is_kernel_float(x.inputs[0])):
        return None
    if (log := _log_of_total(x.inputs[0], depth - 1)) is None:
        return None
    return log - np.log(count.astype(x.dtype)) if is_mean else x.with_inputs((log,))


@rewrite(LOG, stage="stabilize")
def log_of_product(node: Expr) -> Any:
    """log(p.prod()) -> log(p).sum(), and under a sum or mean a logsumexp of those."""
    return _log_of_total(node.inputs[0]) if is_kernel_float(node.inputs[0]) else None
