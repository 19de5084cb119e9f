"""Hand-written entropies of a softmax to `entropy`.

These must be tried before `fuse_dense_loss`, which would take p for the labels.
"""

from typing import Any

from ...ops.entropy import ENTROPY
from ...ops.softmax import LOG_SOFTMAX, SOFTMAX
from ..node.expr import Expr, defer
from ..numpy.elementwise import MULTIPLY, NEGATIVE
from ..numpy.reductions import SUM
from ..rewriting import rewrite
from .matching import axes_of, either_order, is_kernel_float
from .softmax import absorb_bias, absorb_mask, absorb_scale


def _unsigned(node: Expr) -> tuple[int, Expr]:
    return (-1, node.inputs[0]) if node.op is NEGATIVE else (1, node)


def _is_log_of(log_p: Expr, p: Expr) -> bool:
    same_inputs = all(a is b for a, b in zip(log_p.inputs, p.inputs, strict=False))
    return log_p.op is LOG_SOFTMAX and same_inputs and log_p.params == p.params


def _entropy_terms(terms: Expr) -> tuple[int, Expr] | None:
    """Return s and p if `terms` is s * -p * log(p), for a softmax p."""
    name = getattr(terms.op.ufunc, "__name__", None)
    if name in ("entr", "xlogy"):
        p = terms.inputs[0]
        is_match = p.op is SOFTMAX and terms.inputs[-1] is p
        return (1 if name == "entr" else -1, p) if is_match else None
    for factors in either_order(terms) if terms.op is MULTIPLY else ():
        (sign, p), (other_sign, log_p) = map(_unsigned, factors)
        if p.op is SOFTMAX and _is_log_of(log_p, p):
            return -sign * other_sign, p
    return None


@rewrite(SUM, stage="stabilize")
def fuse_entropy(node: Expr) -> Any:
    """sum(p * log(p)) -> -entropy(x) for p = softmax(x), if the sum covers its axes."""
    outer_sign, terms = _unsigned(node.inputs[0])
    if not (found := _entropy_terms(terms)):
        return None
    (sign, p), axes = found, node.params["axes"]
    classes = axes_of(p)
    if not (is_kernel_float(p) and set(classes) <= set(axes)) or p.dtype != node.dtype:
        return None
    rows = defer(ENTROPY, p.inputs, p.params)
    rest = tuple(a - sum(c < a for c in classes) for a in axes if a not in classes)
    total = rows.sum(rest) if rest else rows
    return total if sign == outer_sign else -total


for _rule in absorb_mask, absorb_bias, absorb_scale:
    rewrite(ENTROPY, stage="absorb")(_rule)
