"""Bernoulli log-likelihoods to `binary_cross_entropy`.

Multiplied out, every spelling is ``c * (max(z, 0) + tail - t * z)``, with the tail softplus(-|z|).
"""

from typing import Any

import numpy as np

from ...ops.loss.binary import BINARY_CROSS_ENTROPY
from ..node.expr import CONSTANT, Expr
from ..numpy.elementwise import ADD, MAXIMUM, MINIMUM, NEGATIVE, SUBTRACT
from ..numpy.layout import broadcast_to
from ..numpy.logistic import SOFTPLUS
from ..rewriting import rewrite
from .expansion import ARITHMETIC, DEPTH, Terms, expand, plus, scipy_name, term
from .matching import either_order, is_kernel_float, is_real, number
from .softmax import absorb_bias, absorb_scale

_ABSOLUTE = plus(plus({}, term("max"), 2), term("z"), -1)


def _signed(node: Expr) -> tuple[int, Expr]:
    sign = 1
    while node.op is NEGATIVE and is_kernel_float(node):
        sign, node = -sign, node.inputs[0]
    return sign, node


def _beside_zero(node: Expr) -> Expr | None:
    return next((x for x, zero in either_order(node) if number(zero) == 0), None)


def _softplus_of(node: Expr) -> Expr | None:
    """Return x if `node` is softplus(x)."""
    if scipy_name(node) == "logaddexp":
        return _beside_zero(node)
    return node.inputs[0] if node.op is SOFTPLUS else None


def _find_logits(node: Expr, depth: int = DEPTH) -> Expr | None:
    if node.op in ARITHMETIC:
        found = (_find_logits(x, depth - 1) for x in node.inputs if depth)
        return next((z for z in found if z is not None), None)
    if (x := _softplus_of(node)) is None:
        return None
    z = _signed(x)[1]
    return _signed(z.inputs[0])[1] if scipy_name(z) in ("absolute", "fabs") else z


def _in_terms_of(z: Expr, node: Expr) -> Terms:
    constants: list[Expr] = []

    def known(x: Expr) -> Terms | None:
        name = scipy_name(x)
        if x is z:
            return term("z")
        if name in ("absolute", "fabs") and _signed(x.inputs[0])[1] is z:
            return _ABSOLUTE
        if (inner := _softplus_of(x)) is not None:
            sign, inner = _signed(inner)
            if inner is z:
                return plus(plus(term("max"), term("tail")), term("z"), min(sign, 0))
            return term("tail") if sign < 0 and known(inner) == _ABSOLUTE else None
        if x.op in (MAXIMUM, MINIMUM) and (inner := _beside_zero(x)) is not None:
            sign, inner = _signed(inner)
            has_z = (sign < 0) == (x.op is MAXIMUM)
            found = plus(term("max"), term("z"), -has_z)
            return plus({}, found, 1 if x.op is MAXIMUM else -1) if inner is z else None
        if name in ("invert", "logical_not") and x.inputs[0].dtype == bool:
            return plus(term(), expand(x.inputs[0], known), -1)
        if x.op is CONSTANT:  # NumPy has then computed 1 - y beforehand
            for y in constants:
                if np.array_equal(1.0 - y.params["array"], x.params["array"]):
                    return plus(term(), term(y), -1)
            constants.append(x)
        return None

    return expand(node, known)


@rewrite(ADD, SUBTRACT, stage="stabilize")
def fuse_binary_loss(node: Expr) -> Any:
    """y * log(p) + (1 - y) * log(1 - p) -> -binary_cross_entropy(z, y), for p = sigmoid(z)."""
    z = _find_logits(node) if is_kernel_float(node) else None
    if z is None or z.shape != node.shape or not is_kernel_float(z):
        return None
    terms = _in_terms_of(z, node)
    factor = terms.pop(frozenset(["tail"]), 0)
    if not factor or terms.pop(frozenset(["max"]), 0) != factor or not terms:
        return None
    offset = -terms.pop(frozenset(["z"]), 0) / factor
    if len(terms) != 1:
        return None
    ((factors, slope),) = terms.items()
    y: Any = next(iter(factors - {"z"}), None)
    if len(factors) != 2 or "z" not in factors or not (isinstance(y, Expr) and is_real(y)):
        return None
    flipped = (offset, slope) == (1, factor)
    labels = y if flipped or (offset, slope) == (0, -factor) else offset - slope / factor * y
    params = {"reduction": "none", "scale": -1.0 if flipped else 1.0, "checks_labels": False}
    inputs = z, broadcast_to(labels, z.shape), *[None] * 5
    (losses,) = BINARY_CROSS_ENTROPY(*inputs, **{**BINARY_CROSS_ENTROPY.defaults, **params}, wrt=())
    return losses.astype(node.dtype) * factor


for _rule in absorb_bias, absorb_scale:
    rewrite(BINARY_CROSS_ENTROPY, stage="absorb")(_rule)
