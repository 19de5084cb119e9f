"""Cheaper ways to a matrix product: the best order, and indexing the operands instead."""

from typing import Any

from ...shape import Slice, is_symbolic
from ..node.expr import Expr, defer
from ..numpy.einsum import EINSUM, contracted
from ..numpy.indexing import ARRAY, INDEX
from ..numpy.layout import reshape
from ..numpy.products import DOT, MATMUL, contracted_axis
from ..rewriting import rewrite, used_once


@rewrite(EINSUM)
def order_einsum(node: Expr) -> Any:
    """An einsum whose sizes are known by now -> matrix products in the best order."""
    return contracted(node.inputs, node.params["terms"])


def _sources(product: Expr) -> list[tuple[int | None, int | None]]:
    """Return, for each axis of the product, the axes of the two operands that it comes from."""
    a, b = product.inputs
    of_a = [(axis, None) for axis in range(a.ndim - 1)]
    of_b = [(None, axis) for axis in range(b.ndim) if axis != contracted_axis(b)]
    if product.op is DOT or min(a.ndim, b.ndim) <= 1:
        return [*of_a, *of_b]
    batch = [
        tuple(x.ndim - back if back <= x.ndim else None for x in (a, b))
        for back in range(product.ndim, 2, -1)
    ]
    return [*batch, of_a[-1], of_b[-1]]  # type: ignore[list-item]


@rewrite(INDEX, stage="absorb")
def index_before_product(node: Expr) -> Any:
    """dot(A, B)[index] -> dot(A[ia], B[ib]), and the same for matmul."""
    product, *arrays = node.inputs
    if product.op not in (DOT, MATMUL) or not used_once(product):
        return None
    entries = [entry for entry in node.params["index"] if entry not in (None, Ellipsis)]
    scalars = [entry for entry in entries if not isinstance(entry, Slice)]
    # One index array alone stays in its place. It must not ask for more than the product has.
    if arrays and (len(scalars) > 1 or is_symbolic((node.size, product.size))):
        return None
    if any(map(is_symbolic, scalars)) or (arrays and not 0 < node.size <= product.size):
        return None
    keys: list[list[Any]] = [[slice(None)] * x.ndim for x in product.inputs]
    for entry, size, axes in zip(entries, product.shape, _sources(product), strict=True):
        if entry == ARRAY:
            part: Any = reshape(arrays[0], -1)
        else:  # an integer keeps its axis until the final reshape, so the ranks stay as they are
            part = slice(*entry) if isinstance(entry, Slice) else slice(entry, entry + 1 or None)
        for x, key, axis in zip(product.inputs, keys, axes, strict=True):
            if axis is not None and x.shape[axis] == size:
                key[axis] = part
            elif axis is not None and x.shape[axis] != 1:
                return None  # which operand is broadcast depends on a named size
    operands = [x[tuple(key)] for x, key in zip(product.inputs, keys, strict=True)]
    return reshape(defer(product.op, operands, {}), node.shape)
