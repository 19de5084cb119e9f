"""Keeping the latest plans, within a limit on their number and their memory."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

MOST_PLANS = 128
MOST_BYTES = 64 << 20  # beyond what the newest plan needs
_NODE_BYTES = 1000  # about what a step of generated code takes


class Plan(NamedTuple):
    """A generated function, and what it keeps alive."""

    run: Callable[..., Any]
    arrays: Sequence[Any]
    nodes: int
    guard: Any = None  # what else a call must have in common with the one that made it


class PlanCache(dict[Hashable, list[Plan]]):
    """The latest plans, by what they were made for."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        self._order: list[tuple[Hashable, Plan, dict[int, int]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCache, ()  # generated code does not travel; it is quick to make again

    def add(self, key: Hashable, plan: Plan) -> Plan:
        """Keep a plan, and drop the oldest ones that no longer fit."""
        sizes = {id(plan): plan.nodes * _NODE_BYTES}
        for array in plan.arrays:
            while isinstance(array.base, np.ndarray) or hasattr(array.base, "base"):
                array = array.base if isinstance(array.base, np.ndarray) else array.base.base
            sizes[id(array)] = array.nbytes
        with self._lock:
            counted, room, kept = set(sizes), MOST_BYTES, [(key, plan, sizes)]
            for entry in self._order[::-1]:
                room -= sum(size for owner, size in entry[2].items() if owner not in counted)
                counted.update(entry[2])
                if room < 0 or len(kept) == MOST_PLANS:
                    self.discard(*entry[:2])
                else:
                    kept.append(entry)
            self._order = kept[::-1]
            self[key] = [plan, *self.get(key, ())]
        return plan

    def discard(self, key: Hashable, plan: Plan | None = None) -> None:
        """Drop a plan, or all of a key. It takes no lock, since a finalizer may call it."""
        others = [x for x in self.get(key, ()) if plan is not None and x is not plan]
        self.update({key: others}) if others else self.pop(key, None)
        self._order = [
            entry
            for entry in self._order
            if (entry[1] is not plan if plan is not None else entry[0] != key)
        ]
