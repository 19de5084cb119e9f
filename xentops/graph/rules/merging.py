"""One kernel call for a loss and its gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ..._op import Expr, Op, defer
from ..._origins import inheriting
from ...ops.basics.layout import reshape
from ..rewriting import Fired, transform
from ..walk import topological


def is_loss(op: Op) -> bool:
    """Tell whether `op` has the form of `cross_entropy`.

    That is: the last input `upstream`, the params `options` and `wrt`, and as results the loss, a
    gradient for each name in `wrt`, then any others.
    """
    return op.input_names[-1:] == ("upstream",)


def merge_losses(outputs: Sequence[Expr], log: list[Fired]) -> list[Expr]:
    """Join the calls of a loss that differ only in `wrt` and `upstream`."""
    calls: dict[Hashable, list[Expr]] = defaultdict(list)
    after_a_loss: set[Expr] = set()
    for node in topological(outputs):
        if is_loss(node.op):
            calls[node.op, *map(id, node.inputs[:-1]), node.params["options"]].append(node)
        if is_loss(node.op) or not after_a_loss.isdisjoint(node.inputs):
            after_a_loss.add(node)

    replaced: dict[Expr, tuple[Expr, ...]] = {}
    for group in calls.values():
        by_upstream: dict[Expr | None, list[Expr]] = defaultdict(list)
        for node in group:
            # The loss cannot wait for an upstream that waits for it; a scalar can be applied later.
            upstream = node.inputs[-1]
            if node.params["wrt"] and (upstream not in after_a_loss or upstream.size == 1):
                by_upstream[None if upstream in after_a_loss else upstream].append(node)
        values_only = [node for node in group if not node.params["wrt"]]
        for upstream, members in by_upstream.items():
            members, values_only = members + values_only, []
            if len(members) > 1:
                replaced |= _joined(members, upstream)
                log.append(Fired("merge_losses", members[0].origin))
    return transform(outputs, lambda op: (), log, replaced=replaced) if replaced else list(outputs)


def _joined(members: list[Expr], upstream: Expr | None) -> dict[Expr, tuple[Expr, ...]]:
    first = members[0]
    wrt = tuple(dict.fromkeys(name for node in members for name in node.params["wrt"]))
    with inheriting(first.origin):
        loss, *rest = defer(first.op, (*first.inputs[:-1], upstream), {**first.params, "wrt": wrt})
        replaced = {}
        for node in members:
            found, own = [rest[wrt.index(name)] for name in node.params["wrt"]], node.inputs[-1]
            if own is not upstream and own is not None:
                found = [(g * reshape(own, ()).astype(loss.dtype)).astype(g.dtype) for g in found]
            replaced[node] = loss, *found, *rest[len(wrt) :]
        return replaced
