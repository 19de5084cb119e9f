"""Sharing one plan between graphs that are built anew, as `grad` and `eval` see them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from . import trees
from .caches import Plan, PlanCache
from .node.expr import CONSTANT, PLACEHOLDER, Expr
from .plans import make_plan
from .walk import array_key

_plans = PlanCache()
_LARGEST_CACHED_GRAPH = 20_000  # nodes


class Structure:
    """The graph behind `roots`, apart from what its arrays hold.

    The arrays become arguments of the plan, which therefore holds none. Single numbers stay in the
    structure, since rewrites depend on them. `placeholders` starts with those that are passed in.
    """

    __slots__ = ("_groups", "_key", "_shareable", "placeholders")

    def __init__(self, roots: Sequence[Expr], placeholders: Sequence[Expr] = ()) -> None:
        nodes = [*{id(x): x for x in (*placeholders, *roots)}.values()]
        number = {id(x): i for i, x in enumerate([None, *nodes])}
        key: list[Any] = [tuple([number[id(x)] for x in roots])]
        self.placeholders: list[Expr] = []
        arrays, draws, shareable = [], [], True
        for node in nodes:  # which grows as inputs are found
            op, params = node.op, node.params
            if op is PLACEHOLDER:
                self.placeholders.append(node)
                key += op, node.spec
            elif "array" not in params:
                _, file, line = node.origin  # errors must quote this graph's lines
                key += op, file, line
                if params:
                    key += params.items()
                for x in node.inputs:
                    if (i := number.get(id(x))) is None:
                        i = number[id(x)] = len(number)
                        nodes.append(x)
                    key.append(i)
                if op.kind == "random":
                    draws.append((node.origin.serial, number[id(node)]))
                elif (
                    op.kind == "opaque"
                ):  # its functions may close over arrays, and values that change
                    shareable = False
            elif op is CONSTANT and not node.shape and not node.dtype.hasobject:
                key += op, array_key(node)
            else:
                arrays.append(node)
                key += None, node.spec
        self._groups = _equal_arrays(arrays)
        if len(self._groups) < len(arrays):
            key += [tuple([number[id(x)] for x in group]) for group in self._groups]
        if draws:
            key.append(tuple([i for _, i in sorted(draws)]))
        self._key = tuple(key)
        self._shareable = shareable and len(nodes) <= _LARGEST_CACHED_GRAPH

    def plan(
        self,
        results: Callable[[], tuple[Sequence[Expr], trees.Outline]],
        variant: Hashable,
        given: int,
        sizes: Mapping[str, int],
    ) -> tuple[Plan, list[Any]]:
        """Return a plan for ``results()``, and its arguments after the `given` first placeholders.

        The graph and `variant` must decide the results, which are built only if no plan is at hand.
        """
        key = self._key, variant
        if plans := _plans.get(key):
            plan = plans[0]
        else:
            groups = [[x] for x in self.placeholders[:given]] + self._groups
            plan = make_plan(*results(), groups, sizes)
            if self._shareable:
                _plans.add(key, plan._replace(nodes=plan.nodes + len(self._key) // 16))
        return plan, [group[0].params["array"] for group in self._groups]


def _equal_arrays(leaves: Sequence[Expr]) -> list[list[Expr]]:
    """Group the leaves that hold the same values, so that rewrites see them as one."""
    if len(leaves) < 2:
        return [[*leaves]] if leaves else []
    alike: dict[Hashable, int] = {}
    for x in leaves:
        alike[x.spec] = alike.get(x.spec, 0) + 1
    groups = defaultdict(list)
    for x in leaves:
        groups[array_key(x) if alike[x.spec] > 1 else x.spec].append(x)
    return list(groups.values())
