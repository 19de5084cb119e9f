"""One kernel call for a result and what its gradients need: of a loss, a chain or a max pool."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ...ops.chains.derivatives import GRADIENTS, SCORES
from ...ops.strong import times
from ...ops.windows.pooling import MAX_POOL
from ..node.expr import Expr, defer, results
from ..node.origins import inheriting
from ..numpy.layout import reshape
from ..rewriting import Fired, transform
from ..walk import topological


def merge_calls(outputs: Sequence[Expr], log: list[Fired]) -> list[Expr]:
    """Join calls that no rule can, since they lie in different parts of the graph."""
    nodes = topological(outputs)
    joined = _merge_losses(nodes, log) | _merge_chains(nodes, log)
    # The call that a pool's pullback added has the pool's origin, which both keep when rebuilt.
    indexed = {x.origin for x in nodes if x.op is MAX_POOL and x.params["return_indices"]}

    def merge_pools(node: Expr) -> Expr | None:
        if node.params["return_indices"] or node.origin not in indexed:
            return None
        return MAX_POOL(*node.inputs, **{**node.params, "return_indices": True})[0]

    if not (joined or indexed):
        return list(outputs)
    return transform(outputs, lambda op: [merge_pools] * (op is MAX_POOL), log, replaced=joined)


def _merge_chains(nodes: Sequence[Expr], log: list[Fired]) -> dict[Expr, tuple[Expr, ...]]:
    """Take a chain's scores from the call for its gradients, unless that waits for any scores."""
    scores: dict[Hashable, Expr] = {}
    waiting: set[Expr] = set()
    calls = []
    for node in nodes:
        if node.op is SCORES:
            scores[*map(id, node.inputs)] = node
        if node.op is SCORES or not waiting.isdisjoint(node.inputs):
            waiting.add(node)
        elif node.op is GRADIENTS:
            calls.append(node)
    replaced: dict[Expr, tuple[Expr, ...]] = {}
    for call in calls:
        found = scores.get((*map(id, call.inputs[:-1]),))
        if found is not None and found.spec == call.spec[:1]:
            replaced[found] = results(call)[:1]
            log.append(Fired("merge_chains", found.origin))
    return replaced


def _merge_losses(nodes: Sequence[Expr], log: list[Fired]) -> dict[Expr, tuple[Expr, ...]]:
    """Join the calls of a loss that differ only in `wrt` and `upstream`."""
    calls: dict[Hashable, list[Expr]] = defaultdict(list)
    after_a_loss: set[Expr] = set()
    for node in nodes:
        if node.op.kind == "loss":
            options = frozenset({**node.params, "wrt": ()}.items())
            calls[node.op, *map(id, node.inputs[:-1]), options].append(node)
            after_a_loss.add(node)
        elif not after_a_loss.isdisjoint(node.inputs):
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
    return replaced


def _joined(members: list[Expr], upstream: Expr | None) -> dict[Expr, tuple[Expr, ...]]:
    first = members[0]
    wrt = tuple(dict.fromkeys(name for node in members for name in node.params["wrt"]))
    with inheriting(first.origin):
        loss, *rest = defer(first.op, (*first.inputs[:-1], upstream), {**first.params, "wrt": wrt})
        replaced = {}
        for node in members:
            found, own = [rest[wrt.index(name)] for name in node.params["wrt"]], node.inputs[-1]
            if own is not upstream and own is not None:
                factor = reshape(own, ()).astype(loss.dtype)
                found = [times(g, factor).astype(g.dtype) for g in found]
            replaced[node] = loss, *found, *rest[len(wrt) :]
        return replaced
