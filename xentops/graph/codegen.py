"""Turn a schedule into straight-line Python.

The source holds only names made here. Every value, users' names and keys included,
is passed by reference through the function's globals.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import numpy as np

from ..core.specs import Spec
from . import trees
from .blocks import BLOCKS
from .memory import Schedule, Step
from .node.expr import Expr

# Python's compiler takes 6 KB for each line that it holds at once, and slows down as they add up.
_MOST_LINES = 1000


def generate(
    schedule: Schedule, parameters: Sequence[Expr], outline: trees.Outline
) -> Callable[..., Any]:
    """Return a function from the parameters' arrays to the outputs, nested as in `outline`."""
    writer = _Writer(parameters)
    names, scope = [writer.name(x) for x in parameters], writer.globals
    lines = [writer.step(step) for step in schedule.steps]
    origins = [step.node.origin for step in schedule.steps]
    result = writer.result(schedule, outline)

    def compiled(header: str, start: int, footer: str) -> CodeType:
        def blame(error: Any) -> None:
            origins[start + error.__traceback__.tb_lineno - 3].blame(error)  # steps start on line 3

        steps = "\n  ".join(lines[start : start + _MOST_LINES]) or "pass"
        handler = f"except Exception as error:\n  {writer.refer(blame)}(error)\n  raise"
        source = f"{header}\n try:\n  {steps}\n {handler}\n {footer}"
        return compile(source, "<xentops plan>", "exec")

    if len(lines) <= _MOST_LINES:
        exec(compiled(f"def plan({', '.join(names)}):", 0, f"return {result}"), scope)
        return scope.pop("plan")  # left there, it would form a cycle that holds constants
    pieces = [compiled("if True:", start, "") for start in range(0, len(lines), _MOST_LINES)]
    pieces.append(compile(f"result = {result}", "<xentops plan>", "exec"))

    def plan(*arrays: Any) -> Any:
        values = dict(zip(names, arrays, strict=True))
        for piece in pieces:
            exec(piece, scope, values)
        return values["result"]

    return plan


class _Writer:
    def __init__(self, parameters: Sequence[Expr]) -> None:
        self.globals: dict[str, Any] = {"__name__": __name__}
        self._global_names: dict[int, str] = {}
        self._locals = {x: f"a{i}" for i, x in enumerate(parameters)}
        self._unused = (f"v{i}" for i in itertools.count())
        self._free: list[str] = []

    def refer(self, value: Any) -> str:
        if (name := self._global_names.get(id(value))) is None:
            name = self._global_names[id(value)] = f"g{len(self._global_names)}"
            self.globals[name] = value
        return name

    def name(self, x: Expr) -> str:
        if x not in self._locals and "array" not in x.params:
            raise TypeError(f"a pullback closes over the traced value {x!r}; make it an input")
        return self._locals.get(x) or self.refer(x.params["array"])

    def _argument(self, x: Expr | None, takes_scalars: bool) -> str:
        if x is None:
            return "None"
        if x.ndim or takes_scalars or "array" in x.params:
            return self.name(x)
        return f"{self.refer(np.asarray)}({self.name(x)})"  # NumPy gives scalars for 0-d results

    def step(self, step: Step) -> str:
        node, op = step.node, step.node.op
        arguments = [self._argument(x, op.takes_scalars) for x in node.inputs]
        call = node.params["region"] if op is BLOCKS else op.bound(node.inputs, node.params).run
        if step.out is not None:
            arguments.append(f"out={self.name(step.out)}")

        # Giving a dead value's name to a result frees it as `del` would.
        dead = [self._locals.pop(x) for x in step.dead]
        targets = []
        for x in step.made:
            targets.append((dead or self._free or [next(self._unused)]).pop())
            if x is not None:
                self._locals[x] = targets[-1]
        dead += [name for name, x in zip(targets, step.made, strict=True) if x is None]
        self._free += dead
        left = targets[0] if type(node.spec) is Spec else f"{', '.join(targets)},"
        line = f"{left} = {self.refer(call)}({', '.join(arguments)})"
        return f"{line}; del {', '.join(dead)}" if dead else line

    def result(self, schedule: Schedule, outline: trees.Outline) -> str:
        outputs = zip(schedule.outputs, schedule.copied, strict=True)

        def leaf(own: trees.Outline) -> str:
            x, copied = next(outputs)
            if own[0] == trees.NUMBER and own[1] in (int, float, complex):
                return f"{self.name(x)}.item()"
            if not x.ndim:
                return f"{self.name(x)}[()]"
            return f"{self.name(x)}.copy('A')" if copied else self.name(x)

        def container(kind: type, keys: Any, children: list[str]) -> str:
            items = "".join(f"{child}, " for child in children)
            if kind in (tuple, list):
                return f"({items})" if kind is tuple else f"[{items}]"
            arguments = f"{self.refer(kind)}, {self.refer(keys)}, ({items})"
            return f"{self.refer(trees.assemble)}({arguments})"

        def static(content: Any) -> str:
            return f"{self.refer(trees.static_value)}({self.refer(content)})"

        return trees.unflatten(outline, leaf, static, container)
