"""Walking a graph without recursion, and telling equal leaves."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

from .node.expr import CONSTANT, Expr
from .node.snapshots import SMALL_BYTES

_depth = attrgetter("depth")


def topological(outputs: Sequence[Expr], min_depth: int = 0) -> list[Expr]:
    """Return the nodes behind `outputs`, each after its inputs.

    The deepest input goes first, so that few values wait while a long chain is computed. Nodes
    shallower than `min_depth` are left out: they cannot depend on a node of that depth.
    """
    order = []
    seen: set[Expr | None] = {None}
    stack: list[Any] = [*outputs[::-1]]
    while stack:
        node = stack.pop()
        if node is None:  # marks that the inputs of the node below are done
            order.append(stack.pop())
        elif node not in seen and node.depth >= min_depth:
            seen.add(node)
            if seen.issuperset(node.inputs):
                order.append(node)
                continue
            waiting = [x for x in node.inputs[::-1] if x not in seen]
            if len(waiting) > 1:
                waiting.sort(key=_depth)
            stack += node, None, *waiting
    return order


def array_key(leaf: Expr) -> Hashable:
    """Return what two constant or `lazy` leaves share if they always hold the same values."""
    array = leaf.params["array"]
    if leaf.op is CONSTANT and array.nbytes <= SMALL_BYTES:
        return array.dtype, array.shape, array.tobytes()
    return id(array)
