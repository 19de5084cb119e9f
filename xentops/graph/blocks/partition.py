"""Cut a graph into regions, going from the leaves up.

A large value that shrinks nothing waits until it is needed. Whatever needs it starts a region,
which pulls in the values that wait behind it, and then takes every user that it can. What is small
or cannot be blocked runs as soon as its inputs exist.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...core.blocks.program import Shape
from ...core.specs import Spec
from ..node.expr import RESULT, Expr, results
from ..walk import topological
from .forms import ELEMENTWISE, KERNEL, VIEW, Form, form_of
from .regions import BLOCKS, Region
from .sites import Site, first_sites, site_through

FEWEST_ENTRIES = 1 << 13  # below this, NumPy has finished before a region pays for its start
_MOST_REDONE = 32  # steps that a later region repeats, rather than reading a stored value
_MOST_SIBLINGS = 8
_MOST_EARLY = 3  # cheap values that a region stores before their turn


class _Draft(NamedTuple):
    gain: int
    grid: Shape
    sites: dict[Expr, Site]  # in order
    stored: list[Expr]
    finished: list[Expr]  # members that nothing later needs


def in_blocks(outputs: Sequence[Expr]) -> list[Expr]:
    """Return the graph with a `BLOCKS` node for each region."""
    nodes = topological(outputs)
    if all(_entries(x) < FEWEST_ENTRIES for x in nodes):
        return list(outputs)
    return _Partition(nodes, outputs).graph()


def _entries(x: Expr) -> int:
    size = math.prod(x.shape)
    return size if type(size) is int else 0


def _maker(x: Expr) -> Expr:
    return x.inputs[0] if x.op is RESULT else x


class _Partition:
    def __init__(self, nodes: Sequence[Expr], outputs: Sequence[Expr]) -> None:
        self._outputs, self._returned = outputs, set(outputs)
        self._order = {node: i for i, node in enumerate(nodes)}
        self._made: dict[Expr, list[Expr | None]] = {}
        self._users: dict[Expr, list[tuple[Expr, int]]] = defaultdict(list)
        for node in nodes:
            if node.op is RESULT:
                self._made[node.inputs[0]][node.params["position"]] = node
                continue
            self._made[node] = [node] if type(node.spec) is Spec else [None] * len(node.spec)
            for position, x in enumerate(node.inputs):
                self._users[x].append((node, position))
        self._forms: dict[Expr, Form] = {}
        self._work: dict[Expr, int] = {}
        # Large temporaries of NumPy's that a value keeps alive while it waits. Where two would
        # meet, as in a long sum, NumPy goes on in place, or a region would hold them all at once.
        pinned: dict[Expr | None, int] = defaultdict(int)
        for node, made in self._made.items():
            form, count = form_of(node), sum([pinned[x] for x in set(node.inputs)])
            if form and not (form.kind == ELEMENTWISE and count > 1):
                self._forms[node] = form
                arrays = [*node.inputs[form.gathers :], *made]
                self._work[node] = max([_entries(x) for x in arrays if x is not None])
                count *= form.kind <= ELEMENTWISE
            else:
                count = bool(node.inputs) and _entries(node) >= FEWEST_ENTRIES
            pinned[node] = count * (len(self._users[node]) == 1)
        # The values that exist, as the new graph has them.
        self._new: dict[Expr | None, Expr | None] = {None: None}
        self._finished: set[Expr] = set()

    def graph(self) -> list[Expr]:
        self._run_ready([node for node in self._made if not node.inputs][::-1])
        for node in self._made:
            if node not in self._finished and not self._waits(node):
                self._compute(node, needed=False)
        for x in self._outputs:
            if x not in self._new:
                self._compute(_maker(x), needed=True)
        return [self._new[x] for x in self._outputs]  # type: ignore[misc]

    def _waits(self, node: Expr) -> bool:
        return self._work.get(node) == _entries(node)

    def _exists(self, node: Expr) -> bool:
        return all(x in self._new for x in self._made[node])

    def _wants_blocks(self, node: Expr) -> bool:
        return self._work.get(node, 0) >= FEWEST_ENTRIES and self._forms[node].kind != VIEW

    def _run_ready(self, nodes: list[Expr], first: Expr | None = None) -> None:
        """Run `first` whole, and so all that is ready and gains nothing from blocks."""
        new = self._new
        while nodes:
            node = nodes.pop()
            if not all(x in new for x in node.inputs) or self._exists(node):
                continue
            if node is not first and self._wants_blocks(node):
                continue
            inputs = tuple([new[x] for x in node.inputs])
            same = all(x is y for x, y in zip(inputs, node.inputs, strict=True))
            copy = node if same else node.with_inputs(inputs)
            self._finished.add(node)
            made = self._made[node]
            nodes += self._define(made, [copy] if type(node.spec) is Spec else results(copy))

    def _define(self, old: Sequence[Expr | None], new: Iterable[Expr]) -> list[Expr]:
        """Note that values exist, and return their users."""
        pairs: dict[Any, Expr] = {x: y for x, y in zip(old, new, strict=True) if x is not None}
        self._new.update(pairs)
        return [user for x in pairs for user, _ in self._users[x]]

    def _compute(self, goal: Expr, needed: bool) -> None:
        """Schedule `goal`. Unless it is `needed` as an array, it may stay inside a region."""
        stack = [goal]
        while stack and (needed or goal not in self._finished):
            if self._exists(node := stack[-1]):
                stack.pop()
                continue
            missing = [_maker(x) for x in node.inputs if x not in self._new]
            form = self._forms.get(node)
            if form and form.kind != VIEW and (missing or self._wants_blocks(node)):
                stores = needed or node is not goal
                drafts = [self._draft(node, *site, stores) for site in first_sites(node, form)]
                if whole := [draft for draft in drafts if isinstance(draft, _Draft)]:
                    self._commit(max(whole, key=lambda draft: draft.gain))
                    continue
                missing = drafts[:1] or missing  # type: ignore[assignment]
            if missing:
                stack += missing
            else:
                self._run_ready([node], node)

    def _pull(
        self, root: Expr, site: Site, grid: Shape, sites: dict[Expr, Site], failed: set[Expr]
    ) -> list[Expr] | Expr:
        """Add `root` and all that it needs to `sites`, and return them; or the node in the way."""
        trial, asker = {root: site}, {root: root}
        pending = [root]
        while pending:
            node = pending.pop()
            for x, place in zip(node.inputs, trial[node].inputs, strict=True):
                if place is None or x in self._new:
                    continue
                maker, position = _maker(x), x.params["position"] if x.op is RESULT else 0
                found = sites.get(maker) or trial.get(maker)
                form = None if found or maker in failed else self._forms.get(maker)
                if form and all(place):
                    found = site_through(maker, form, grid, place, position, of_input=False)
                    if found:
                        trial[maker], asker[maker] = found, node
                        pending.append(maker)
                if not (found and all(place) and found.outputs[position] == place):
                    while node not in failed:
                        failed.add(node)
                        node = asker[node]
                    return maker
        sites.update(trial)
        return list(trial)

    def _draft(self, seed: Expr, grid: Shape, site: Site, stores: bool) -> _Draft | Expr:
        """Grow a region from `seed`, or return a node that must be computed first."""
        sites: dict[Expr, Site] = {}
        failed: set[Expr] = set()
        members = self._pull(seed, site, grid, sites, failed)
        if isinstance(members, Expr):
            return members
        for node in members:
            links = list(zip(self._made[node], sites[node].outputs, strict=True))
            for x, read_at in zip(node.inputs, sites[node].inputs, strict=True):
                if read_at and x in self._new and len(self._users[x]) <= _MOST_SIBLINGS:
                    links.append((x, read_at))
            for x, place in links:
                for user, position in self._users[x] if x is not None and all(place) else ():
                    if user in sites or user in self._finished or user in failed:
                        continue
                    form = self._forms.get(user)
                    found = form and site_through(user, form, grid, place, position, of_input=True)
                    more = found and self._pull(user, found, grid, sites, failed)
                    members += more if isinstance(more, list) else ()
        members.sort(key=self._order.__getitem__)
        return self._trimmed(
            seed if stores else None, grid, {node: sites[node] for node in members}
        )

    def _cheap_to_redo(self, members: Iterable[Expr]) -> set[Expr]:
        """Return the waiting members that cost less to compute again than to write and read."""
        cones: dict[Expr, tuple[set[Expr], int]] = {}
        cheap = set()
        for node in filter(self._waits, members):
            sources: set[Expr] = set()
            steps = 1
            for x in filter(lambda x: x is not None, node.inputs):
                behind, count = cones.get(x) or ({x}, 0)
                sources, steps = sources | behind, steps + count
            kind = self._forms[node].kind
            if kind == VIEW or (
                steps <= _MOST_REDONE
                and self._wants_blocks(node)  # NumPy might round it differently the second time
                and len(self._users[node]) <= _MOST_SIBLINGS
                and sum(map(_entries, sources)) < 2 * _entries(node)
            ):
                cheap.add(node)
                if kind <= ELEMENTWISE:
                    cones[node] = sources, steps
        return cheap

    def _trimmed(self, goal: Expr | None, grid: Shape, sites: dict[Expr, Site]) -> _Draft:
        """Decide which values are stored, and drop the members that are then of no use."""
        cheap = self._cheap_to_redo(sites)
        stored: list[Expr] = []
        kept: set[Expr] = set()
        later: set[Expr] = set()  # members that another region will compute
        whole: set[Expr] = set()  # views that NumPy will take
        early = 0
        for node in reversed(sites):
            kind = self._forms[node].kind
            for x in self._made[node]:
                if x is None or x in self._new:
                    continue
                users = [user for user, _ in self._users[x] if user not in self._finished]
                needed = node is goal or x in self._returned
                needed = needed or any(u in whole or u not in self._forms for u in users)
                if used := not kept.isdisjoint(users):
                    kept.add(node)
                if not needed and all(u in sites and u not in later for u in users):
                    continue
                redone = node in cheap and (kind == ELEMENTWISE or not used)
                if needed and redone and kind != VIEW and not (node is goal or x in self._returned):
                    early += 1
                    needed = early <= _MOST_EARLY
                if kind == VIEW:
                    (whole if needed else later).add(node)
                elif not needed and redone:
                    later.add(node)
                else:
                    stored.append(x)
                    kept.add(node)
        gain = sum(self._work[node] for node in kept if self._forms[node].kind != VIEW)
        gain -= 2 * sum(map(_entries, stored))
        finished = [node for node in sites if node not in later and node not in whole]
        return _Draft(gain, grid, {x: sites[x] for x in sites if x in kept}, stored[::-1], finished)

    def _commit(self, draft: _Draft) -> None:
        members = [(node, self._forms[node], site) for node, site in draft.sites.items()]
        node, form, _ = members[-1]
        if len(members) == 1 and form.kind == KERNEL:
            return self._run_ready([node], node)
        region = Region(draft.grid, members, self._made, draft.stored)
        inputs = tuple([self._new[x] for x in region.inputs])
        specs = tuple([x.spec for x in draft.stored])
        blocks = Expr(BLOCKS, inputs, {"region": region}, specs, node.origin)
        self._finished.update(draft.finished)
        return self._run_ready(self._define(draft.stored, results(blocks)))
