"""The rewrite driver.

A rule is a function from a node to its replacement, or to None. It sees inputs that are already
rewritten, builds with ordinary operations, and returns a tuple for a node with several results.
The driver does the rest: it turns down a replacement of another shape or dtype, gives the new
nodes the old one's source line, and rewrites them in turn. Checks on sizes are taken from the graph
as the user built it, so removing a node never loses one.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from ..core.op import Op
from .node.expr import PLACEHOLDER, RESULT, VARIABLE, Expr, structural_op
from .node.origins import Origin, inheriting
from .walk import array_key, topological

Rule: TypeAlias = Callable[[Expr], Any]
_Rule = TypeVar("_Rule", bound=Rule)

# Each stage is one pass over the graph, with the "simplify" rules joining in every pass:
# - stabilize: hand-written formulas become kernels;
# - absorb: kernels take in their neighbours, which would have hidden those formulas;
# - specialize: a kernel, now complete, gives way to a better one;
# - finish: comes after differentiation, which the others come before.
Stage: TypeAlias = Literal["simplify", "stabilize", "absorb", "specialize", "finish"]

# Per stage and root op; None stands for every op.
RULES: dict[Stage, dict[Op | None, list[Rule]]] = defaultdict(lambda: defaultdict(list))

_TUPLE = structural_op("tuple")  # stands for a node with several results while it is replaced
_uses: ContextVar[Counter[Expr]] = ContextVar("uses")


class Fired(NamedTuple):
    """A rewrite that took place."""

    rule: str
    origin: Origin


def rewrite(*ops: Op, stage: Stage = "simplify") -> Callable[[_Rule], _Rule]:
    """Register the decorated rule for the nodes of `ops`, or for all nodes if none is given."""

    def register(rule: _Rule) -> _Rule:
        for op in ops or (None,):
            RULES[stage][op].append(rule)
        return rule

    return register


def used_once(node: Expr) -> bool:
    """Tell a rule whether replacing the one user of `node` would make it dead code.

    Counts are those at the start of the pass, so they may decide speed but never a value.
    """
    return _uses.get()[node] <= 1


def run_stage(outputs: Sequence[Expr], stage: Stage, log: list[Fired]) -> list[Expr]:
    """Apply one stage's rules until none fires."""
    tables = RULES["simplify"], RULES[stage]
    nodes = topological(outputs)
    ops = {node.op for node in nodes}
    if stage in ("absorb", "specialize") and ops.isdisjoint(RULES[stage]):
        return list(outputs)
    uses = Counter([x for node in nodes for x in node.inputs] + list(outputs))

    def rules_for(op: Op) -> list[Rule]:
        return [rule for table in tables for root in (None, op) for rule in table.get(root, ())]

    return transform(outputs, rules_for, log, uses=uses)


def transform(
    outputs: Sequence[Expr],
    rules_for: Callable[[Op], Sequence[Rule]],
    log: list[Fired],
    *,
    replaced: Mapping[Expr, tuple[Expr, ...]] | None = None,
    uses: Counter[Expr] | None = None,
) -> list[Expr]:
    """Rebuild the graph from the leaves up, applying rules and sharing equal nodes.

    `replaced` gives new results, decided beforehand, for nodes that have several.
    """
    done: dict[Any, Any] = {None: None}
    distinct: dict[Hashable, Expr] = {}
    rules: dict[Op, Sequence[Rule]] = {}
    counts = uses or Counter()

    def replacement(node: Expr) -> Expr | None:
        op = node.op
        if op is RESULT and node.inputs[0].op is _TUPLE:
            return node.inputs[0].inputs[node.params["position"]]
        if (first := distinct.setdefault(_identity(node), node)) is not node:
            counts[first] += 1
            if node.inputs and op is not RESULT:
                log.append(Fired("share_subexpression", node.origin))
            return first
        if op not in rules:
            rules[op] = rules_for(op)
        return _first_replacement(node, rules[op], log) if rules[op] else None

    # An entry is a node to visit, or a node and the replacement that it waits for.
    stack: list[Any] = [*outputs[::-1]]
    token = _uses.set(counts)
    try:
        while stack:
            old = stack.pop()
            if type(old) is tuple:
                done[old[0]] = done[old[1]]
                continue
            if old in done:
                continue
            if replaced and old in replaced:
                node = old
                new: Expr | None = _pack(replaced[old], old)
            else:
                waiting, changed = [old], False
                for x in old.inputs[::-1]:
                    if x not in done:
                        waiting.append(x)
                    elif done[x] is not x:
                        changed = True
                if len(waiting) > 1:
                    stack += waiting
                    continue
                node = old.with_inputs(tuple(map(done.get, old.inputs))) if changed else old
                if changed:
                    counts[node] = counts.get(old, 1)
                new = replacement(node)
            if new is None:
                done[old] = done[node] = node
            else:
                counts[new] = counts.get(new, 1) + counts.get(node, 1) - 1
                stack += (old, new), (node, new), new
    finally:
        _uses.reset(token)
    return [done[node] for node in outputs]


def _identity(node: Expr) -> Hashable:
    """Return what nodes that compute the same value have in common."""
    op = node.op
    if op.kind in ("random", "opaque") or op is VARIABLE or op is PLACEHOLDER:
        return None, id(node)
    if "array" in node.params:
        return array_key(node)
    return op, *map(id, node.inputs), frozenset(node.params.items()) if node.params else None


def _first_replacement(node: Expr, rules: Sequence[Rule], log: list[Fired]) -> Expr | None:
    with inheriting(node.origin):
        for rule in rules:
            new = rule(node)
            if type(new) is tuple:
                new = _pack(new, node)
            if new is not None and new is not node and new.spec == node.spec:
                if node.op is not VARIABLE:
                    log.append(Fired(rule.__name__, node.origin))
                return new
        return None


def _pack(results: tuple[Expr, ...], node: Expr) -> Expr:
    return Expr(_TUPLE, results, {}, tuple(x.spec for x in results), node.origin)
