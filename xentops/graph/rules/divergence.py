"""The divergence between two softmaxes to `kl_divergence`."""

from typing import Any

import numpy as np

from ...ops.loss.divergence import KL_DIVERGENCE
from ...ops.softmax import LOG_SOFTMAX, SOFTMAX
from ..node.expr import Expr, defer
from ..numpy.elementwise import DIVIDE, MULTIPLY
from ..numpy.reductions import SUM
from ..rewriting import rewrite, used_once
from .expansion import Terms, expand, plus, scipy_name, term
from .matching import axes_of, is_kernel_float, number


def _terms(node: Expr, rows: dict[Any, Expr]) -> Terms:
    """Multiply out to factors (op, key), with a node in `rows` for each softmax's key."""

    def known(x: Expr) -> Terms | None:
        if x.op in (SOFTMAX, LOG_SOFTMAX):
            rows[key := (*map(id, x.inputs), *x.params.values())] = x
            return term((x.op, key))
        name, p = scipy_name(x), x.inputs[0] if x.inputs else x
        if name in ("xlogy", "entr") and p is x.inputs[-1] and p.op is SOFTMAX:
            own = expand(p * defer(LOG_SOFTMAX, p.inputs, p.params), known)
            return plus({}, own, 1 if name == "xlogy" else -1)
        return None

    return expand(node, known)


def _logits(node: Expr) -> Any:
    (x, bias, _), scale = node.inputs, node.params["scale"]
    x = x.astype(np.promote_types(node.dtype, np.float32)) * scale
    return x if bias is None else x + bias.astype(x.dtype)


@rewrite(SUM, stage="stabilize")
def fuse_divergence(node: Expr) -> Any:
    """sum(p * (log(p) - log(q))) -> kl_divergence, for softmaxes p and q, and so `rel_entr`."""
    rows: dict[Any, Expr] = {}
    terms = _terms(node.inputs[0], rows) if is_kernel_float(node) and node.size != 0 else {}
    if len(rows) != 2 or len(terms) != 2:
        return None
    for a, b in list(rows), list(rows)[::-1]:
        own, cross = (frozenset([(SOFTMAX, a), (LOG_SOFTMAX, key)]) for key in (a, b))
        if own in terms and terms.get(cross) == -terms[own]:
            break
    else:
        return None
    p, q, axes = rows[a], rows[b], node.params["axes"]
    axis, *others = (*axes_of(p), None)
    if others != [None] or axes_of(q) != (axis,) or axis not in axes:
        return None
    is_alike = p.shape == q.shape == node.inputs[0].shape and p.inputs[2] is q.inputs[2]
    if not (is_alike and is_kernel_float(p) and is_kernel_float(q)):
        return None
    is_plain = p.params["scale"] == q.params["scale"] and p.inputs[1] is q.inputs[1] is None
    logits = [x.inputs[0] if is_plain else _logits(x) for x in (p, q)]
    params = {"axis": axis, "reduction": "none", "scale": p.params["scale"] if is_plain else 1.0}
    (losses,) = KL_DIVERGENCE(*logits, None, p.inputs[2], None, **params, wrt=())
    losses, rest = losses.astype(node.dtype), tuple(i - (i > axis) for i in axes if i != axis)
    return (losses.sum(rest) if rest else losses) * terms[own]


def _scaled(z: Expr) -> tuple[Expr, Any]:
    """Return x and c if `z` is c * x, and of no other use."""
    if z.op in (MULTIPLY, DIVIDE) and used_once(z) and is_kernel_float(z):
        for x, other in [z.inputs, z.inputs[::-1]][: 1 + (z.op is MULTIPLY)]:
            if x.spec == z.spec and (factor := number(other)):
                return x, factor if z.op is MULTIPLY else 1 / factor
    return z, None


@rewrite(KL_DIVERGENCE, stage="absorb")
def absorb_temperature(node: Expr) -> Any:
    """kl_divergence(a / t, b / t) -> kl_divergence(a, b, scale=1 / t)."""
    (p, factor), (q, other) = map(_scaled, node.inputs[:2])
    if factor is None or factor != other or node.params["wrt"]:
        return None
    params = {**node.params, "scale": (scale := float(node.params["scale"] * factor))}
    return defer(node.op, (p, q, *node.inputs[2:]), params) if 1e-20 < abs(scale) < 1e20 else None
