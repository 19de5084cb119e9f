"""The cross-entropy of a large matrix product to `linear_cross_entropy`."""

from typing import Any

from ...ops.linear.op import LINEAR_CROSS_ENTROPY
from ...ops.linear.rows import is_shared
from ...ops.loss.op import CROSS_ENTROPY
from ...shape import Slice, is_symbolic
from ..node.expr import Expr, defer
from ..numpy.elementwise import ADD, DIVIDE, MULTIPLY, SUBTRACT
from ..numpy.indexing import INDEX
from ..numpy.layout import RESHAPE, reshape
from ..numpy.products import MATMUL
from ..rewriting import rewrite, used_once
from .matching import is_kernel_float, is_real

FEWEST_LOGITS = 1 << 20  # below this, there is neither time nor memory to save
NARROW = 16  # times as many are needed if they are smaller than x, as in logistic regression


def _is_linear_layer(z: Expr) -> bool:
    """Tell whether `z` is ``x @ w`` for one matrix w, large, and of no other use."""
    if z.op is not MATMUL or z.inputs[1].ndim != 2 or is_symbolic(z.shape + z.inputs[0].shape):
        return False
    fusable = is_kernel_float(z) and all(map(is_real, z.inputs))
    fewest = FEWEST_LOGITS * (NARROW if z.size < z.inputs[0].size else 1)
    return fusable and z.size >= fewest and used_once(z)


def _keeps_classes(view: Expr) -> bool:
    """Tell whether a reshape or an index only rearranges or picks rows."""
    z = view.inputs[0]
    if not view.ndim or view.shape[-1:] != z.shape[-1:]:
        return False
    if view.op is RESHAPE:
        return True
    last = [entry for entry in view.params["index"] if entry is not Ellipsis][-1]
    return isinstance(last, Slice) and last.step == 1


def _layer_operand(z: Expr, depth: int) -> int | None:
    """Return which operand of `z` leads to a linear layer, if all rows share the other one."""
    if not depth or z.op not in (ADD, SUBTRACT, MULTIPLY, DIVIDE) or not used_once(z):
        return None
    for position, inner in enumerate(z.inputs):
        shared = is_shared(z.inputs[1 - position]) and inner.shape == z.shape
        if shared and (_is_linear_layer(inner) or _layer_operand(inner, depth - 1) is not None):
            return position
    return None


@rewrite(RESHAPE, INDEX, stage="absorb")
def take_rows_before_bias(node: Expr) -> Any:
    """(x @ w + b)[:, :-1] -> (x @ w)[:, :-1] + b, and so a reshape of rows, or a scale."""
    z, *arrays = node.inputs
    position = _layer_operand(z, depth=2)
    if position is None or not _keeps_classes(node):
        return None
    operands = [reshape(x, x.shape[-1:]) if is_shared(x) else x for x in z.inputs]
    operands[position] = defer(node.op, (z.inputs[position], *arrays), node.params)
    return defer(z.op, operands, z.params)


@rewrite(RESHAPE, stage="absorb")
def reshape_rows_before_product(node: Expr) -> Any:
    """(x @ w).reshape(-1, C) -> x.reshape(-1, D) @ w."""
    (z,) = node.inputs
    if not (_is_linear_layer(z) and _keeps_classes(node)):
        return None
    x, w = z.inputs
    return reshape(x, (*node.shape[:-1], x.shape[-1])) @ w


@rewrite(CROSS_ENTROPY, stage="specialize")
def fuse_linear_loss(node: Expr) -> Any:
    """cross_entropy(x @ w.T) -> linear_cross_entropy(x, w)."""
    z, *others = node.inputs
    axis, wrt = node.params["axis"], node.params["wrt"]
    if not _is_linear_layer(z) or axis % z.ndim != z.ndim - 1:
        return None
    if "logits" in wrt or "labels" in wrt:
        return None
    x, w = z.inputs
    return defer(LINEAR_CROSS_ENTROPY, (x, w.T, *others), {**node.params, "axis": -1})
