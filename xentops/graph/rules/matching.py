"""Questions that rules ask about nodes."""

from typing import Any

from ...core import dtypes
from ...core.op import Op
from ...core.specs import Axes, class_axes
from ...shape import pad_shape, reduce_shape
from ..node.expr import CONSTANT, Expr
from ..numpy.layout import BROADCAST_TO, RESHAPE


def number(node: Expr) -> Any:
    """Return the one real number that a constant node holds throughout, or None."""
    node = node.inputs[0] if node.op is BROADCAST_TO else node
    if node.op is CONSTANT and node.size == 1 and is_real(node):
        return node.params["array"].item()
    return None


def is_real(node: Expr) -> bool:
    """Tell whether the kernels can read this node."""
    return dtypes.is_real(node.dtype)


def is_kernel_float(node: Expr) -> bool:
    """Tell whether the kernels return this node's dtype."""
    return node.dtype.kind not in "biu" and is_real(node)


def unreshaped(node: Expr) -> Expr:
    """Look through a reshape, which is how ``keepdims`` and ``[:, None]`` appear."""
    return node.inputs[0] if node.op is RESHAPE else node


def either_order(node: Expr) -> tuple[tuple[Any, ...], ...]:
    """Return the operands of a commutative op both ways round."""
    return node.inputs, node.inputs[::-1]


def axes_of(node: Expr) -> Axes:
    """Return the axes that a reduction, or one of the softmax family, works along."""
    if "axes" in node.params:
        return node.params["axes"]
    return class_axes(node.params["axis"], max(x.ndim for x in node.inputs if x is not None))


def axis_param(axes: Axes) -> Any:
    """Return axes in the one spelling that lets equal nodes be shared."""
    return axes[0] if len(axes) == 1 else axes


def aligned_reduction(node: Expr, op: Op, x: Expr) -> Expr | None:
    """Return the reduction `op` of `x` behind `node`, if `node` lines up with the rows of `x`.

    On a square matrix, ``x.sum(axis=1)`` has a fitting shape but lines up with the columns.
    """
    reduced = unreshaped(node)
    if reduced.op is not op or reduced.inputs[0] is not x:
        return None
    kept = reduce_shape(x.shape, axes_of(reduced), keepdims=True)
    return reduced if pad_shape(node.shape, x.ndim) == kept else None


def is_plain(node: Expr) -> bool:
    """Tell whether one of the softmax family sees its input unchanged."""
    return node.params["scale"] == 1 and all(x is None for x in node.inputs[1:])
