"""One kernel call for a max pool and the indices that its gradient needs."""

from __future__ import annotations

from collections.abc import Sequence

from ..._op import Expr
from ...ops.windows.pooling import MAX_POOL
from ..rewriting import Fired, transform
from ..walk import topological


def share_pools(outputs: Sequence[Expr], log: list[Fired]) -> list[Expr]:
    """Take a max pool's values from the call that its pullback added."""
    # That call has the pool's origin, which both keep when the nodes before them are rebuilt.
    indexed = {
        node.origin
        for node in topological(outputs)
        if node.op is MAX_POOL and node.params["return_indices"]
    }

    def merge_pools(node: Expr) -> Expr | None:
        if node.params["return_indices"] or node.origin not in indexed:
            return None
        return MAX_POOL(*node.inputs, **{**node.params, "return_indices": True})[0]

    if not indexed:
        return list(outputs)
    return transform(outputs, lambda op: [merge_pools] * (op is MAX_POOL), log)
